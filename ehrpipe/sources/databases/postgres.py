"""PostgreSQL through ADBC, which streams a binary COPY into Arrow, from one locked snapshot.

A table that was truncated, rewritten or swapped after a snapshot began looks empty to it. Only a
lock prevents that. LOCK TABLE would come before the snapshot, but it needs a grant on the whole
table and cannot name a query's tables. So each SELECT is planned, which locks all that it reads,
and the snapshot begins again if any of that has been replaced meanwhile.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlencode

import pyarrow as pa

from ehrpipe.errors import DataError, EhrpipeError, UsageError, needs_extra
from ehrpipe.locations import split_url
from ehrpipe.sources.cells.typed_columns import nested_column
from ehrpipe.sources.databases import sql
from ehrpipe.sources.databases.id_conditions import EVERY_ROW, Condition
from ehrpipe.sources.databases.snapshot import Snapshot
from ehrpipe.sources.databases.sql import Read, quoted

logger = logging.getLogger(__name__)

SCHEMES = ("postgresql", "postgres")
_ATTEMPTS = 50
_TRANSACTION = "the transaction"
# Less than the second after which a loader that waits for us would be aborted as deadlocked.
_BRIEF_WAITS = "SET LOCAL lock_timeout = '200ms'"

# pg_class shows the snapshot's catalogue, and the functions show the present one.
_REPLACED = """
SELECT present.identity, attached
FROM pg_locks l
LEFT JOIN pg_class c ON c.oid = l.relation,
     pg_identify_object('pg_class'::regclass, l.relation, 0) present,
     LATERAL (SELECT pg_partition_root(l.relation) <> l.relation
                     AND c.relispartition IS NOT TRUE AS attached) partition
WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation' AND present.schema <> 'pg_catalog'
  AND present.type NOT IN ('index', 'toast table')
  AND (attached OR c.oid IS NULL OR c.relfilenode <> pg_relation_filenode(l.relation)
       OR present.identity <> c.relnamespace::regnamespace || '.' || quote_ident(c.relname))
"""


@dataclass(frozen=True)
class Transaction:
    run: Callable[[str, str], Sequence[Sequence[Any]]]  # of a name for errors, and a statement
    settings: Sequence[str]

    def begin(self) -> None:
        self.run(_TRANSACTION, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        for setting in self.settings:
            self.run(_TRANSACTION, f"SET LOCAL {setting}")

    def _begin_again(self) -> None:
        self.run(_TRANSACTION, "ROLLBACK AND CHAIN")
        self.begin()

    def _lock(self, read: Read) -> None:
        selected = ", ".join(map(quoted, read.columns))
        self.run(read.name, f"SELECT {selected} FROM {read.relation} LIMIT 0")

    def hold(self, reads: Sequence[Read]) -> None:
        for _ in range(_ATTEMPTS):
            self.run(_TRANSACTION, _BRIEF_WAITS)
            for read in reads:
                try:
                    self._lock(read)
                except EhrpipeError:
                    logger.info("Waiting for %s", read.name)
                    self._begin_again()
                    self._lock(read)  # holding no other lock. Any other error comes again here.
                    break
            else:
                if not self.run(_TRANSACTION, _REPLACED):
                    self.run(_TRANSACTION, "SET LOCAL lock_timeout TO DEFAULT")
                    return
            self._begin_again()
        raise DataError("The database's tables keep being replaced. Run again once it is loaded.")

    def confirm(self) -> None:
        """What a function reads is locked only as it runs. A new partition takes no row away."""
        for table, is_new_partition in self.run(_TRANSACTION, _REPLACED):
            if not is_new_partition:
                raise DataError(
                    f"{table}: the table changed while the database was being read. "
                    "Run again once it is loaded."
                )


def row_security(stated: object) -> str:
    """When it is off, a policy that would hide rows gives an error."""
    return f"row_security = {'on' if stated == 'on' else 'off'}"


def not_allowed(name: str, words: str) -> UsageError:
    return UsageError(
        f"{name}: {words}. Connect as a role that may read every row. If row-level security is "
        "meant to choose the rows, add the parameter row_security=on to the URL."
    )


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

    def begin(self) -> None:
        self._run(_TRANSACTION, "BEGIN")
        self.transaction.begin()

    def hold(self, reads: Sequence[Read]) -> None:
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
                yield name, f"{quoted(schema)}.{quoted(table)}", tuple(columns)

    def _schema(self, name: str, select: str) -> pa.Schema:
        # The driver prepares each statement, and the server refuses to prepare two in one.
        with self._translated(name, reads_rows=False):
            return self._fetch(f"{select} LIMIT 0").schema

    def columns(self, name: str, relation: str) -> tuple[str, ...]:
        return tuple(self._schema(name, f"SELECT * FROM {relation}").names)

    def batches(self, read: Read) -> Iterator[pa.RecordBatch]:
        name, selected = read.name, ", ".join(map(quoted, read.columns))
        schema = self._schema(name, f"SELECT {selected} FROM {read.relation}")
        cells = (f"{_cell(name, column)} AS {quoted(column.name)}" for column in schema)
        select, parameters = read.select(cells, "${}", partial(_has_id, name, schema))
        with self._translated(name, reads_rows=True), self.connection.cursor() as cursor:
            cursor.execute(select, parameters or None)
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


def _type_name(column: pa.Field) -> bytes:
    """Of a type that Arrow lacks."""
    return bytes((column.metadata or {}).get(b"ADBC:postgresql:typname", b""))


def _has_id(name: str, schema: pa.Schema, key: str, condition: Condition) -> str:
    column = schema.field(key)
    kind, cell = column.type, quoted(key)
    if pa.types.is_timestamp(kind):
        return EVERY_ROW
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or _type_name(column) == b"numeric":
        indexed = condition.on_number(cell)
    else:
        indexed = condition.on_uuid(cell, "::uuid") if _type_name(column) == b"uuid" else None
    text = f"{_cell(name, column)}::text"
    return indexed or condition.on_text(text, f"{text} ~ '[^!-~]|[.]0'")


def _cell(name: str, column: pa.Field) -> str:
    kind, cell = column.type, quoted(column.name)
    if pa.types.is_nested(kind):
        raise nested_column(name, column.name)
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        cell = sql.finite_time(cell)
        if getattr(kind, "tz", None):
            cell += "::text"  # keeps the session's clock, which decides the calendar day
    elif _type_name(column) == b"numeric":
        cell = f"trim_scale({cell})::text"
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        cell += "::text"
    return cell


def for_libpq(url: str) -> tuple[str, list[str], list[str]]:
    """The URL without our own parameters, the schemas that it named, and the session's settings."""
    _, user, password, rest = split_url(url)
    place, _, query = rest.partition("?")
    pairs = (pair.partition("=") for pair in query.split("&") if pair)
    options = _TIMEOUTS | {key: unquote(value) for key, _, value in pairs}
    schemas = [name for name in options.pop("schema", "").split(",") if name]
    settings = ["DateStyle = ISO", row_security(options.pop("row_security", None))]
    if schemas:
        settings.append(f"search_path = {', '.join(map(quoted, schemas))}")
    login = ":".join(quote(unquote(word), safe="") for word in (user, password)).rstrip(":")
    parameters = urlencode(options, quote_via=quote)
    return f"postgresql://{login}{'@' if login else ''}{place}?{parameters}", schemas, settings


@contextmanager
def connect(url: str, snapshot: Snapshot | None) -> Iterator[PostgresSession]:
    with needs_extra("postgres", "Reading from PostgreSQL"):
        from adbc_driver_postgresql import dbapi
    address, schemas, settings = for_libpq(url)
    try:
        connection = dbapi.connect(address, autocommit=True)
    except dbapi.Error as error:
        raise sql.cannot_connect(url, str(error).rpartition("Failed to connect: ")[2]) from None
    try:
        yield PostgresSession(connection, url, schemas, settings)
    finally:
        with suppress(dbapi.Error, RuntimeError):
            connection.close()  # which rolls back
