"""Any other database, through SQLAlchemy and the driver that its URL names."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import Any
from urllib.parse import quote, unquote
from uuid import UUID

import pyarrow as pa
import sqlalchemy as sa

from ehrpipe.errors import DataError, UsageError
from ehrpipe.locations import shown, split_url, without_secrets
from ehrpipe.sources.databases import sql
from ehrpipe.sources.databases.id_conditions import EVERY_ROW, Condition
from ehrpipe.sources.databases.postgres import Transaction, not_allowed, row_security
from ehrpipe.sources.databases.snapshot import Snapshot, sum_of_row_hashes

ENGINE_OPTIONS: dict[str, Any] = {"poolclass": sa.NullPool, "hide_parameters": True}
_SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
# SQL has no common way to ask for this.
_READ_ONLY = {"mysql": _SNAPSHOT, "mariadb": _SNAPSHOT, "oracle": "SET TRANSACTION READ ONLY"}
_SQL_SERVER_HAS_SNAPSHOTS = (
    "SELECT 1 FROM sys.databases WHERE name = DB_NAME() AND snapshot_isolation_state = 1"
)


@dataclass
class AlchemySession(sql.Session):
    connection: Any
    url: str
    schema: str | None
    postgres: Transaction | None = None
    reads_twice: bool = False  # where there is no snapshot
    hashes: dict[sql.Read, int] = field(default_factory=dict)

    def isolate(self, options: dict[str, Any]) -> None:
        dialect, level = self.connection.dialect.name, options.get("isolation_level")
        if dialect == "postgresql":
            self.postgres = Transaction(self._run, [row_security(options.get("row_security"))])
            self.postgres.begin()
        elif dialect in _READ_ONLY:
            self.connection.exec_driver_sql(_READ_ONLY[dialect])
        elif level:
            if level != "default":
                self.connection.execution_options(isolation_level=level)
        elif dialect == "mssql" and self._run("the transaction", _SQL_SERVER_HAS_SNAPSHOTS):
            self.connection.rollback()
            self.connection.execution_options(isolation_level="SNAPSHOT")
        else:
            self.reads_twice = True

    def hold(self, reads: Sequence[sql.Read]) -> None:
        if self.postgres:
            self.postgres.hold(reads)

    def confirm(self) -> None:
        if self.postgres:
            self.postgres.confirm()
        # If each table is still as it was, then all were so at the moment between the two rounds.
        for read, first in list(self.hashes.items()):
            deque(self.batches(read), maxlen=0)
            if self.hashes[read] != first:
                raise DataError(
                    f"{read.name}: its rows changed while the database was being read, so the "
                    "tables may disagree. Run again once it is loaded, or add the parameter "
                    "isolation_level=SERIALIZABLE to the URL, which can make writers wait."
                )

    def cancel(self) -> None:
        cancel(self.connection)

    def _run(self, name: str, statement: str) -> list[Any]:
        with self._translated(name, reads_rows=False):
            result = self.connection.execute(sa.text(_without_marks(statement)))
            return list(result) if result.returns_rows else []

    def tables(self) -> Iterable[tuple[str, str, tuple[str, ...]]]:
        with self._translated("the list of tables", reads_rows=False):
            inspector = sa.inspect(self.connection)
            found = inspector.get_multi_columns(self.schema, kind=sa.engine.ObjectKind.ANY)
        spell = self.connection.dialect.identifier_preparer.format_table
        for (schema, name), columns in sorted(found.items()):
            relation = self._undoubled(spell(sa.table(name, schema=schema)))
            yield name, relation, tuple(c["name"] for c in columns)

    def columns(self, name: str, relation: str) -> tuple[str, ...]:
        # Some drivers run several statements at once, and dialects differ in what is a string.
        if ";" in relation:
            raise UsageError(
                f"{name}: a query must be one SELECT, and on this database it cannot hold a "
                "semicolon, even in a string or a comment. Write CHR(59) for one."
            )
        with self._translated(name, reads_rows=False):
            select = f"SELECT * FROM {relation} WHERE 1 = 0"
            return tuple(self.connection.execute(sa.text(_without_marks(select))).keys())

    def _cell(self, column: str) -> str:
        quoted = self.connection.dialect.identifier_preparer.quote(column)
        return _without_marks(self._undoubled(quoted))

    def _undoubled(self, name: str) -> str:
        """For some drivers SQLAlchemy doubles a percent sign, and `text` would do so again."""
        return name.replace("%%", "%") if "format" in self.connection.dialect.paramstyle else name

    def _has_id(self, relation: str, column: str, condition: Condition) -> str:
        """By the type of one of its cells, since a query's columns cannot be looked up."""
        cell = self._cell(column)
        filled = sa.select(sa.text(cell)).where(sa.text(f"{cell} IS NOT NULL"))
        match self.connection.scalar(filled.select_from(sa.text(relation)).limit(1)):
            case str():
                return condition.on_text(cell)
            case UUID():
                return condition.on_uuid(cell) or EVERY_ROW
            case number if type(number) in (int, float, Decimal):
                return condition.on_number(cell) or EVERY_ROW
        return EVERY_ROW

    def _result(self, read: sql.Read) -> Any:
        read = replace(read, relation=_without_marks(read.relation))
        has_id = partial(self._has_id, read.relation)
        select, values = read.select(map(self._cell, read.columns), ":id{}", has_id)
        parameters = {f"id{number}": value for number, value in enumerate(values, start=1)}
        statement = sa.text(select).execution_options(stream_results=True)
        return self.connection.execute(statement, parameters)

    def batches(self, read: sql.Read) -> Iterator[pa.RecordBatch]:
        with self._translated(read.name, reads_rows=True):
            total = 0
            for rows in self._result(read).partitions(sql.ROWS_PER_FETCH):
                yield (batch := sql.text_batch(rows, read.columns))
                total += sum_of_row_hashes(batch) if self.reads_twice else 0
        if self.reads_twice:
            self.hashes[read] = total % 2**64

    @contextmanager
    def _translated(self, name: str, *, reads_rows: bool) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            if error.connection_invalidated:
                raise sql.connection_lost(name, self.url) from None
            if reads_rows or isinstance(error, sa.exc.DataError):
                raise sql.failed_on_rows(name, type(error.orig).__name__) from None
            words = without_secrets(str(error.orig).split("\nLINE ")[0], self.url)
            is_denied = self.postgres and error_code(error.orig) == "42501"
            refusal = not_allowed if is_denied else sql.invalid_query
            raise refusal(name, words) from None


def _without_marks(statement: str) -> str:
    """SQLAlchemy would take a colon in a query for the start of a parameter."""
    return statement.replace(":", r"\:")


def cancel(connection: Any) -> None:
    """Not every driver can."""
    driver = connection.connection.driver_connection
    (getattr(driver, "cancel", None) or driver.interrupt)()


def error_code(error: BaseException | None) -> str:
    """What kind of error a driver raised. Unlike its message, this quotes no cell."""
    codes = (getattr(error, name, None) for name in ("sqlstate", "pgcode", "sqlite_errorname"))
    return next(filter(None, codes), type(error).__name__)


def engine_for(url: str) -> tuple[sa.Engine, dict[str, Any]]:
    """Also gives the parameters of the URL."""
    scheme, user, password, rest = split_url(url)
    login = f"{user}:{quote(unquote(password), safe='')}@" if password else user and f"{user}@"
    try:
        address = sa.make_url(f"{scheme}://{login}{rest}")
        options, ours = dict(address.query), ["isolation_level", "row_security"]
        if address.get_backend_name() in (*_READ_ONLY, "postgresql", "mssql"):
            ours.append("schema")  # others know it themselves
        address = address.difference_update_query(ours)
        engine = sa.create_engine(address, **ENGINE_OPTIONS)
    except sa.exc.NoSuchModuleError:
        raise UsageError(
            f'{shown(url)}: "{scheme}" is no store or database that is known here. Correct the '
            "URL, or install that database's SQLAlchemy dialect with pip."
        ) from None
    except ImportError as error:
        raise UsageError(
            f'{shown(url)}: the driver "{error.name}" is not installed. Install it, usually '
            f"with: pip install {error.name}"
        ) from None
    except (sa.exc.ArgumentError, ValueError):
        raise UsageError(f"{shown(url)}: write it as dialect://user@host/database.") from None
    return engine, options


@contextmanager
def connect(url: str, snapshot: Snapshot | None) -> Iterator[AlchemySession]:
    engine, options = engine_for(url)
    with ExitStack() as stack:
        stack.callback(engine.dispose)
        try:
            connection = engine.connect()
            session = AlchemySession(connection, url, options.get("schema"))
            session.isolate(options)
        except (sa.exc.ArgumentError, NotImplementedError):
            raise UsageError(
                f"{shown(url)}: this database has no such isolation_level. Name another, or "
                "give isolation_level=default if the tables need not agree."
            ) from None
        except sa.exc.DBAPIError as error:
            raise sql.cannot_connect(url, str(error.orig)) from None
        try:
            yield session
        finally:
            with suppress(sa.exc.DBAPIError):
                connection.close()  # which rolls back
