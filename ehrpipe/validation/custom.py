"""The user's own expectations, each on all rows of the columns that it names."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import great_expectations.expectations as gxe
import polars as pl

from ehrpipe.config.convert import suggestion
from ehrpipe.config.settings import Expectation
from ehrpipe.errors import UsageError
from ehrpipe.schemas.checkpoints import run_checkpoint
from ehrpipe.schemas.suites import Suite
from ehrpipe.validation.checks import Check, Measure, as_check
from ehrpipe.validation.custom_arguments import comparable, like_as_regex
from ehrpipe.validation.gx_results import Result, save_result

_COLUMN_KEYS = ("column", "column_A", "column_B", "column_list")
_KINDS = {
    re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower(): name
    for name in dir(gxe)
    if re.match("Expect(Column|Table|Compound|Multicolumn|Select)", name)
    and not name.endswith("OtherTable")
}


def _folded(kind: str) -> str:
    return kind.replace("_", "").lower()


def _kind(spec: Expectation) -> str:
    """Great Expectations' manual writes a kind both as a class and in snake case."""
    for kind in _KINDS:
        if _folded(kind) == _folded(spec.type):
            return kind
    remedy = suggestion(spec.type, _KINDS) or "Name one as in expect_column_values_to_be_between."
    raise ValueError(f'Great Expectations has no "{spec.type}" for one table. {remedy}')


def _columns(spec: Expectation, schema: pl.Schema) -> list[str]:
    given = (spec.kwargs[key] for key in _COLUMN_KEYS if key in spec.kwargs)
    columns = [str(c) for value in given for c in (value if isinstance(value, list) else [value])]
    for column in columns:
        if column not in schema:
            raise ValueError(f'{spec.table} has no column "{column}". It has: {", ".join(schema)}.')
    return columns


def _build(kind: str, kwargs: dict[str, Any]) -> gxe.Expectation:
    if "row_condition" in kwargs:
        raise ValueError("row_condition would be run as code, and is refused. Remove it.")
    # What a result holds is not the user's to choose: it must never hold a cell.
    kwargs = {k: v for k, v in kwargs.items() if k not in ("result_format", "catch_exceptions")}
    kind, kwargs = like_as_regex(kind, kwargs)
    try:
        expectation: gxe.Expectation = getattr(gxe, _KINDS[kind])(**kwargs)
    except (ValueError, TypeError, gxe.expectation.InvalidExpectationConfigurationError) as error:
        raise ValueError(f"{' '.join(str(error).split())}. Correct its kwargs.") from None
    return expectation


def _why_it_cannot_run(suite: Suite, schema: pl.Schema) -> str:
    """Great Expectations' message can quote a cell, so we take the one for made-up rows."""
    made_up = pl.DataFrame([pl.Series(name, [0, 1]).cast(kind) for name, kind in schema.items()])
    try:
        (one,) = run_checkpoint(suite, made_up.to_pandas(), patient_data=False)["results"]
        message = one["exception_info"]["exception_message"]
    except Exception as error:
        message = str(error)
    return f": {' '.join(message.split())}" if message else ""


def _counts(kind: str, one: Result, rows: int) -> tuple[int, int, str]:
    found = one["result"]
    if "unexpected_count" not in found or "element_count" not in found:
        # It holds or not as a whole. An empty table has no mean, but it does have a size.
        return int(not one["success"]), int(rows > 0 or kind.startswith("expect_table")), "tables"
    missing = 0 if "null" in kind else found.get("missing_count") or 0
    return found["unexpected_count"], found["element_count"] - missing, "rows"


def _run(spec: Expectation, number: int, table: pl.LazyFrame, folder: Path) -> Check:
    place = f"validation.expectations, entry {number}"
    try:
        kind = _kind(spec)
        names = table.collect_schema().names()
        if kind.startswith("expect_table_column") or kind == "expect_column_to_exist":
            columns, table = [], table.head(1)
        else:
            columns = _columns(spec, table.collect_schema())
            table = table.select(list(dict.fromkeys(columns)) or names[:1])
        kwargs, table = comparable(kind, spec.kwargs, table)
        suite = Suite(f"expectation-{number}", [_build(kind, kwargs)])
    except ValueError as error:
        raise UsageError(f"{place}: {error}") from None
    rows = table.collect()
    try:
        result = run_checkpoint(suite, rows.to_pandas())
    except Exception:  # some kwargs are looked at only now, with errors of any type
        why = _why_it_cannot_run(suite, rows.schema).removesuffix(".")
        raise UsageError(f"{place}: it cannot be run{why}. Correct its kwargs.") from None
    (one,) = result["results"]
    one["expectation_config"]["meta"]["as_written"] = spec.kwargs  # times were compared as numbers
    save_result(result, folder)
    crashed = one["exception_info"]["raised_exception"] and len(rows) > 0
    detail = f"{spec.type} on {'.'.join([spec.table, *columns])}"
    detail += _why_it_cannot_run(suite, rows.schema) if crashed else ""
    name = f"expectation:{spec.name or number}"
    failed, total, unit = _counts(kind, one, len(rows))
    measure = Measure(name, failed, total, detail, error=crashed, unit=unit)
    return as_check(measure, "pass" if one["success"] else spec.severity) | {"table": spec.table}


def run_custom(
    specs: Sequence[Expectation], table: Callable[[str], pl.LazyFrame], folder: Path
) -> list[Check]:
    return [_run(spec, n, table(spec.table), folder) for n, spec in enumerate(specs, start=1)]
