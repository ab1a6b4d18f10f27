"""Any other database, through SQLAlchemy and the driver that its URL names."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa

from ehrpipe.errors import UsageError
from ehrpipe.locations import shown, split_url, without_secrets
from ehrpipe.sources.connectors import sql
from ehrpipe.sources.connectors.drivers import needs_extra

_SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
# SQL has no common way to ask for this. Other databases get a transaction that is rolled back.
_READ_ONLY = {
    "postgresql": _SNAPSHOT,
    "mysql": _SNAPSHOT,
    "mariadb": _SNAPSHOT,
    "oracle": "SET TRANSACTION READ ONLY",
}


@dataclass(frozen=True)
class AlchemySession:
    connection: Any
    url: str
    schema: str | None

    def tables(self) -> Iterable[tuple[str, str, tuple[str, ...]]]:
        from sqlalchemy import inspect, table
        from sqlalchemy.engine import ObjectKind

        with self._translated("the list of tables", reads_rows=False):
            found = inspect(self.connection).get_multi_columns(self.schema, kind=ObjectKind.ANY)
        spell = self.connection.dialect.identifier_preparer.format_table
        for (schema, name), columns in sorted(found.items()):
            yield name, spell(table(name, schema=schema)), tuple(c["name"] for c in columns)

    def columns(self, name: str, relation: str) -> tuple[str, ...]:
        # Some drivers run several statements at once, and dialects differ in what is a string.
        if ";" in relation:
            raise UsageError(
                f"{name}: a query must be one SELECT, and on this database it cannot hold a "
                "semicolon, even in a string or a comment. Write CHR(59) for one."
            )
        with self._translated(name, reads_rows=False):
            select = f"SELECT * FROM {relation} WHERE 1 = 0"
            return tuple(self.connection.exec_driver_sql(select).keys())

    def batches(self, name: str, relation: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        selected = ", ".join(map(self.connection.dialect.identifier_preparer.quote, columns))
        with self._translated(name, reads_rows=True):
            result = self.connection.exec_driver_sql(
                f"SELECT {selected} FROM {relation}", execution_options={"stream_results": True}
            )
            for rows in result.partitions(sql.ROWS_PER_FETCH):
                yield sql.text_batch(rows, columns)

    @contextmanager
    def _translated(self, name: str, *, reads_rows: bool) -> Iterator[None]:
        from sqlalchemy import exc

        try:
            yield
        except exc.DBAPIError as error:
            if error.connection_invalidated:
                raise sql.connection_lost(name, self.url) from None
            if reads_rows or isinstance(error, exc.DataError):
                raise sql.failed_on_rows(name, type(error.orig).__name__) from None
            words = str(error.orig).split("\nLINE ")[0]
            raise sql.invalid_query(name, without_secrets(words, self.url)) from None


def _engine(url: str) -> tuple[Any, str | None]:
    with needs_extra("sql", "Reading from this database"):
        import sqlalchemy
    scheme, user, password, rest = split_url(url)
    login = f"{user}:{quote(unquote(password), safe='')}@" if password else user and f"{user}@"
    try:
        address = sqlalchemy.make_url(f"{scheme}://{login}{rest}")
        schema = address.query.get("schema")
        if address.get_backend_name() in (*_READ_ONLY, "mssql"):  # others know `schema` themselves
            address = address.difference_update_query(["schema"])
        engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
    except sqlalchemy.exc.NoSuchModuleError:
        raise UsageError(
            f'{shown(url)}: "{scheme}" is no store or database that is known here. Correct the '
            "URL, or install that database's SQLAlchemy dialect with pip."
        ) from None
    except ImportError as error:
        raise UsageError(
            f'{shown(url)}: the driver "{error.name}" is not installed. Install it, usually '
            f"with: pip install {error.name}"
        ) from None
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise UsageError(f"{shown(url)}: write it as dialect://user@host/database.") from None
    return engine, schema if isinstance(schema, str) else None


@contextmanager
def connect(url: str, scratch: Path | None) -> Iterator[AlchemySession]:
    engine, schema = _engine(url)
    from sqlalchemy.exc import DBAPIError

    with ExitStack() as stack:
        stack.callback(engine.dispose)
        try:
            # With no parameters, a percent sign in a query is not a placeholder.
            connection = engine.connect().execution_options(no_parameters=True)
            if statement := _READ_ONLY.get(engine.dialect.name):
                connection.exec_driver_sql(statement)
        except DBAPIError as error:
            raise sql.cannot_connect(url, str(error.orig)) from None
        try:
            yield AlchemySession(connection, url, schema)
        finally:
            with suppress(DBAPIError):
                connection.close()  # which rolls back
