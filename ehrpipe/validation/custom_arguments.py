"""Types the arguments of a user's expectation, which a config file gives as text.

What is compared with a column's cells takes that column's type: `007` stays text beside codes,
and `2020-01-01` is a day beside times. Everything else is a number or a truth value if it can be.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any

import polars as pl

Arguments = dict[str, Any]

_TEXT_KEYS = re.compile(
    r"column(_A|_B|_list|_set)?|(regex|like_pattern)(_list)?|escape|strftime_format|type_(list)?"
    r"|notes|description"
)
_CELL_KEYS = ("value_set", "values", "bins", "value_ranges")
_BOUND_KEYS = ("min_value", "max_value")
# The bounds of the other kinds are counts, shares or lengths.
_BOUNDED_BY_CELLS = re.compile("expect_column_(values|min|max|mean|median)_to_be_between")
_TRUTH = {"true": True, "yes": True, "false": False, "no": False}
_EPOCH = datetime(1970, 1, 1)


def comparable(kind: str, kwargs: Arguments, rows: pl.LazyFrame) -> tuple[Arguments, pl.LazyFrame]:
    """The arguments and the rows, in types that Great Expectations compares rightly."""
    schema = rows.collect_schema()
    cell_keys = (*_CELL_KEYS, *(_BOUND_KEYS if _BOUNDED_BY_CELLS.match(kind) else ()))
    times: dict[str, list[str]] = {}

    def cell(column: str, value: Any) -> Any:
        if schema.get(column) == pl.Datetime:
            times.setdefault(column, []).append(value)
            return _seconds(value)
        if schema.get(column, pl.String) == pl.String:
            return str(value)
        if not isinstance(number := _number_or_truth(value), int | float):
            raise ValueError(f'"{value}" is compared with {column}, which holds numbers. Give one.')
        return number

    def typed(key: str, value: Any) -> Any:
        if key == "$PARAMETER":
            raise ValueError("there are no suite parameters here. Write the value itself.")
        if isinstance(value, dict):
            return {inner: typed(inner, item) for inner, item in value.items()}
        if key == "value_pairs_set" and isinstance(value, list):
            pair = kwargs.get("column_A", ""), kwargs.get("column_B", "")
            return [_typed_pair(cell, pair, cells) for cells in value]
        if key in cell_keys:
            return _each(value, lambda item: cell(kwargs.get("column", ""), item))
        return _each(value, str if _TEXT_KEYS.fullmatch(key) else _number_or_truth)

    arguments = {key: typed(key, value) for key, value in kwargs.items()}
    for column, written in times.items():
        by_day = all(map(_is_date, written))
        seconds = pl.col(column).dt.truncate("1d" if by_day else "1s").dt.epoch("s")
        rows = rows.with_columns(seconds)
        # Beside a bound with a clock time, a date still stands for its whole day.
        closes = {"min_value": "strict_min" in _true(arguments)}
        closes["max_value"] = "strict_max" not in _true(arguments)
        for key, at_close in closes.items():
            if not by_day and at_close and _is_date(kwargs.get(key)):
                arguments[key] += 86_399
    if "_type" in kind:
        return arguments, rows
    # A stored 5.3 is 5.3000002 when widened directly, which would break a `max_value` of 5.3.
    decimals = pl.selectors.by_dtype(pl.Float32).cast(pl.String).cast(pl.Float64)
    return arguments, rows.with_columns(decimals, pl.selectors.integer().cast(pl.Int64))


def like_as_regex(kind: str, kwargs: Arguments) -> tuple[str, Arguments]:
    """Great Expectations runs SQL's LIKE patterns only in a database."""
    if "like_pattern" not in kind:
        return kind, kwargs
    escape = kwargs.get("escape")
    pieces = re.compile(f"{re.escape(escape)}.|." if escape else ".", re.DOTALL)

    def regex(pattern: str) -> str:
        wild = {"%": ".*", "_": "."}
        parts = (wild.get(piece) or re.escape(piece[-1]) for piece in pieces.findall(pattern))
        return f"(?s)^{''.join(parts)}$"

    return kind.replace("like_pattern", "regex"), {
        key.replace("like_pattern", "regex"): _each(value, regex) if "like" in key else value
        for key, value in kwargs.items()
        if key != "escape"
    }


def _true(arguments: Arguments) -> set[str]:
    return {key for key, value in arguments.items() if value is True}


def _typed_pair(cell: Callable[[str, Any], Any], columns: tuple[str, str], cells: Any) -> Any:
    if not isinstance(cells, list) or len(cells) != 2:
        raise ValueError("value_pairs_set: expected pairs, as in [[female, train]].")
    return [None if v is None else cell(c, v) for c, v in zip(columns, cells, strict=True)]


def _each(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_each(item, convert) for item in value]
    return value if value is None or isinstance(value, dict) else convert(value)


def _number_or_truth(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value.replace(".inf", "inf"))
    return _TRUTH.get(value.lower(), value)


def _is_date(value: Any) -> bool:
    try:
        date.fromisoformat(str(value))
    except ValueError:
        return False
    return True


def _seconds(value: Any) -> int:
    """Great Expectations has no mean, quantile or set of times, but has them all of numbers."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(str(value))
        if moment.tzinfo is None:
            return (moment - _EPOCH) // timedelta(seconds=1)
    raise ValueError(
        f'"{value}" is compared with times. Write it as 2020-12-31 or 2020-12-31 08:30, '
        "with no offset."
    )
