"""SQLite files, through Python's own driver."""

import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from urllib.parse import unquote

import pyarrow as pa

from ehrpipe.errors import UsageError
from ehrpipe.sources.databases import sql
from ehrpipe.sources.databases.id_conditions import Condition
from ehrpipe.sources.databases.snapshot import Snapshot

logger = logging.getLogger(__name__)

_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}


@dataclass(frozen=True)
class SqliteSession(sql.Session):
    connection: sqlite3.Connection
    path: str
    cancelled: Event = field(default_factory=Event)

    def begin(self) -> None:
        """In brief attempts, since nothing interrupts SQLite's own wait for a lock."""
        self.connection.execute("BEGIN")
        if not self._starts_snapshot():
            logger.info("Waiting for the program that is writing to %s", self.path)
            while not (self.cancelled.is_set() or self._starts_snapshot()):
                continue
        self.connection.set_authorizer(_authorise)

    def _starts_snapshot(self) -> bool:
        try:
            self.connection.execute("SELECT count(*) FROM sqlite_master")
        except sqlite3.Error as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                return False
            raise sql.unreadable_file(self.path, "SQLite", error) from None
        return True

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

    def batches(self, read: sql.Read) -> Iterator[pa.RecordBatch]:
        with _reading(read.name):
            cursor = self.connection.execute(*read.select(map(_cell, read.columns), "?{}", _has_id))
            while rows := cursor.fetchmany(sql.ROWS_PER_FETCH):
                yield sql.text_batch(rows, read.columns)

    def cancel(self) -> None:
        self.cancelled.set()
        self.connection.interrupt()


def _cell(column: str) -> str:
    """In double quotes, the name of a column that is gone would be read as text."""
    return "`" + column.replace("`", "``") + "`"


def _has_id(column: str, condition: Condition) -> str:
    """Each cell has its own type. Numbers sort before text, so an index can tell them apart."""
    cell = _cell(column)
    text = f"CAST({cell} AS TEXT)"
    is_untidy = f"{text} GLOB '*[^!-~]*' OR {text} GLOB '*.0*'"
    as_text = f"typeof({cell}) = 'blob' OR {condition.on_text(text, is_untidy)}"
    as_number = condition.on_number(cell)
    return f"{as_number} OR {cell} >= '' AND ({as_text})" if as_number else as_text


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


def path_in(url: str) -> Path:
    """As in SQLAlchemy, three slashes start a relative path and four an absolute one."""
    return Path(unquote(url.partition(":///")[2].partition("?")[0]))


@contextmanager
def connect(path: str, snapshot: Snapshot | None) -> Iterator[SqliteSession]:
    address = f"{Path(path).resolve().as_uri()}?mode=ro"
    try:
        connection = sqlite3.connect(address, timeout=0.5, uri=True, check_same_thread=False)
    except sqlite3.Error as error:
        raise sql.unreadable_file(path, "SQLite", error) from None
    with closing(connection):
        yield SqliteSession(connection, path)
