"""PostgreSQL through ADBC, which streams a binary COPY into Arrow."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode

import pyarrow as pa

from ehrpipe.errors import needs_extra
from ehrpipe.locations import split_url
from ehrpipe.sources.cells.column_types import nested_column
from ehrpipe.sources.databases import sql
from ehrpipe.sources.databases.postgres_locks import Transaction, not_allowed, row_security

# Without these, libpq waits for hours on a server that has vanished.
_TIMEOUTS = {"connect_timeout": "30", "keepalives_idle": "60", "keepalives_interval": "10"}

# From the catalogue, since a role may be granted only some of a table's columns.
_TABLES = """
SELECT n.nspname::text, c.relname::text, pg_table_is_visible(c.oid),
       array_agg(a.attname::text ORDER BY a.attnum)
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT c.relispartition
  AND n.nspname !~ '^(pg_|information_schema$)'
  AND has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(c.oid, a.attnum, 'SELECT')
GROUP BY c.oid, 1, 2 ORDER BY 1, 2
"""


@dataclass(frozen=True)
class PostgresSession(sql.Session):
    connection: Any
    url: str
    schemas: list[str]  # those that the URL names
    settings: list[str]

    @property
    def transaction(self) -> Transaction:
        return Transaction(self._run, self.settings)

    def hold(self, reads: Sequence[sql.Read]) -> None:
        self.transaction.hold(reads)

    def confirm(self) -> None:
        self.transaction.confirm()

    def cancel(self) -> None:
        self.connection.adbc_cancel()

    def _run(self, name: str, statement: str) -> list[tuple[Any, ...]]:
        with self._translated(name, reads_rows=False):
            return list(zip(*self._fetch(statement).to_pydict().values(), strict=True))

    def _fetch(self, statement: str) -> pa.Table:
        with self.connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetch_arrow_table()

    def _answers(self) -> bool:
        """After an error, which does not always say whether the connection is lost."""
        from adbc_driver_manager import Error

        with suppress(Error), self.connection.cursor() as cursor:
            cursor.executescript("ROLLBACK AND CHAIN")
            return True
        return False

    def tables(self) -> Iterable[tuple[str, str, tuple[str, ...]]]:
        for schema, table, visible, columns in self._run("the list of tables", _TABLES):
            if schema in self.schemas or not self.schemas:
                name = table if visible else f"{schema}/{table}"
                yield name, f"{sql.quoted(schema)}.{sql.quoted(table)}", tuple(columns)

    def _schema(self, name: str, select: str) -> pa.Schema:
        # The driver prepares each statement, and the server refuses to prepare two in one.
        with self._translated(name, reads_rows=False):
            return self._fetch(f"{select} LIMIT 0").schema

    def columns(self, name: str, relation: str) -> tuple[str, ...]:
        return tuple(self._schema(name, f"SELECT * FROM {relation}").names)

    def batches(self, name: str, relation: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema = self._schema(name, f"SELECT {', '.join(map(sql.quoted, columns))} FROM {relation}")
        selected = ", ".join(_selected(name, column) for column in schema)
        with self._translated(name, reads_rows=True), self.connection.cursor() as cursor:
            cursor.execute(f"SELECT {selected} FROM {relation}")
            yield from cursor.fetch_record_batch()

    @contextmanager
    def _translated(self, name: str, *, reads_rows: bool) -> Iterator[None]:
        from adbc_driver_manager import Error

        try:
            yield
        except (Error, OSError, pa.ArrowException) as error:
            state = getattr(error, "sqlstate", None) or ""
            if not self._answers():
                raise sql.connection_lost(name, self.url) from None
            if state == "25006":
                raise sql.not_one_select(name) from None
            if not reads_rows and state.startswith(("42", "0A", "3F")):
                words = re.split(r"ERROR: *", str(error))[-1].splitlines()[0]
                refusal = not_allowed if state == "42501" else sql.invalid_query
                raise refusal(name, words) from None
            raise sql.failed_on_rows(name, f"SQLSTATE {state}" if state else "error") from None


def _selected(name: str, column: pa.Field) -> str:
    cell = alias = sql.quoted(column.name)
    kind = column.type
    if pa.types.is_nested(kind):
        raise nested_column(name, column.name)
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        cell = sql.finite_time(cell)
        if getattr(kind, "tz", None):
            cell += "::text"  # keeps the session's clock, which decides the calendar day
    elif (column.metadata or {}).get(b"ADBC:postgresql:typname") == b"numeric":
        cell = f"trim_scale({cell})::text"
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        cell += "::text"
    return f"{cell} AS {alias}"


def _for_libpq(url: str) -> tuple[str, list[str], list[str]]:
    """The URL without our own parameters, the schemas that it named, and the session's settings."""
    _, user, password, rest = split_url(url)
    place, _, query = rest.partition("?")
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    options = _TIMEOUTS | {key: unquote(value) for key, _, value in pairs}
    schemas = [name for name in options.pop("schema", "").split(",") if name]
    settings = ["DateStyle = ISO", row_security(options.pop("row_security", None))]
    if schemas:
        settings.append(f"search_path = {', '.join(map(sql.quoted, schemas))}")
    login = ":".join(quote(unquote(word), safe="") for word in (user, password)).rstrip(":")
    parameters = urlencode(options, quote_via=quote)
    return f"postgresql://{login}{'@' if login else ''}{place}?{parameters}", schemas, settings


@contextmanager
def connect(url: str, scratch: Path | None) -> Iterator[PostgresSession]:
    with needs_extra("postgres", "Reading from PostgreSQL"):
        from adbc_driver_postgresql import dbapi
    address, schemas, settings = _for_libpq(url)
    try:
        connection = dbapi.connect(address, autocommit=True)
    except dbapi.Error as error:
        raise sql.cannot_connect(url, str(error).rpartition("Failed to connect: ")[2]) from None
    session = PostgresSession(connection, url, schemas, settings)
    try:
        session._run("the transaction", "BEGIN")
        session.transaction.begin()
        yield session
    finally:
        with suppress(dbapi.Error, RuntimeError):
            connection.close()  # which rolls back
