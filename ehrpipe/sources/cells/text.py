"""Cells as the text that was meant, whatever type they passed through."""

from collections.abc import Sequence

import polars as pl

from ehrpipe.sources.cells.dialect import EITHER, Survey
from ehrpipe.sources.parts import column_key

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
