"""Runs a Pandera model on a frame, and says what is broken without quoting a cell."""

from functools import lru_cache
from typing import Any

import pandera.polars as pa
import polars as pl
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError, SchemaErrors


class _InMemory(pl.LazyFrame):
    """Pandera runs a query for each column, and streaming takes longer to start than to finish."""

    def collect(self, **options: Any) -> Any:
        options["engine"] = "in-memory"
        return super().collect(**options)


def violations(model: type[pa.DataFrameModel], frame: pl.DataFrame) -> list[str]:
    """The columns and rules that the frame breaks. Pandera's own messages can quote cells."""
    if isinstance(frame.schema.get("code"), pl.Enum):
        # Pandera would hash and print every category several times. No rule reads their names.
        nameless = pl.lit("", pl.Enum([""]))
        frame = frame.with_columns(code=pl.when(pl.col("code").is_not_null()).then(nameless))
    if frame.is_empty():
        return list(_of_no_rows(model, tuple(frame.schema.items())))
    return _of_rows(model, frame)


@lru_cache
def _of_no_rows(
    model: type[pa.DataFrameModel], columns: tuple[tuple[str, pl.DataType], ...]
) -> list[str]:
    """Each partition has the same empty frames, and Pandera's time hardly depends on the rows."""
    return _of_rows(model, pl.DataFrame(schema=columns))


def _of_rows(model: type[pa.DataFrameModel], frame: pl.DataFrame) -> list[str]:
    # The explicit context overrides environment variables that would switch Pandera off.
    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        try:
            model.validate(_InMemory(frame), lazy=True)
        except SchemaErrors as errors:
            return sorted({_violation(error) for error in errors.schema_errors})
    return []


def _violation(error: SchemaError) -> str:
    rule = getattr(error.check, "name", error.check)
    if rule == "column_in_dataframe":
        return f"{error.failure_cases} is missing"
    return f"{error.schema.name} {rule}" if isinstance(error.schema, pa.Column) else str(rule)
