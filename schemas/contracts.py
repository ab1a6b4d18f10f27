"""Holds a frame against its Pandera model in frames.py, and quotes no cell of it.

Pandera is imported late, since that takes time and a cached run needs none of it.
"""

from functools import cache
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
    if layout in _sound_layouts and (frame.is_empty() or not _broken(_on_values(name), frame)):
        return ""
    if not (why := _broken(MODELS[name].to_schema(), frame)):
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


@cache
def _on_values(name: str) -> "DataFrameSchema":
    """The model without the columns that a layout says all of. A float may hold NaN for null."""
    from ehrpipe.schemas.frames import MODELS

    schema = MODELS[name].to_schema()
    plain = [
        key
        for key, column in schema.columns.items()
        if not (column.checks or column.unique)
        and (column.nullable or not column.dtype.type.is_float())
    ]
    return schema.remove_columns(plain)


def _violation(error: "SchemaError") -> str:
    from pandera.polars import Column

    rule = getattr(error.check, "name", error.check)
    if rule == "column_in_dataframe":
        return f"{error.failure_cases} is missing"
    return f"{error.schema.name} {rule}" if isinstance(error.schema, Column) else str(rule)
