"""What every connector yields: parts, their headers, and their cells.

A part is a file, a database table, a query's result or a frame. A mapped table has one or more.

Cells come in blocks: frames with one column per key that was asked for, `LINE` and `MALFORMED`.
A cell is text without surrounding spaces, or null. Dates, times, floats and booleans may keep their
types. A malformed row's cells are what stood at each position: a hint, never data.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import polars as pl
import pyarrow as pa

from ehrpipe.errors import DataError

# Column keys are lower case, so these two cannot collide with a table's own.
LINE = "LINE"  # where the row starts in a text file, or else its number, from 1
MALFORMED = "MALFORMED"

MAX_COLUMNS = 10_000
ROWS_PER_BLOCK = 250_000


def column_key(name: str) -> str:
    """Column names match without regard to case or stray spaces."""
    return " ".join(name.removesuffix("?").split()).casefold()


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    rows: int = 0  # a rough estimate, from which the number of partitions is chosen
    line: int = 0  # in a text file or a sheet, where a title may stand above it
    delimiter: str = ""
    encoding: str | None = None

    def positions(self, keys: Iterable[str]) -> dict[str, int]:
        own = [column_key(name) for name in self.names]
        return {key: own.index(key) for key in keys}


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


def tidied(block: pl.DataFrame, missing_values: Sequence[str]) -> pl.DataFrame:
    texts = [pl.col(name) for name, kind in block.schema.items() if kind == pl.String]
    return block.with_columns(cell.str.strip_chars() for cell in texts).with_columns(
        pl.when(~cell.is_in(["", *missing_values])).then(cell) for cell in texts
    )


def numbered(block: pl.DataFrame, first_line: int) -> pl.DataFrame:
    return block.with_row_index(LINE, first_line).with_columns(pl.lit(False).alias(MALFORMED))


def typed_cells(
    name: str,
    batches: Iterable[pa.RecordBatch | pa.Table | pl.DataFrame],
    missing_values: Sequence[str],
    first_line: int = 1,
) -> Iterator[pl.DataFrame]:
    """Blocks of cells from batches of any types, which hold just the mapped columns."""
    for batch in batches:
        block = pl.DataFrame(batch).rename(column_key)
        block = pl.DataFrame([_plain(name, column) for column in block])
        yield numbered(tidied(block, missing_values), first_line)
        first_line += len(block)


def _plain(name: str, column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        raise DataError(f'{name}: column "{column.name}" is nested. Flatten it first.')
    if column.dtype.is_decimal():
        # Databases export whole numbers as DECIMAL(38, 10).
        return column.cast(pl.String).str.replace(r"(\.\d*?)0*$", "$1").str.strip_suffix(".")
    if column.dtype == pl.Binary:
        try:
            return column.cast(pl.String)
        except pl.exceptions.PolarsError:
            return column.bin.encode("hex")
    keeps_type = column.dtype.is_float() or column.dtype in (pl.Date, pl.Datetime)
    return column if keeps_type else column.cast(pl.String)
