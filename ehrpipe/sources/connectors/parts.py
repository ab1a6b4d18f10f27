"""What every connector yields: parts, their headers, and their cells.

A part is a file, a database table, a query's result or a frame. A mapped table has one or more.

Cells come in blocks: frames with one column per key that was asked for, `LINE` and `MALFORMED`.
A cell is text without surrounding spaces, or null. Dates, times, floats and booleans may keep their
types, and text in an unknown encoding comes as bytes. A malformed row's cells are what stood at
each position: a hint, never data.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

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
    names: tuple[str, ...]  # none, for a file with nothing in it
    rows: int = 0  # a rough estimate, from which the number of partitions is chosen
    line: int = 0  # in a text file or a sheet, where a title may stand above it
    delimiter: str = ""
    encoding: str | None = None
    from_folders: tuple[str | None, ...] = ()  # the cells of the last columns, as in `year=2024/`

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


def empty_table(name: str) -> DataError:
    return DataError(f"{name}: the file is empty. Export the table again.")


def is_row_of_data(names: Sequence[str]) -> bool:
    """Of a first line. Its cells must not be repeated in a message or a draft."""
    return not all(re.fullmatch(r"|[^\W\d][^\d]*\d{0,3}[^\d]*\d{0,3}", name) for name in names)


def nested_column(name: str, column: str) -> DataError:
    return DataError(f'{name}: column "{column}" is nested. Flatten it first.')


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


def tidied(block: pl.DataFrame, missing_values: Sequence[str]) -> pl.DataFrame:
    texts = [pl.col(name) for name, kind in block.schema.items() if kind == pl.String]
    return block.with_columns(cell.str.strip_chars() for cell in texts).with_columns(
        pl.when(~cell.is_in(["", *missing_values])).then(cell) for cell in texts
    )


def _without_placeholders(column: pl.Series, missing_values: Sequence[str]) -> pl.Series:
    """-999 or 1900-01-01 among `missing_values` means nothing in a typed column too."""
    if not (column.dtype.is_float() or column.dtype.is_temporal()):
        return column
    values: list[float | datetime] = []
    for text in missing_values:
        with suppress(ValueError):
            if column.dtype.is_temporal():
                values.append(datetime.fromisoformat(text).replace(tzinfo=None))
            elif math.isfinite(float(text)):
                values.append(float(text))
    if column.dtype.is_float():
        column = column.fill_nan(None)
    if not values:
        return column
    cells = column.dt.replace_time_zone(None) if column.dtype == pl.Datetime else column
    cells = cells.cast(pl.Datetime("us")) if column.dtype.is_temporal() else cells
    is_missing = cells.is_in(pl.Series(values).cast(cells.dtype).implode())
    return column.set(is_missing.fill_null(False), None)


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
        if isinstance(batch, pl.DataFrame):
            columns = batch.get_columns()
        else:
            columns = [_from_arrow(name, key, batch[key]) for key in batch.column_names]
        plain = (_without_placeholders(_plain(name, column), missing_values) for column in columns)
        block = pl.DataFrame(list(plain)).rename(column_key)
        yield numbered(tidied(block, missing_values), first_line)
        first_line += len(block)


def _unknown_type(name: str, column: str, kind: object) -> DataError:
    return DataError(f'{name}: column "{column}" has the type {kind}. Export it as text.')


def _from_arrow(name: str, key: str, cells: pa.Array | pa.ChunkedArray) -> pl.Series:
    """Polars lacks some of Arrow's types, and panics on them."""
    kind = cells.type
    if isinstance(kind, pa.BaseExtensionType):
        return _from_arrow(name, key, cells.cast(kind.storage_type))
    if pa.types.is_dictionary(kind):
        if isinstance(cells, pa.ChunkedArray):
            return _from_arrow(name, key, cells.cast(kind.value_type))
        return _from_arrow(name, key, cells.dictionary).gather(pl.Series(cells.indices))
    if pa.types.is_decimal(kind) and not pa.types.is_decimal128(kind):
        spelled = pc.replace_substring_regex(cells.cast(pa.string()), r"^0E.*", "0")
        return _without_zeros(pl.Series(key, spelled))
    if pa.types.is_timestamp(kind) and (kind.tz or "").startswith(("+", "-")):
        cells = cells.cast(pa.string())
    elif pa.types.is_float16(kind):
        cells = cells.cast(pa.float32())
    try:
        return pl.Series(key, cells)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        raise _unknown_type(name, key, kind) from None


def _without_zeros(decimals: pl.Series) -> pl.Series:
    """Databases export whole numbers as DECIMAL(38, 10)."""
    return decimals.str.replace(r"(\.\d*?)0*$", "$1").str.strip_suffix(".")


def _text_or_hex(cell: bytes) -> str:
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return cell.hex()


def _plain(name: str, column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        raise nested_column(name, column.name)
    if column.dtype.is_decimal():
        return _without_zeros(column.cast(pl.String))
    if column.dtype.is_float() or column.dtype in (pl.Date, pl.Datetime, pl.Boolean):
        return column
    try:
        return column.cast(pl.String)
    except pl.exceptions.PolarsError:
        if column.dtype != pl.Binary:
            raise _unknown_type(name, column.name, column.dtype) from None
    # Cell by cell, so that an ID is spelled alike in every block and table.
    texts = {cell: _text_or_hex(cell) for cell in column.drop_nulls().unique()}
    return column.replace_strict(texts, return_dtype=pl.String)
