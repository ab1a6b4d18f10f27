"""The user's own expectations, each on all rows of the columns that it names."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from typing import TYPE_CHECKING, Any

import polars as pl

from ehrpipe.cohort.labelling import per_outcome
from ehrpipe.config.convert import suggestion
from ehrpipe.config.settings import Expectation
from ehrpipe.engine.stage import frames_stage
from ehrpipe.errors import UsageError
from ehrpipe.facts import Check
from ehrpipe.store.stage_frames import Frames, InMemory, scan_frame
from ehrpipe.validation.checks import NEEDS_MANY, Measure, SuiteResult, as_check

if TYPE_CHECKING:
    from ehrpipe.schemas.suites import Suite

Arguments = dict[str, Any]

# What an expectation can see of each table.
_VISIBLE = {
    "subjects": ["sex", "birth", "death", "split"],
    "visits": ["visit_id", "start", "end", "age_years", "is_day_visit", "kind"],
    "events": ["code", "value", "value_text", "unit", "known_at"],
    "tokens": ["visit_id", "age", "code", "code_id"],
    "labels": ["outcome", "prediction_time", "duration_days", "event", "split", "age", "sex"],
}
_COLUMN_KEYS = ("column", "column_A", "column_B", "column_list")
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


@dataclass(frozen=True)
class Expected:
    check: Check
    result: SuiteResult

    @property
    def of_one_subject(self) -> Check:
        """One subject can break a rule on every row, but not one on a mean, a size or a share."""
        (one,) = self.result["results"]
        if self.check["unit"] == "rows" and "mostly" not in one["expectation_config"]["kwargs"]:
            return self.check
        return self.check | as_check(Measure(self.check["name"], 0, 0, NEEDS_MANY), "pass")


def _comparable(kind: str, kwargs: Arguments, rows: pl.LazyFrame) -> tuple[Arguments, pl.LazyFrame]:
    """The arguments and the rows, in types that Great Expectations compares rightly.

    A config file gives them as text. What is compared with a column's cells takes that column's
    type: `007` stays text beside codes, and `2020-01-01` is a day beside times. Everything else is
    a number or a truth value if it can be.
    """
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


def _like_as_regex(kind: str, kwargs: Arguments) -> tuple[str, Arguments]:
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


def _folded(kind: str) -> str:
    return kind.replace("_", "").lower()


def _kind(spec: Expectation) -> str:
    """Great Expectations' manual writes a kind both as a class and in snake case."""
    from ehrpipe.schemas.suites import kinds

    for kind in kinds():
        if _folded(kind) == _folded(spec.type):
            return kind
    remedy = suggestion(spec.type, kinds()) or "Name one as in expect_column_values_to_be_between."
    raise ValueError(f'Great Expectations has no "{spec.type}" for one table. {remedy}')


def _columns(spec: Expectation, schema: pl.Schema) -> list[str]:
    given = (spec.kwargs[key] for key in _COLUMN_KEYS if key in spec.kwargs)
    columns = [str(c) for value in given for c in (value if isinstance(value, list) else [value])]
    for column in columns:
        if column not in schema:
            raise ValueError(f'{spec.table} has no column "{column}". It has: {", ".join(schema)}.')
    return columns


def _build(kind: str, kwargs: dict[str, Any]) -> Any:
    from ehrpipe.schemas.suites import BAD_ARGUMENTS, kinds

    if "row_condition" in kwargs:
        raise ValueError("row_condition would be run as code, and is refused. Remove it.")
    # What a result holds is not the user's to choose: it must never hold a cell.
    kwargs = {k: v for k, v in kwargs.items() if k not in ("result_format", "catch_exceptions")}
    kind, kwargs = _like_as_regex(kind, kwargs)
    try:
        return kinds()[kind](**kwargs)
    except BAD_ARGUMENTS as error:
        raise ValueError(f"{' '.join(str(error).split())}. Correct its kwargs.") from None


def _why_it_cannot_run(suite: "Suite", schema: pl.Schema) -> str:
    """Great Expectations' message can quote a cell, so we take the one for made-up rows."""
    made_up = pl.DataFrame([pl.Series(name, [0, 1]).cast(kind) for name, kind in schema.items()])
    try:
        (one,) = replace(suite, on_patient_data=False).run(made_up.to_pandas())["results"]
        message = one["exception_info"]["exception_message"]
    except Exception as error:
        message = str(error)
    return f": {' '.join(message.split())}" if message else ""


def _counts(kind: str, one: SuiteResult, rows: int) -> tuple[int, int, str]:
    found = one["result"]
    if "unexpected_count" not in found or "element_count" not in found:
        # It holds or not as a whole. An empty table has no mean, but it does have a size.
        return int(not one["success"]), int(rows > 0 or kind.startswith("expect_table")), "tables"
    missing = 0 if "null" in kind else found.get("missing_count") or 0
    return found["unexpected_count"], found["element_count"] - missing, "rows"


def run_expectation(spec: Expectation, number: int, table: pl.LazyFrame) -> Expected:
    from ehrpipe.schemas.suites import Suite

    place = f"validation.expectations, entry {number}"
    try:
        kind = _kind(spec)
        names = table.collect_schema().names()
        if kind.startswith("expect_table_column") or kind == "expect_column_to_exist":
            columns, table = [], table.head(1)
        else:
            columns = _columns(spec, table.collect_schema())
            table = table.select(list(dict.fromkeys(columns)) or names[:1])
        kwargs, table = _comparable(kind, spec.kwargs, table)
        suite = Suite(f"expectation-{number}", [_build(kind, kwargs)])
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from None
    rows = table.collect()
    try:
        result = suite.run(rows.to_pandas())
    except Exception:  # some kwargs are looked at only now, with errors of any type
        why = _why_it_cannot_run(suite, rows.schema).removesuffix(".")
        raise UsageError(f"{place}: it cannot be run{why}. Correct its kwargs.") from None
    (one,) = result["results"]
    one["expectation_config"]["meta"]["as_written"] = spec.kwargs  # times were compared as numbers
    crashed = one["exception_info"]["raised_exception"] and len(rows) > 0
    detail = f"{spec.type} on {'.'.join([spec.table, *columns])}"
    detail += _why_it_cannot_run(suite, rows.schema) if crashed else ""
    name = f"expectation:{spec.name or number}"
    failed, total, unit = _counts(kind, one, len(rows))
    measure = Measure(name, failed, total, detail, error=crashed, unit=unit)
    check = as_check(measure, "pass" if one["success"] else spec.severity)
    # An expectation may have an infinite bound, for which JSON has no number.
    result = json.loads(json.dumps(result), parse_constant=str)
    return Expected(check | {"table": spec.table}, result)


@frames_stage(version=2)
def expect(
    expectation: Expectation, number: int, rows: Sequence[Frames[Any]], outcomes: Sequence[str]
) -> InMemory[Expected]:
    """`outcomes` are the task's names, where the table is that of labels."""
    parts = [scan_frame(partition, expectation.table) for partition in rows]
    parts = [per_outcome(part, outcomes) for part in parts] if outcomes else parts
    as_text = pl.selectors.enum().cast(pl.String)  # each partition has its own categories
    visible = (part.select(_VISIBLE[expectation.table]).with_columns(as_text) for part in parts)
    return InMemory({}, run_expectation(expectation, number, pl.concat(visible)))
