"""Holds a frame against its Pandera model in frames.py, and quotes no cell of it.

Pandera is imported late, since that takes time and a cached run needs none of it.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from ehrpipe.errors import EhrpipeError

if TYPE_CHECKING:
    from pandera.errors import SchemaError
    from pandera.polars import Check, DataFrameSchema

Rule = Callable[[pl.DataFrame], bool]

# By the names, types and nulls with which a frame has passed, the rules that are about its values.
# Those alone are tested the next time, since Pandera takes milliseconds for the smallest frame.
_rules_left: dict[tuple[Any, ...], list[Rule]] = {}


def validated(name: str, frame: pl.DataFrame) -> pl.DataFrame:
    """For a frame that no `contract` check reports on. If it is broken, the stage stops."""
    if why := violations(name, frame):
        raise EhrpipeError(
            f'The frame "{name}" breaks its contract: {why}. This is a fault in ehrpipe and not '
            "in the data. Please report it."
        )
    return frame


def violations(name: str, frame: pl.DataFrame) -> str:
    """The columns and rules that the frame breaks. Pandera's own messages can quote cells."""
    from ehrpipe.schemas.frames import MODELS

    if name not in MODELS:
        return "schemas/frames.py has no model of it"
    types = (pl.Enum if isinstance(kind, pl.Enum) else kind for kind in frame.dtypes)
    layout = name, *frame.columns, *types, *(cells.has_nulls() for cells in frame)
    rules = _rules_left.get(layout)
    if rules is not None and (frame.is_empty() or all(holds(frame) for holds in rules)):
        return ""
    model = MODELS[name].to_schema()
    if not (why := _broken(model, frame)):
        _rules_left[layout] = list(_rules_on_values(model, frame.schema))
    return why


def _broken(schema: "DataFrameSchema", frame: pl.DataFrame) -> str:
    from pandera.config import ValidationDepth, config_context
    from pandera.errors import SchemaErrors

    if isinstance(frame.schema.get("code"), pl.Enum):
        # Pandera would hash and print every category several times. No rule reads their names.
        nameless = pl.lit("", pl.Enum([""]))
        frame = frame.with_columns(code=pl.when(pl.col("code").is_not_null()).then(nameless))
    # The explicit context overrides environment variables that would switch Pandera off.
    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        try:
            schema.validate(frame, lazy=True)
        except SchemaErrors as errors:
            return ", ".join(sorted({_violation(error) for error in errors.schema_errors}))
    return ""


def _rules_on_values(model: "DataFrameSchema", columns: pl.Schema) -> Iterator[Rule]:
    for check in model.checks:
        yield _as_rule(check, "*")
    for key, column in model.columns.items():
        for name in filter(re.compile(key).fullmatch, columns):
            if columns[name].is_float() and not column.nullable:
                yield partial(_has_no_nan, name)
            if column.unique:
                yield partial(_is_unique, name)
            yield from (_as_rule(check, name) for check in column.checks)


def _as_rule(check: "Check", column: str) -> Rule:
    """The check's own function, without the gathering of the cells that fail."""
    from pandera.backends.polars.checks import PolarsCheckBackend
    from pandera.polars import PolarsData

    verdicts = PolarsCheckBackend(check).check_fn
    if check.name and check.is_builtin_check(check.name):  # its copy may not know of Polars
        verdicts = partial(check.get_builtin_check_fn(check.name), **check.statistics or {})

    def holds(frame: pl.DataFrame) -> bool:
        found = verdicts(PolarsData(frame.lazy(), column)).collect(engine="in-memory")
        return all(cells.all() for cells in found)

    return holds


def _has_no_nan(name: str, frame: pl.DataFrame) -> bool:
    return not frame[name].is_nan().any()


def _is_unique(name: str, frame: pl.DataFrame) -> bool:
    return frame[name].n_unique() == len(frame)


def _violation(error: "SchemaError") -> str:
    from pandera.polars import Column

    rule = getattr(error.check, "name", error.check)
    if rule == "column_in_dataframe":
        return f"{error.failure_cases} is missing"
    return f"{error.schema.name} {rule}" if isinstance(error.schema, Column) else str(rule)
