"""Columns that come with types, from Parquet, a database or a frame, as the cells of `parts.py`."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from ehrpipe.errors import DataError
from ehrpipe.sources.parts import column_key, numbered, tidied


def text_array(cells: Iterable[Any]) -> pa.Array:
    return pa.array(map(as_text, cells), pa.string())


def as_text(cell: Any) -> str | None:
    match cell:
        case None | str():
            return cell
        case bool():
            return "true" if cell else "false"
        case float():
            return None if cell != cell else repr(cell).removesuffix(".0")
        case Decimal():
            digits = f"{cell:f}"
            return digits.rstrip("0").removesuffix(".") if "." in digits else digits
        case bytes() | memoryview():
            return cell.hex()
        case date():
            return cell.isoformat().replace("T", " ")
    return str(cell)


def typed_cells(
    name: str,
    batches: Iterable[pa.RecordBatch | pa.Table | pl.DataFrame],
    missing_values: Sequence[str],
    first_line: int = 1,
) -> Iterator[pl.DataFrame]:
    """Blocks of cells from batches of any types, which hold just the mapped columns."""
    for batch in batches:
        if isinstance(batch, pl.DataFrame):
            columns = [_plain(name, column, missing_values) for column in batch]
        else:
            columns = [_arrow_cells(name, k, batch[k], missing_values) for k in batch.column_names]
        block = pl.DataFrame(columns).rename(column_key)
        yield numbered(block, first_line)
        first_line += len(block)


def _unknown_type(name: str, column: str, kind: object) -> DataError:
    return DataError(f'{name}: column "{column}" has the type {kind}. Export it as text.')


def _arrow_cells(
    name: str, key: str, cells: pa.Array | pa.ChunkedArray, missing_values: Sequence[str]
) -> pl.Series:
    if isinstance(cells, pa.DictionaryArray):  # each distinct cell is then tidied once
        distinct = _arrow_cells(name, key, cells.dictionary, missing_values)
        return distinct.gather(pl.Series(cells.indices))
    return _plain(name, _from_arrow(name, key, cells), missing_values)


def _from_arrow(name: str, key: str, cells: pa.Array | pa.ChunkedArray) -> pl.Series:
    """Polars lacks some of Arrow's types, and panics on them."""
    kind = cells.type
    if isinstance(kind, pa.BaseExtensionType):
        return _from_arrow(name, key, cells.cast(kind.storage_type))
    if pa.types.is_dictionary(kind):
        return _from_arrow(name, key, cells.cast(kind.value_type))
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


def _plain(name: str, column: pl.Series, missing_values: Sequence[str]) -> pl.Series:
    if column.dtype.is_integer():
        absent = any(re.fullmatch(r"-?\d+", text) for text in missing_values)
        texts = column.cast(pl.String)
        return tidied(texts.to_frame(), missing_values).to_series() if absent else texts
    if column.dtype.is_float() or column.dtype in (pl.Date, pl.Datetime):
        return _without_placeholders(column, missing_values)
    if column.dtype == pl.Boolean:
        return column
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6  # seconds
    return tidied(_as_text(name, column).to_frame(), missing_values).to_series()


def _as_text(name: str, column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        raise nested_column(name, column.name)
    if column.dtype.is_decimal():
        return _without_zeros(column.cast(pl.String))
    try:
        return column.cast(pl.String)
    except pl.exceptions.PolarsError:
        if column.dtype != pl.Binary:
            raise _unknown_type(name, column.name, column.dtype) from None
    # Cell by cell, so that an ID is spelled alike in every block and table.
    texts = {cell: _text_or_hex(cell) for cell in column.drop_nulls().unique()}
    return column.replace_strict(texts, return_dtype=pl.String)


def _without_placeholders(column: pl.Series, missing_values: Sequence[str]) -> pl.Series:
    """-999 or 1900-01-01 among `missing_values` means nothing in a typed column too."""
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


def nested_column(name: str, column: str) -> DataError:
    return DataError(f'{name}: column "{column}" is nested. Flatten it first.')
