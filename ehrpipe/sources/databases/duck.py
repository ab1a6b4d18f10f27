"""DuckDB, shut off from files and hosts. It reads its own database files, and runs queries."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from ehrpipe.errors import UsageError
from ehrpipe.sources.cells.typed_columns import nested_column
from ehrpipe.sources.databases import sql
from ehrpipe.sources.databases.deadlines import linked
from ehrpipe.sources.databases.id_conditions import EVERY_ROW, Condition
from ehrpipe.sources.databases.snapshot import Limits, Snapshot
from ehrpipe.sources.parts import ROWS_PER_BLOCK

MEMORY_LIMIT = "2GB"  # beyond it, joins and sorts spill to the scratch folder

_NUMBER_TYPES = {"float", "double", "integer", "bigint", "decimal"}
_KEPT_TYPES = {"boolean", "varchar", "blob", *_NUMBER_TYPES}
_TIME_TYPES = {"date", "timestamp", "timestamp with time zone"}
_NESTED_TYPES = {"list", "array", "struct", "map", "union"}


@dataclass(frozen=True)
class DuckSession(sql.Session):
    connection: Any
    limits: Limits

    def tables(self) -> Iterable[tuple[str, str, tuple[str, ...]]]:
        listed = self.connection.execute(
            "SELECT schema_name, table_name, list(column_name ORDER BY column_index) "
            "FROM duckdb_columns() WHERE database_name = current_database() AND NOT internal "
            "GROUP BY ALL ORDER BY ALL"
        )
        for schema, table, columns in listed.fetchall():
            name = table if schema == "main" else f"{schema}/{table}"
            yield name, f"{sql.quoted(schema)}.{sql.quoted(table)}", tuple(columns)

    def columns(self, name: str, relation: str) -> tuple[str, ...]:
        return tuple(self._types(name, relation))

    def _types(self, name: str, relation: str) -> dict[str, str]:
        import duckdb

        select = f"SELECT * FROM {relation}"
        try:
            kinds = [statement.type for statement in self.connection.extract_statements(select)]
            if kinds != [duckdb.StatementType.SELECT]:
                raise sql.not_one_select(name)
            planned = self.connection.sql(select)
        except duckdb.PermissionException:
            raise UsageError(
                f"{name}: a query can read only the tables of the data, by their names. "
                "It cannot open a file or a URL."
            ) from None
        except duckdb.Error as error:
            raise sql.invalid_query(name, str(error)) from None
        return {
            column: kind.id for column, kind in zip(planned.columns, planned.types, strict=True)
        }

    def batches(self, read: sql.Read) -> Iterator[pa.RecordBatch]:
        import duckdb

        name, types = read.name, self._types(read.name, read.relation)
        cells = (_selected(name, column, types[column]) for column in read.columns)
        select, parameters = read.select(cells, "${}", partial(_has_id, types))
        try:
            result = self.connection.sql(select, params=parameters or None)
            yield from result.to_arrow_reader(ROWS_PER_BLOCK)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if "No space left on device" in str(error):
                raise
            if "max_temp_directory_size" in str(error):
                raise self.limits.exceeded_by(name) from None
            kind, found, _ = str(error).partition(" Error:")
            raise sql.failed_on_rows(name, f"{kind} Error" if found else "error") from None

    def cancel(self) -> None:
        self.connection.interrupt()


def _has_id(types: Mapping[str, str], column: str, condition: Condition) -> str:
    cell, kind = sql.quoted(column), types[column]
    if kind in _NUMBER_TYPES:
        return condition.on_number(cell) or EVERY_ROW
    if kind == "blob" or kind in _TIME_TYPES:  # which the readers spell in their own way
        return EVERY_ROW
    text = f"CAST({cell} AS VARCHAR)"
    return condition.on_text(text, f"regexp_matches({text}, '[^!-~]|[.]0')")


def _selected(name: str, column: str, kind: str) -> str:
    cell = alias = sql.quoted(column)
    if kind in _NESTED_TYPES:
        raise nested_column(name, column)
    if kind in _TIME_TYPES:
        cell = sql.finite_time(cell)
    elif kind not in _KEPT_TYPES:
        cell = f"CAST({cell} AS VARCHAR)"
    return f"{cell} AS {alias}"


def planned_columns(name: str, relation: str, setup: Iterable[str]) -> tuple[str, ...]:
    with linked(name, _shut_off(setup, (), None), Limits().timeout_minutes) as link:
        return link.call(name, lambda session: session.columns(name, relation))


def run(
    read: sql.Read,
    setup: Iterable[str] = (),
    files: Iterable[Path] = (),
    snapshot: Snapshot | None = None,
) -> Iterator[pa.RecordBatch]:
    """After the statements of `setup`, nothing but these files can be opened."""
    limits = snapshot.limits if snapshot else Limits()
    connecting = linked(read.name, _shut_off(setup, files, snapshot), limits.timeout_minutes)
    with ExitStack() as stack:
        if snapshot:
            snapshot.push(stack)  # an interruption between two batches does not pass through here
        yield from sql.batches_of(stack.enter_context(connecting), read, limits)


@contextmanager
def _shut_off(
    setup: Iterable[str], files: Iterable[Path], snapshot: Snapshot | None
) -> Iterator[sql.Session]:
    import duckdb

    limits = snapshot.limits if snapshot else Limits()
    config: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "allow_persistent_secrets": False,
        "python_enable_replacements": False,  # else a table's name could find a Python variable
        "memory_limit": MEMORY_LIMIT,
        "temp_directory": str(snapshot.new_path()) if snapshot else "",
        "max_temp_directory_size": f"{limits.max_extract_gb:f}GB",
    }
    with duckdb.connect(config=config) as connection:
        for statement in (
            "SET enable_progress_bar = false",
            "SET TimeZone = 'UTC'",
            *setup,
            f"SET allowed_paths = [{', '.join(map(sql.literal, files))}]",
            "SET enable_external_access = false",
            "SET lock_configuration = true",
            "BEGIN TRANSACTION READ ONLY",
        ):
            connection.execute(statement)
        yield DuckSession(connection, limits)


@contextmanager
def connect(path: str, snapshot: Snapshot | None) -> Iterator[sql.Session]:
    import duckdb

    attach = f"ATTACH {sql.literal(path)} AS ehrpipe_data (TYPE duckdb, READ_ONLY)"
    try:
        with _shut_off([attach, "USE ehrpipe_data"], [], snapshot) as session:
            yield session
    except duckdb.Error as error:
        raise sql.unreadable_file(path, "DuckDB", type(error).__name__) from None
