"""Cells to results: a number, a bounded number such as `>50`, or a category such as `positive`.

value        the number, or the bound
value_bound  +1 if the result lies above `value`, -1 if below, null if it is exact
value_text   the category, in lower case
unit         the unit that the cell writes after its number, as in `7.5 g/dL`
"""

from collections.abc import Callable, Mapping

import polars as pl

from ehrpipe.sources.cells.dialect import DOUBT, EITHER
from ehrpipe.sources.cells.text import blanked, exact_text, nulls

VALUES = pl.Schema(
    {"value": pl.Float32, "value_bound": pl.Int8, "value_text": pl.String, "unit": pl.String}
)
MAX_CATEGORY_LENGTH = 60  # anything longer is prose

DecimalMark = Callable[[Mapping[str, int]], str]  # from a block's votes to the column's answer

_BOUND = r"^(?:[<>]=?|=[<>]?|[\u2264\u2265]) ?"
_COULD_BE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
# Broken numbers, those in an accountant's brackets, and a spreadsheet's errors.
_MEANT_AS_NUMBER = r"^[-+(]?(inf(inity)?|[\d.,' ]*(e[-+]?\d+)?[-)]?)$|^#\S+[!?]$|^#+$"
_FLAG = r"[(\[]?(?:(?i:hh?|ll?|high|low|hi|lo|\b[an])\b|[*!\u2191\u2193]+)[)\]]?"
# With no space before it, a unit must not be the rest of a category such as 3rd, 2b or 1/2.
_UNIT = (
    r"[x\u00d7*]? ?10[\^*eE]?\d+/[^\s*!]+|[%\u00b0]\pL?|\pL*/\pL[^\s*!]*(?: m2)?|[CF]\b"
    r"|(?i:mm ?hg|[mkcnpu\u03bc]?(?:g|mol|eq)|[mdfu\u03bc]l|[mc]m|i?u|bpm|lbs?|sec|min"
    r"|(?:hour|day|week|month|year)s?)\b"
)
# A number with a flag or a unit, and then words that hold no other number, or anything in brackets.
_ANNOTATED = (
    rf"^(?:[HL]{{1,2}} )?(?<number>[-+]?[.,]?\d(?:[\d.,']| \d{{3}}\b)*?)"
    rf"(?:(?: ?{_FLAG} | ?)(?<unit>{_UNIT}))?(?: ?{_FLAG})?(?: \pL\D*)?(?: [(\[].*)?$"
)
_STAGE = r"^\d[CF]$"  # and no temperature


def no_values(length: int) -> pl.DataFrame:
    return nulls(VALUES, length)


def _finite(numbers: pl.Series) -> pl.Series:
    numbers = numbers.cast(pl.Float32, strict=False).alias("value")
    return blanked(numbers, ~numbers.is_finite().fill_null(True))


def _number(text: pl.Expr, mark: str) -> pl.Expr:
    """Polars reads the number. The other mark and spaces may only part it in thousands."""
    thousands = f"[{'.' if mark == ',' else ','} '\u2019]"
    grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{mark}][\deE+-]*)?$")
    bare = pl.when(~text.str.contains(thousands)).then(text)
    plain = pl.when(grouped).then(text.str.replace_all(thousands, "")).otherwise(bare)
    return plain.str.replace(",", ".", literal=True).cast(pl.Float32, strict=False)


def as_category(cells: pl.Expr) -> pl.Expr:
    text = cells.str.to_lowercase().str.normalize("NFC").str.replace_all(r"\s+", " ")
    return pl.when(text.str.len_chars() <= MAX_CATEGORY_LENGTH).then(text)


def is_doubtful(categories: pl.Series) -> pl.Series:
    """`120/80` and `approx. 2.5` were hardly meant as categories. `2+` was."""
    return categories.str.contains(r"\d[.,]\d|\d\d/\d").fill_null(False)


def parse_values(cells: pl.Series, decimal: DecimalMark, *, dots_in_doubt: bool) -> pl.DataFrame:
    """`dots_in_doubt`: without other evidence, `1.250` may not be taken for a fraction."""
    if cells.dtype.is_float():
        return no_values(len(cells)).with_columns(_finite(cells))
    cells = exact_text(cells).alias("cell")
    plain = cells.cast(pl.Float32, strict=False)
    dotted = int((plain.is_not_null() & cells.str.contains(".", literal=True)).sum())
    is_long = (cells.str.len_bytes() > 4) & (plain.abs() >= 1)  # spares most cells the search
    either = int(cells.filter(is_long).str.contains(_COULD_BE_THOUSANDS).sum())
    votes = {"point": dotted - either, "comma": 0, DOUBT: 0, EITHER: 0}
    votes[DOUBT if dots_in_doubt else EITHER] = either
    odd = None
    if plain.null_count() > cells.null_count():
        odd = _readings(cells.filter(plain.is_null()))
        point, comma = pl.col("point"), pl.col("comma")
        for vote, voters in {
            "point": point.is_not_null() & comma.is_null(),
            "comma": comma.is_not_null() & point.is_null(),
            DOUBT: point != comma,
        }.items():
            votes[vote] += int(odd.filter(voters)["count"].sum())
    mark = decimal(votes)
    if mark == "comma" and dotted:
        odd = _readings(cells)
    if odd is None:
        return no_values(len(cells)).with_columns(_finite(plain))
    found = cells.to_frame().join(_results(odd, mark), "cell", "left", maintain_order="left")
    value = found["value"].zip_with(found["count"].is_not_null(), plain)
    return found.select(_finite(value), "value_bound", "value_text", "unit")


def _readings(cells: pl.Series) -> pl.DataFrame:
    """Each distinct cell as a number with a decimal point, and with a decimal comma."""
    bare = pl.col("cell").str.normalize("NFKC")  # for wide digits and narrow spaces
    bare = bare.str.replace("\u2212", "-", literal=True).str.replace(_BOUND, "")
    number = pl.coalesce(pl.when(~pl.col("bare").str.contains(_STAGE)).then("number"), "bare")
    return (
        cells.drop_nulls()
        .value_counts()
        .with_columns(bare=bare)
        .with_columns(pl.col("bare").str.extract_groups(_ANNOTATED).struct.unnest())
        .with_columns(point=_number(number, "."), comma=_number(number, ","))
    )


def _results(readings: pl.DataFrame, mark: str) -> pl.DataFrame:
    cell, is_number = pl.col("cell"), pl.col(mark).is_finite()
    above, below = cell.str.contains("^=?[>\u2265]"), cell.str.contains("^=?[<\u2264]")
    side = pl.when(above).then(1).when(below).then(-1)
    is_word = ~pl.col("bare").str.to_lowercase().str.contains(_MEANT_AS_NUMBER)
    is_word = (is_word & pl.col(mark).is_null()) | cell.is_in(["+", "-"])
    return readings.select(
        "cell",
        "count",
        value=mark,
        value_bound=pl.when(is_number).then(side).cast(pl.Int8),
        value_text=pl.when(is_word).then(as_category(cell)),
        unit=pl.when(is_number).then("unit"),
    )
