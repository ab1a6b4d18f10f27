"""What all databases share: a table or a query as a part, and the rule for a query's text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ehrpipe.errors import ConnectionLostError, DataError, EhrpipeError, UsageError
from ehrpipe.locations import shown, without_secrets
from ehrpipe.sources.cells.typed_columns import text_array
from ehrpipe.sources.databases.deadlines import Link, linked
from ehrpipe.sources.databases.id_conditions import Condition
from ehrpipe.sources.databases.snapshot import Limits, LivePart, Snapshot

ROWS_PER_FETCH = 50_000  # of drivers that give Python objects

_COMMENT = r"--[^\n\r]*|/\*.*?\*/"
_QUOTED = r"""\b[eE]'(?:[^'\\]|\\.)*'|'[^']*'|"[^"]*"|`[^`]*`|\$(\w*)\$.*?\$\1\$"""
_COMMENT_OR_QUOTED = re.compile(f"{_COMMENT}|{_QUOTED}", re.DOTALL)


@dataclass(frozen=True)
class Read:
    """Every row, or only those with one of the `ids` in one of the `id_columns`."""

    name: str
    relation: str
    columns: tuple[str, ...]
    id_columns: tuple[str, ...] = ()
    ids: tuple[str, ...] = field(default=(), repr=False)

    def select(
        self, cells: Iterable[str], mark: str, has_id: Callable[[str, Condition], str]
    ) -> tuple[str, list[object]]:
        """The statement and its parameters. `mark` spells one, with {} for its number from 1."""
        select = f"SELECT {', '.join(cells)} FROM {self.relation}"
        if not self.id_columns:
            return select, []
        condition = Condition(self.ids, mark)
        tests = (f"({has_id(column, condition)})" for column in self.id_columns)
        return f"{select} WHERE {' OR '.join(tests)}", condition.parameters


class Session(ABC):
    """A read-only transaction. `relation` is SQL that can follow FROM; `name` is for errors."""

    @abstractmethod
    def tables(self) -> Iterable[tuple[str, str, tuple[str, ...]]]:
        """The name, relation and columns of each table and view."""

    @abstractmethod
    def columns(self, name: str, relation: str) -> tuple[str, ...]:
        """Reads no row, so its errors may quote the database's own words."""

    @abstractmethod
    def batches(self, read: Read) -> Iterator[pa.RecordBatch]:
        """A generator, so that nothing runs before the first batch is asked for."""

    @abstractmethod
    def cancel(self) -> None:
        """Called from another thread, to end the statement that is running."""

    def begin(self) -> None:
        """Starts the snapshot, where that may have to wait for a lock."""
        return

    def hold(self, reads: Sequence[Read]) -> None:
        """Before any is read: locks them, where the transaction alone does not keep them whole."""
        return

    def confirm(self) -> None:
        """After all are read: raises if they may not agree with each other."""
        return


@dataclass(frozen=True)
class Database:
    # Takes the address, and a snapshot if rows are to be read.
    connect: Callable[[str, Snapshot | None], AbstractContextManager[Session]]
    address: str = field(repr=False)  # may hold a password

    @contextmanager
    def _linked(self, snapshot: Snapshot | None, minutes: float) -> Iterator[Link[Session]]:
        place = shown(self.address)
        with linked(place, self.connect(self.address, snapshot), minutes) as link:
            link.call(place, lambda session: session.begin())
            yield link
            link.call(place, lambda session: session.confirm())

    def tables(self, timeout_minutes: float) -> list["Relation"]:
        with self._linked(None, timeout_minutes) as link:
            listed = link.call(shown(self.address), lambda session: list(session.tables()))
        return [Relation(name, columns, self, sql) for name, sql, columns in listed]

    def query(self, name: str, select: str, timeout_minutes: float) -> "Relation":
        relation = subquery(name, select)
        with self._linked(None, timeout_minutes) as link:
            columns = link.call(name, lambda session: session.columns(name, relation))
        return Relation(name, columns, self, relation)

    def link(self, snapshot: Snapshot) -> Link[Session]:
        connecting = self._linked(snapshot, snapshot.limits.timeout_minutes)
        return snapshot.once(self, lambda: snapshot.enter_context(connecting))

    def batches(self, read: Read, snapshot: Snapshot) -> Iterator[pa.RecordBatch]:
        return batches_of(self.link(snapshot), read, snapshot.limits)


def batches_of(link: Link[Session], read: Read, limits: Limits) -> Iterator[pa.RecordBatch]:
    size = 0
    for batch in link.stream(read.name, lambda session: session.batches(read)):
        size += batch.nbytes
        if size > limits.max_extract_gb * 1e9:
            raise limits.exceeded_by(read.name)
        yield batch


@dataclass(frozen=True)
class Relation(LivePart):
    """A table, a view or a query in a database."""

    name: str = field(compare=False)  # blocks that share a query share its extract
    columns: tuple[str, ...]
    database: Database
    sql: str

    def batches(self, columns: Sequence[str], snapshot: Snapshot) -> Iterator[pa.RecordBatch]:
        return self.database.batches(Read(self.name, self.sql, tuple(columns)), snapshot)


def hold(wanted: Sequence[tuple[Relation, Iterable[str]]], snapshot: Snapshot) -> None:
    """Tells a database of all that will be read from it, with the columns, before any is."""
    if reads := [Read(part.name, part.sql, tuple(columns)) for part, columns in wanted]:
        database = wanted[0][0].database
        database.link(snapshot).call(shown(database.address), lambda session: session.hold(reads))


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def subquery(name: str, select: str) -> str:
    """One SELECT, wrapped so that it can follow FROM.

    This gives the clear message. Each connector also has its database enforce the rule.
    """
    code = _COMMENT_OR_QUOTED.sub(_blanked, select).rstrip().rstrip("; \t\r\n")
    depth = 0
    for bracket in re.findall(r"[()]", code):
        depth += 1 if bracket == "(" else -1
        if depth < 0:
            break
    if ";" in code or not re.match(r"[\s(]*(select|with|from|values|unpivot|pivot)\b", code, re.I):
        raise not_one_select(name)
    if depth:
        raise UsageError(f"{name}: its brackets do not match. Correct the query.")
    return f"(\n{select[: len(code)]}\n) q"


def _blanked(found: re.Match[str]) -> str:
    return (" " if found[0].startswith(("--", "/*")) else "'") * len(found[0])


def finite_time(cell: str) -> str:
    """A time of "infinity" becomes 9999-12-31, the placeholder that files use for "not yet"."""
    bounds = "WHEN 'infinity' THEN '9999-12-31' WHEN '-infinity' THEN '0001-01-01'"
    return f"(CASE {cell} {bounds} ELSE {cell} END)"


def cannot_connect(url: str, message: str) -> EhrpipeError:
    words = without_secrets(message, url).rstrip(".?")
    if re.search("password|authenticat|login failed|denied|does not exist|pg_hba", words, re.I):
        return UsageError(
            f"{shown(url)}: the server refused the connection ({words}). "
            "Check the database's name, the user and the password."
        )
    return ConnectionLostError(
        f"{shown(url)}: no connection ({words}). Check the URL and the server."
    )


def connection_lost(name: str, url: str) -> EhrpipeError:
    return ConnectionLostError(
        f"{shown(url)}: the connection was lost while reading {name}. Run the command again."
    )


def unreadable_file(path: str, program: str, cause: object) -> UsageError:
    return UsageError(
        f"{path}: {program} cannot read it ({cause}). Close any program that is writing to it, "
        "or copy it again."
    )


def not_one_select(name: str) -> UsageError:
    return UsageError(f"{name}: a query must be one SELECT that changes nothing. Correct it.")


def invalid_query(name: str, message: str) -> UsageError:
    words = " ".join(message.split("\nLINE ")[0].split()).rstrip(".")
    return UsageError(f"{name}: {words}. Correct the query.")


def failed_on_rows(name: str, kind: str) -> DataError:
    """The database's own message may quote the cell that it failed on."""
    return DataError(
        f"{name}: reading it failed ({kind}). The database's message is withheld because it may "
        "quote a cell. If a cast fails, leave the column as text or use TRY_CAST, so that the "
        "ledger counts those rows."
    )


def text_batch(rows: Sequence[Sequence[Any]], columns: Sequence[str]) -> pa.RecordBatch:
    """Rows of Python objects as text, since their types can change from one row to the next."""
    cells = [text_array(column) for column in zip(*rows, strict=True)]
    return pa.record_batch(cells, names=list(columns))
