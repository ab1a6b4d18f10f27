"""The user's own expectations, each on all rows of the columns that it names."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import great_expectations.expectations as gxe
import polars as pl

from ehrpipe.config.convert import suggestion
from ehrpipe.config.settings import Expectation
from ehrpipe.errors import UsageError
from ehrpipe.validation.checks import Check, Measure, as_check
from ehrpipe.validation.expectations import run_suite, save_result

_COLUMN_KEYS = ("column", "column_A", "column_B", "column_list")
_COMPARED_WITH_CELLS = ("value_set", "value_pairs_set")
_TYPES = {
    re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): name
    for name in dir(gxe)
    if name.startswith(("ExpectColumn", "ExpectTableRow", "ExpectCompound", "ExpectMulticolumn"))
}


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return [_typed(item) for item in value]
    for kind in (int, float):
        with suppress(ValueError, TypeError):
            return kind(value)
    return value


def _build(spec: Expectation, schema: pl.Schema, place: str) -> tuple[gxe.Expectation, list[str]]:
    name = _TYPES.get(spec.type, spec.type)
    if name not in _TYPES.values():
        remedy = (
            suggestion(spec.type, _TYPES) or "Name one as in expect_column_values_to_be_between."
        )
        raise UsageError(f'{place}: Great Expectations has no "{spec.type}". {remedy}')
    if "row_condition" in spec.kwargs:
        raise UsageError(f"{place}: row_condition would be run as code, and is refused. Remove it.")
    given = (spec.kwargs[key] for key in _COLUMN_KEYS if key in spec.kwargs)
    columns = [c for value in given for c in (value if isinstance(value, list) else [value])]
    for column in columns:
        if str(column) not in schema:
            raise UsageError(
                f'{place}: {spec.table} has no column "{column}". It has: {", ".join(schema)}.'
            )
    is_text = any(schema[column] == pl.String for column in columns)
    as_written = (*_COLUMN_KEYS, "regex", "regex_list", *(_COMPARED_WITH_CELLS if is_text else ()))
    kwargs = {key: v if key in as_written else _typed(v) for key, v in spec.kwargs.items()}
    try:
        return getattr(gxe, name)(**kwargs), columns
    except ValueError as error:
        problem = " ".join(str(error).split())
        raise UsageError(f"{place}: {problem}. Correct its kwargs.") from None


def run_custom(
    specs: Sequence[Expectation], table: Callable[[str], pl.LazyFrame], folder: Path
) -> list[Check]:
    checks = []
    for number, spec in enumerate(specs, start=1):
        rows = table(spec.table)
        schema = rows.collect_schema()
        expectation, columns = _build(spec, schema, f"validation.expectations, entry {number}")
        frame = rows.select(list(dict.fromkeys(columns)) or schema.names()[:1]).collect()
        result = run_suite(f"expectation-{number}", [expectation], frame.to_pandas())
        save_result(result, folder)
        (one,) = result["results"]
        # An expectation on an aggregate holds or not as a whole.
        by_row = "unexpected_count" in one["result"] and "element_count" in one["result"]
        counts = one["result"] if by_row else {"element_count": min(len(frame), 1)}
        on_nulls = "null" in spec.type.lower()
        measure = Measure(
            f"expectation:{spec.name or number}",
            counts.get("unexpected_count", int(not one["success"])),
            counts["element_count"] - (0 if on_nulls else counts.get("missing_count") or 0),
            f"{spec.type} on {'.'.join([spec.table, *columns])}",
            error=one["exception_info"]["raised_exception"] and len(frame) > 0,
        )
        check = as_check(measure, "pass" if one["success"] else spec.severity)
        checks.append(check | {"table": spec.table})
    return checks
