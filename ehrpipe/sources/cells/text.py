"""Cells as the text that was meant, whatever type they passed through."""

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
from ehrpipe.sources.cells.dialect import EITHER, Survey
from ehrpipe.sources.parts import column_key, numbered, tidied

NO_TEXT = pl.lit(None, pl.String)

# What is left of a long number that a spreadsheet or a float could not hold.
EXPONENT_FORM = r"-?(\d([.,]\d+)?[eE]\+\d+|\d[.,]\d+[eE]\d\d?|\d{16,}\.0)$"
_LOST_DIGITS = "1E+99"
_FLOAT_FORM = r"^(0|-?[1-9]\d{0,14})\.(0{1,2}|0{4,})$"  # 1.000 may be a thousand
_ICD9_OF_FIVE_DIGITS = r"^\d{2,3}\.00$"
_LIKE_ICD9 = r"^\d{2,3}\.0$"


def _is_exact(number: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    return number.abs() <= (2**24 - 1 if dtype == pl.Float32 else 2**53 - 1)


def text(schema: pl.Schema, column: str) -> pl.Expr:
    """A column as a CSV file would spell it, or nulls if the file lacks it."""
    key = column_key(column)
    if key not in schema:
        return NO_TEXT
    if schema[key] == pl.Datetime:
        return pl.col(key).dt.to_string("%Y-%m-%d %H:%M:%S%.f")
    if not schema[key].is_float():
        return pl.col(key).cast(pl.String)
    # Parquet writers turn an integer column with gaps into floats.
    number = pl.col(key).fill_nan(None)
    whole = (number == number.floor()) & _is_exact(number, schema[key])
    digits = number.cast(pl.Int64, strict=False).cast(pl.String)
    return pl.when(whole).then(digits).otherwise(number.cast(pl.String))


def first_text(schema: pl.Schema, columns: Sequence[str]) -> pl.Expr:
    return pl.coalesce(text(schema, column) for column in columns) if columns else NO_TEXT


def exact_text(column: pl.Series) -> pl.Series:
    """For IDs, codes and dates, where a float that has lost digits must not pass for whole."""
    if column.dtype == pl.String:
        return column
    cells = column.to_frame("cell")
    spelled = text(cells.schema, "cell")
    if column.dtype.is_float():
        is_rounded = ~_is_exact(pl.col("cell").fill_nan(None), column.dtype)
        spelled = pl.when(is_rounded).then(pl.lit(_LOST_DIGITS)).otherwise(spelled)
    return cells.select(spelled.alias(column.name)).to_series()


def blanked(column: pl.Series, where: pl.Series) -> pl.Series:
    return column.set(where, None) if where.any() else column


def nulls(schema: pl.Schema, length: int) -> pl.DataFrame:
    return pl.select(pl.repeat(None, length, dtype=schema[name]).alias(name) for name in schema)


def has_marks(column: pl.Series) -> bool:
    """Whether a cell may have passed through a float."""
    return bool(column.str.contains_any([".", ",", "+"]).any())


def without_float_ending(column: pl.Series) -> pl.Series:
    """`11.0`, as pandas writes a column of whole numbers with gaps, is `11`. So is `11.00`."""
    return column.str.replace(_FLOAT_FORM, "$1")


def as_codes(column: pl.Series, survey: Survey) -> pl.Series:
    """Unlike an ID, `250.0` may be a code as it stands, so the whole column decides."""
    dotted = column.filter(column.str.contains(".", literal=True))
    if dotted.is_empty():
        return column
    is_float = dotted.str.contains(_FLOAT_FORM) & ~dotted.str.contains(_ICD9_OF_FIVE_DIGITS)
    floats, either = int(is_float.sum()), int((is_float & dotted.str.contains(_LIKE_ICD9)).sum())
    damaged = int(dotted.str.contains(f"^{EXPONENT_FORM}").sum())
    votes = {
        "as_written": len(dotted) - floats - damaged,
        "floats": floats - either,
        EITHER: either,
    }
    is_floats = survey.ask(column.name, "whole_numbers", votes) == "floats"
    return without_float_ending(column) if is_floats else column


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
