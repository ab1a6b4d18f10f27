"""SQLite files, through Python's own driver."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from ehrpipe.errors import UsageError
from ehrpipe.sources.databases import sql

_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}


@dataclass(frozen=True)
class SqliteSession(sql.Session):
    connection: sqlite3.Connection

    def tables(self) -> Iterable[tuple[str, str, tuple[str, ...]]]:
        listed = self.connection.execute(
            "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') "
            "AND substr(name, 1, 7) != 'sqlite_' ORDER BY name"
        )
        for (name,) in listed.fetchall():
            try:
                yield name, sql.quoted(name), self.columns(name, sql.quoted(name))
            except UsageError:
                continue  # a view of a table that is gone; a mapping that needs it will say so

    def columns(self, name: str, relation: str) -> tuple[str, ...]:
        select = f"SELECT * FROM {relation} LIMIT 0"
        try:
            self.connection.execute(f"EXPLAIN {select}")  # compiles it, and runs nothing
        except sqlite3.Error as error:
            raise sql.invalid_query(name, str(error)) from None
        with _reading(name):
            return tuple(column[0] for column in self.connection.execute(select).description)

    def batches(self, name: str, relation: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        # In double quotes, the name of a column that is gone would be read as text.
        selected = ", ".join("`" + column.replace("`", "``") + "`" for column in columns)
        with _reading(name):
            cursor = self.connection.execute(f"SELECT {selected} FROM {relation}")
            while rows := cursor.fetchmany(sql.ROWS_PER_FETCH):
                yield sql.text_batch(rows, columns)

    def cancel(self) -> None:
        self.connection.interrupt()


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        kind = getattr(error, "sqlite_errorname", "text that is not UTF-8")
        raise sql.failed_on_rows(name, kind) from None


def _authorise(action: int, table: str | None, *_: str | None) -> int:
    # The first use of a function such as json_each declares a table, in memory only.
    declares = action == sqlite3.SQLITE_UPDATE and table == "sqlite_master"
    return sqlite3.SQLITE_OK if action in _READING or declares else sqlite3.SQLITE_DENY


@contextmanager
def connect(path: str, scratch: Path | None) -> Iterator[SqliteSession]:
    address = f"{Path(path).resolve().as_uri()}?mode=ro"
    try:
        with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as connection:
            connection.execute("BEGIN")
            connection.execute("SELECT count(*) FROM sqlite_master")  # the snapshot starts here
            connection.set_authorizer(_authorise)
            yield SqliteSession(connection)
    except sqlite3.Error as error:
        raise UsageError(
            f"{path}: SQLite cannot read it ({error}). Close any program that is writing to it, "
            "or copy it again."
        ) from None
