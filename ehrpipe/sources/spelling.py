"""Spellings that only a whole column can settle: day or month first, decimal comma or point."""

from collections.abc import Callable, Iterable
from typing import Literal

import polars as pl

from ehrpipe.errors import UsageError
from ehrpipe.sources.times import NUMERIC_DATE, DayOrder

Decimal = Literal["point", "comma"]

_STRAY_SHARE = 0.01  # evidence this rare is taken for typing errors
_NUMBER_WITH_COMMA = r"^[-+]?[\d. ]*,[\d,.]+([eE][-+]?\d+)?$"
_GROUPED = {
    "point": r"^[-+]?(\d*|[1-9]\d{0,2}([, '\u00a0\u202f]\d{3})+)(\.\d*)?([eE][-+]?\d+)?$",
    "comma": r"^[-+]?(\d*|[1-9]\d{0,2}([. '\u00a0\u202f]\d{3})+)(,\d*)?([eE][-+]?\d+)?$",
}


def _winner(first: int, second: int) -> int | None:
    """Which of two counts of evidence settles the matter, if either does."""
    if max(first, second) == 0 or min(first, second) > _STRAY_SHARE * (first + second):
        return None
    return int(second > first)


def settle_day_order(column: Iterable[pl.Series], place: str) -> DayOrder:
    day_first = month_first = either = 0
    for cells in column:
        parts = cells.str.extract_groups(NUMERIC_DATE).struct.unnest().cast(pl.Int32)
        first, second, _ = parts.get_columns()
        day_first += int((first.is_between(13, 31) & second.is_between(1, 12)).sum())
        month_first += int((second.is_between(13, 31) & first.is_between(1, 12)).sum())
        either += int(((first <= 12) & (second <= 12) & (first != second)).sum())
    winner = _winner(day_first, month_first)
    if winner is None and (either or day_first):
        problem = "its values contradict each other on" if day_first else "no value settles"
        raise UsageError(
            f"{place}: {problem} whether the day or the month comes first. "
            'Set source.time_format, for example to "%d/%m/%Y" or "%m/%d/%Y".'
        )
    return "month_first" if winner else "day_first"


def settle_decimal(column: Iterable[pl.Series], place: str) -> Decimal:
    point = comma = 0
    for cells in column:
        as_point = cells.str.contains(_GROUPED["point"])
        as_comma = cells.str.contains(_GROUPED["comma"])
        point += int((as_point & ~as_comma).sum())
        comma += int((as_comma & ~as_point).sum())
    winner = _winner(point, comma)
    if winner is None:
        raise UsageError(
            f"{place}: its values do not settle whether a comma marks decimals or thousands. "
            "Set source.decimal to comma or point."
        )
    return "comma" if winner else "point"


def has_decimal_commas(cells: pl.Series) -> bool:
    return bool(cells.str.contains(_NUMBER_WITH_COMMA).any())


def parse_numbers(cells: pl.Series, decimal: Callable[[], Decimal | None]) -> pl.Series:
    """Finite numbers, or null. `decimal` gives None for a column that never uses a comma."""
    if not cells.dtype.is_float():
        cells = cells.str.replace("\u2212", "-", literal=True)
        if (mark := decimal()) is not None:
            thousands = r"[. '\u00a0\u202f]" if mark == "comma" else r"[, '\u00a0\u202f]"
            plain = cells.str.replace_all(thousands, "").str.replace(",", ".", literal=True)
            cells = plain.set(~cells.str.contains(_GROUPED[mark]).fill_null(False), None)
    numbers = cells.cast(pl.Float32, strict=False)
    return numbers.set(~numbers.is_finite().fill_null(False), None)
