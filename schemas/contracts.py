"""Holds a frame against its Pandera model in frames.py, and quotes no cell of it.

Pandera is imported late, since that takes time and a cached run needs none of it.
"""

import re
from typing import TYPE_CHECKING, Any

import polars as pl

from ehrpipe.errors import EhrpipeError

if TYPE_CHECKING:
    from pandera.errors import SchemaError
    from pandera.polars import DataFrameSchema

# The names, types and nulls with which a frame has passed. Pandera need not see them again.
_sound_layouts: set[tuple[Any, ...]] = set()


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
    if isinstance(frame.schema.get("code"), pl.Enum):
        # Pandera would hash and print every category several times. No rule reads their names.
        nameless = pl.lit("", pl.Enum([""]))
        frame = frame.with_columns(code=pl.when(pl.col("code").is_not_null()).then(nameless))
    types = (pl.Enum if isinstance(kind, pl.Enum) else kind for kind in frame.dtypes)
    layout = name, *frame.columns, *types, *(cells.has_nulls() for cells in frame)
    model = MODELS[name].to_schema()
    if layout in _sound_layouts and (frame.is_empty() or _has_sound_values(model, frame)):
        return ""
    if not (why := _broken(model, frame)):
        _sound_layouts.add(layout)
    return why


def _broken(schema: "DataFrameSchema", frame: pl.DataFrame) -> str:
    from pandera.config import ValidationDepth, config_context
    from pandera.errors import SchemaErrors

    # The explicit context overrides environment variables that would switch Pandera off.
    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        try:
            schema.validate(frame, lazy=True)
        except SchemaErrors as errors:
            return ", ".join(sorted({_violation(error) for error in errors.schema_errors}))
    return ""


def _has_sound_values(model: "DataFrameSchema", frame: pl.DataFrame) -> bool:
    """The model's rules that a layout says nothing of, without the cost of the others."""
    rules: list[tuple[Any, str | None]] = [(check, None) for check in model.checks]
    for key, column in model.columns.items():
        for cells in (frame[name] for name in frame.columns if re.fullmatch(key, name)):
            has_nan = not column.nullable and cells.dtype.is_float() and cells.is_nan().any()
            if has_nan or (column.unique and cells.is_duplicated().any()):
                return False
            rules += [(check, cells.name) for check in column.checks]
    return all(check(frame.lazy(), name).check_passed.collect().item() for check, name in rules)


def _violation(error: "SchemaError") -> str:
    from pandera.polars import Column

    rule = getattr(error.check, "name", error.check)
    if rule == "column_in_dataframe":
        return f"{error.failure_cases} is missing"
    return f"{error.schema.name} {rule}" if isinstance(error.schema, Column) else str(rule)
