"""What every connector yields: parts, their headers, and their cells.

A part is a file, a database table, a query's result or a frame. A mapped table has one or more.

Cells come in blocks: frames with one column per key that was asked for, `LINE` and `MALFORMED`.
A cell is text without surrounding spaces, or null. Dates, times, floats and booleans may keep their
types. A malformed row's cells are what stood at each position: a hint, never data.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import polars as pl

from ehrpipe.errors import DataError

# Column keys are lower case, so these cannot collide with a table's own.
LINE = "LINE"  # where the row starts in a text file, or else its number, from 1
MALFORMED = "MALFORMED"
OF_OTHERS = "OF_OTHERS"  # only in a block of visits that `one_subject.py` needs but did not choose

MAX_COLUMNS = 10_000
ROWS_PER_BLOCK = 250_000


@lru_cache(maxsize=2**12)  # the parts of a table all have the same names
def column_key(name: str) -> str:
    """Column names match without regard to case or stray spaces."""
    return " ".join(name.removesuffix("?").split()).casefold()


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]  # none, for a file with nothing in it
    rows: int = 0  # a rough estimate, from which the number of partitions is chosen
    line: int = 0  # in a text file or a sheet, where a title may stand above it
    delimiter: str = ""
    encoding: str | None = None
    from_folders: tuple[str | None, ...] = ()  # the cells of the last columns, as in `year=2024/`
    spreads_lists: bool = False  # then a list in a Parquet cell gives a row for each of its items
    only_lines: tuple[int, ...] | None = None  # then Parquet skips row groups with none of them

    def positions(self, keys: Iterable[str]) -> dict[str, int]:
        own = [column_key(name) for name in self.names]
        return {key: own.index(key) for key in keys}

    def names_of(self, keys: Iterable[str]) -> list[str]:
        return [self.names[position] for position in self.positions(keys).values()]


class Part(Protocol):
    """A frozen dataclass that can be hashed and sent to a worker. It holds nothing open."""

    @property
    def name(self) -> str:
        """What `file:` is matched against, and what the ledger and errors call it."""

    @property
    def size(self) -> int:
        """In bytes, roughly. The largest tables are read first."""

    def header(self, wanted: Collection[str] = (), encoding: str | None = None) -> Header:
        """Its columns. `wanted` helps to find them below a title; `encoding` is the stated one."""

    def cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        """Every row once, in blocks. May be called again, and then gives the same rows."""

    def fingerprint(self) -> str:
        """Differs if the rows do. Parts with the same `stamp` share it."""

    def stamp(self) -> str:
        """Cheap. Names the stored thing and its version, to notice a change during the read."""


def changed_during_read(name: str) -> DataError:
    return DataError(
        f"{name}: the file changed while it was being read. "
        "Run again once the delivery is complete."
    )


def empty_table(name: str) -> DataError:
    return DataError(f"{name}: the file is empty. Export the table again.")


def tidied(block: pl.DataFrame, missing_values: Sequence[str]) -> pl.DataFrame:
    texts = [pl.col(name) for name, kind in block.schema.items() if kind == pl.String]
    return block.with_columns(cell.str.strip_chars() for cell in texts).with_columns(
        pl.when(~cell.is_in(["", *missing_values])).then(cell) for cell in texts
    )


def numbered(block: pl.DataFrame, first_line: int) -> pl.DataFrame:
    return block.with_row_index(LINE, first_line).with_columns(pl.lit(False).alias(MALFORMED))


def gathered(blocks: Iterable[pl.DataFrame], least_rows: int) -> Iterator[pl.DataFrame]:
    """Joins neighbours that have the same columns, until they hold so many rows."""
    waiting: list[pl.DataFrame] = []
    for block in blocks:
        if waiting and block.schema != waiting[0].schema:
            yield pl.concat(waiting, rechunk=True)
            waiting = []
        waiting.append(block)
        if sum(map(len, waiting)) >= least_rows:
            yield pl.concat(waiting, rechunk=True)
            waiting = []
    if waiting:
        yield pl.concat(waiting, rechunk=True)


def is_row_of_data(names: Sequence[str]) -> bool:
    """Of a first line. Its cells must not be repeated in a message or a draft."""
    return not all(re.fullmatch(r"|[^\W\d][^\d]*\d{0,3}[^\d]*\d{0,3}", name) for name in names)


def resembles(cells: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether most filled cells look like those of the rows, in having digits and spaces."""

    def look(cell: str) -> tuple[bool, bool]:
        return any(map(str.isdigit, cell)), " " in cell.strip()

    votes = []
    for position, cell in enumerate(cells):
        others = {look(row[position]) for row in rows if position < len(row) and row[position]}
        if cell and others:
            votes.append(look(cell) in others)
    return sum(votes) > len(votes) / 2


def refuse_rows_above_header(name: str, lines: Sequence[Sequence[str]], header_line: int) -> None:
    """What stands above the header is skipped as a title, so it must not be data."""
    width = len(lines[header_line - 1])
    above = lines[: header_line - 1]
    below = [cells for cells in lines[header_line:] if len(cells) == width and any(cells)]
    for number, cells in enumerate(above, start=1):
        is_full = len(cells) == width and sum(map(bool, cells)) > 1
        has_digits = any(character.isdigit() for cell in cells for character in cell)
        is_data = resembles(cells, below) if below else has_digits
        if is_full and is_data:
            raise DataError(
                f"{name}, line {number}: this looks like a row of data, but stands above the "
                f"header on line {header_line}. Move the header to the top, or remove the title."
            )
