"""Scores as a table. Its rows are replaced in one transaction, and the table itself stays.

So its grants, views and indexes stay too. The rows are deleted, since a table that is truncated or
swapped looks empty to a reader whose snapshot is older.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any
from urllib.parse import unquote
from uuid import uuid4

import polars as pl
import sqlalchemy as sa

from ehrpipe.destinations.files import flattened
from ehrpipe.errors import ConnectionLostError, EhrpipeError, UsageError, needs_extra
from ehrpipe.locations import shown, split_url
from ehrpipe.sources.databases import alchemy, postgres, sql, sqlite
from ehrpipe.sources.databases.deadlines import linked

logger = logging.getLogger(__name__)

# A copy of the table gets neither its comment nor its index, so a user's copy is never replaced.
_COMMENT = "Written by ehrpipe, which replaces all its rows."
_INDEX = "ehrpipe_made_"  # the mark in a database that has no comments
_TEXT = sa.UnicodeText().with_variant(sa.Unicode(4000), "mssql", "oracle")
_ROWS_PER_INSERT = 20_000
_NOT_ALLOWED = "This user may not do that. Grant it CREATE on the schema, and let it own the table."
# What went wrong, by SQLSTATE or by SQLite's name. A driver's own words may quote a row.
_REMEDIES = {
    "42501": _NOT_ALLOWED,
    "3F000": "There is no such schema. Create it, or name another with schema=.",
    "25006": "The database is read-only. Connect to one that can be written.",
    "SQLITE_READONLY": "The file or its folder is read-only. Correct that.",
    "SQLITE_CANTOPEN": "The file cannot be opened. Check its path and its permissions.",
    "SQLITE_NOTADB": "That file is no SQLite database. Name another.",
    "53100": "The disk is full. Free some space.",
    "SQLITE_FULL": "The disk is full. Free some space.",
}
_LOCKED = ("55P03", "40P01", "SQLITE_BUSY")


@dataclass(frozen=True)
class _Target:
    place: str  # the URL as it may be shown
    database: str = field(repr=False)  # the URL without the table
    schema: str | None
    name: str
    file: Path | None  # of SQLite


def _target(url: str) -> _Target:
    scheme, _, _, rest = split_url(url)
    query = rest.partition("?")[2]
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    own = {key: unquote(value) for key, _, value in pairs if key in ("table", "schema")}
    # With autocommit, a driver would make the deletion final before the new rows are there.
    others = "&".join("".join(p) for p in pairs if p[0] not in own and p[0].lower() != "autocommit")
    file = sqlite.path_in(url) if scheme.partition("+")[0] == "sqlite" else None
    schema, name = own.get("schema"), own.get("table", "")
    if "." in name and not (schema or file):
        schema, name = name.split(".", 1)
    if not name or "\0" in f"{schema}{name}":
        raise UsageError(f"{shown(url)}: name the table for the scores, as in ?table=risks.")
    if file and (schema or file.is_dir() or not file.parent.is_dir() or file.name == ":memory:"):
        raise UsageError(
            f"{shown(url)}: name a file in a folder that exists, and no schema, as in "
            "sqlite:///scores.db?table=risks. An absolute path starts with a fourth slash."
        )
    database = (url.removesuffix(query) + others).removesuffix("?")
    return _Target(shown(url), database, schema or None, name, file)


def _sql_type(kind: pl.DataType) -> Any:
    if kind.is_integer():
        return sa.BigInteger()
    if kind.is_float():
        return sa.Double()
    return sa.DateTime() if kind == pl.Datetime else _TEXT


@dataclass(frozen=True)
class _Writer:
    connection: sa.Connection
    target: _Target
    cancelled: Event = field(default_factory=Event)

    @property
    def _dialect(self) -> sa.Dialect:
        return self.connection.dialect

    def cancel(self) -> None:
        self.cancelled.set()
        alchemy.cancel(self.connection)

    def check(self) -> None:
        def rehearse() -> None:
            table = self._table(pl.Schema({"subject_id": pl.String}))
            if self._present_columns() is not None:
                self.connection.execute(table.delete().where(sa.false()))
            elif self._dialect.name in ("postgresql", "sqlite", "mssql"):  # which can undo it
                table.create(self.connection)
            self.connection.rollback()

        self._in_transaction(rehearse)

    def replace(self, rows: pl.DataFrame) -> None:
        def write() -> None:
            table = self._fitting_table(rows.schema)
            self.connection.execute(table.delete())
            for block in rows.iter_slices(_ROWS_PER_INSERT):
                if self.cancelled.is_set():
                    return
                self._insert(table, block)
            if self.connection.scalar(sa.select(sa.func.count()).select_from(table)) != len(rows):
                raise EhrpipeError(
                    f"{self.target.place}: another program or a trigger changed the table while "
                    "the scores were written, so they were withdrawn. Stop that, and run again."
                )
            if not self.cancelled.is_set():
                self.connection.commit()

        self._in_transaction(write)

    def _in_transaction(self, work: Callable[[], None]) -> None:
        """Each wait for a lock is brief, since new readers would queue behind it."""
        place, has_waited = self.target.place, False
        while not self.cancelled.is_set():
            try:
                self._begin()
                work()
                return
            except (sa.exc.SQLAlchemyError, self._dialect.loaded_dbapi.Error) as error:
                kind = alchemy.error_code(getattr(error, "orig", None) or error)
            if not self._rolls_back():
                raise ConnectionLostError(
                    f"{place}: the connection was lost. The table holds the old scores or the "
                    "new. Run the command again."
                )
            if kind not in _LOCKED:
                unknown = (
                    "The database's message is withheld because it may quote a row. Check this "
                    "user's rights, and any constraint or trigger that was added to the table."
                )
                remedy = _REMEDIES.get(kind, unknown)
                raise UsageError(f"{place}: the scores cannot be written ({kind}). {remedy}")
            if not has_waited:
                logger.info("Waiting for another program to unlock %s", place)
            has_waited = True
            self.cancelled.wait(1)

    def _rolls_back(self) -> bool:
        if not self.connection.invalidated:
            with suppress(sa.exc.DBAPIError):
                self.connection.rollback()
                return True
        return False

    def _begin(self) -> None:
        """Writers take turns. Otherwise the later one would not see the rows it must delete."""
        run = self.connection.exec_driver_sql
        if self._dialect.name == "sqlite":
            run("PRAGMA cache_spill = OFF")  # so that readers wait only for the commit
            run("BEGIN IMMEDIATE")
        elif self._dialect.name == "postgresql":
            run("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            run("SET LOCAL lock_timeout = '500ms'")
            key = sa.func.hashtext(f"ehrpipe {self.target.name}")
            self.connection.execute(sa.select(sa.func.pg_advisory_xact_lock(key)))

    def _table(self, schema: pl.Schema) -> sa.Table:
        name, owner = self.target.name, self.target.schema
        limit = self._dialect.max_identifier_length  # PostgreSQL would cut a name to another's
        if long := [word for word in (name, owner or "", *schema) if len(word.encode()) > limit]:
            raise UsageError(
                f'{self.target.place}: the name "{long[0]}" is past this database\'s limit of '
                f"{limit} bytes. Shorten it."
            )
        columns = [
            sa.Column(column, _sql_type(kind), key=f"c{number}")
            for number, (column, kind) in enumerate(schema.items())
        ]
        table = sa.Table(name, sa.MetaData(), *columns, schema=owner, comment=_COMMENT)
        if not self._dialect.supports_comments:
            sa.Index(_INDEX + uuid4().hex[:12], columns[schema.names().index("subject_id")])
        return table

    def _present_columns(self) -> list[str] | None:
        """None if there is no table yet. Anything of its name that we did not make is refused."""
        inspector, names = sa.inspect(self.connection), (self.target.name, self.target.schema)
        if not inspector.has_table(*names):
            return None
        if self._dialect.supports_comments:
            is_ours = _COMMENT in (inspector.get_table_comment(*names)["text"] or "")
        else:
            is_ours = any(str(i["name"]).startswith(_INDEX) for i in inspector.get_indexes(*names))
        if not is_ours:
            raise UsageError(
                f"{self.target.place}: ehrpipe did not make this table, and will not replace it. "
                "Choose another name, or drop the table."
            )
        return [column["name"] for column in inspector.get_columns(*names)]

    def _fitting_table(self, schema: pl.Schema) -> sa.Table:
        """Columns are added but never dropped, since a view or a grant may name them."""
        present = self._present_columns()
        spelled = {name.casefold(): name for name in present or ()}
        table = self._table(pl.Schema({spelled.get(n.casefold(), n): k for n, k in schema.items()}))
        if present is None:
            table.create(self.connection)
            return table
        name = self._dialect.identifier_preparer.format_table(table)
        for column in table.columns:
            if column.name not in present:
                added = sa.schema.CreateColumn(column).compile(dialect=self._dialect)
                self.connection.exec_driver_sql(f"ALTER TABLE {name} ADD {added}")
        if unused := sorted(set(present) - {column.name for column in table.columns}):
            logger.warning(
                "%s: these scores have no %s, so that stays empty. Drop what no view needs.",
                self.target.place,
                ", ".join(unused),
            )
        return table

    def _insert(self, table: sa.Table, rows: pl.DataFrame) -> None:
        if self._dialect.driver != "psycopg":
            keyed = rows.rename(dict(zip(rows.columns, table.columns.keys(), strict=True)))
            self.connection.execute(table.insert(), keyed.to_dicts())
            return
        name = ".".join(map(sql.quoted, filter(None, (table.schema, table.name))))
        columns = ", ".join(sql.quoted(column.name) for column in table.columns)
        cursor: Any = self.connection.connection.cursor()
        with cursor.copy(f"COPY {name} ({columns}) FROM STDIN (FORMAT csv)") as copy:
            copy.write(rows.write_csv(include_header=False, quote_style="non_numeric"))


def _engine(target: _Target) -> sa.Engine:
    if target.file:
        options = {"timeout": 0.5, "check_same_thread": False}
        address = sa.URL.create("sqlite", database=str(target.file))
        return sa.create_engine(address, connect_args=options, **alchemy.ENGINE_OPTIONS)
    if split_url(target.database)[0] not in postgres.SCHEMES:
        return alchemy.engine_for(target.database)[0]
    with needs_extra("postgres", "Writing to PostgreSQL"):
        import psycopg
    libpq = postgres.for_libpq(target.database)[0]
    return sa.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(libpq), **alchemy.ENGINE_OPTIONS
    )


@contextmanager
def _connect(target: _Target) -> Iterator[_Writer]:
    try:
        connection = _engine(target).connect()
    except sa.exc.DBAPIError as error:
        if target.file:
            raise UsageError(f"{target.place}: {_REMEDIES['SQLITE_CANTOPEN']}") from None
        raise sql.cannot_connect(target.database, str(error.orig)) from None
    try:
        yield _Writer(connection, target)
    finally:
        with suppress(sa.exc.DBAPIError):
            connection.close()  # which rolls back


def check_table(url: str, timeout_minutes: float) -> None:
    target = _target(url)
    if target.file and not target.file.exists():
        if not os.access(target.file.parent, os.W_OK):
            raise UsageError(f"{target.place}: {_REMEDIES['SQLITE_READONLY']}")
        return
    with linked(target.place, _connect(target), timeout_minutes) as link:
        link.call(target.place, _Writer.check)


def write_table(url: str, rows: pl.DataFrame, timeout_minutes: float) -> None:
    target = _target(url)
    if target.file and not target.file.exists():
        target.file.touch(0o600)  # it will hold patient data
    with linked(target.place, _connect(target), timeout_minutes) as link:
        link.call(target.place, lambda writer: writer.replace(flattened(rows)))
