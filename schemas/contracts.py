"""Pandera: what each stage hands to the next, and the tensor invariants."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandera.polars as pa
import polars as pl
from ehrpipe.schemas.rules import Rule
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaErrors

from ehrpipe.sources.times import TIME
from ehrpipe.tensors.shards import SEXES, SPLITS


def _every_row(condition: pl.Expr, data: pa.PolarsData) -> pl.LazyFrame:
    # One verdict for the frame. A verdict per row would make Pandera collect the failing cells,
    # which is slow for millions and would put patient values into its errors.
    return data.lazyframe.select(condition.fill_null(False).all())


def _schema(columns: dict[str, Any], **conditions: pl.Expr) -> pa.DataFrameSchema:
    checks = [pa.Check(partial(_every_row, c), name=name) for name, c in conditions.items()]
    return pa.DataFrameSchema(
        {name: pa.Column(dtype, nullable=True) for name, dtype in columns.items()}, checks=checks
    )


def _contract(columns: dict[str, Any], **conditions: pl.Expr) -> pa.DataFrameSchema:
    filled = pl.all_horizontal(pl.col(*columns).is_not_null())
    return _schema(columns, filled=filled, **conditions)


CONTRACTS = {
    "subjects": _contract(
        {"subject_id": pl.String, "sex": pl.String, "birth": TIME, "split": pl.String},
        once_each=pl.col("subject_id").is_unique(),
        known_sex=pl.col("sex").is_in(SEXES),
        known_split=pl.col("split").is_in(SPLITS),
    ),
    "visits": _contract(
        {"subject_index": pl.Int32, "visit_id": pl.Int32, "start": TIME, "end": TIME},
        start_before_end=pl.col("start") <= pl.col("end"),
        ordered_by_end=(pl.col("visit_id") == 0) | (pl.col("end") >= pl.col("end").shift()),
    ),
    "tokens": _contract(
        {
            "subject_index": pl.Int32,
            "visit_id": pl.Int32,
            "visit_index": pl.UInt32,
            "age": pl.UInt8,
            "block": pl.UInt8,
            "code_id": pl.Int32,
            "known_at": TIME,
        },
        no_visit_skipped=pl.col("visit_index").cast(pl.Int64).diff().fill_null(0).is_between(0, 1),
    ),
    "labels": _contract(
        {
            "subject_id": pl.String,
            "prediction_time": TIME,
            "duration_days": pl.Float64,
            "event": pl.Int8,
            "split": pl.String,
            "visit_index": pl.Int64,
        },
        known_event=pl.col("event").is_between(0, 2),
        duration_not_negative=pl.col("duration_days") >= 0,
        one_per_visit_in_order=pl.col("visit_index").diff().fill_null(1) > 0,
    ),
}


def rule_schema(rules: Sequence[Rule]) -> pa.DataFrameSchema:
    return _schema(
        dict.fromkeys(rule.name for rule in rules), **{rule.name: rule.holds for rule in rules}
    )


def broken_checks(schema: pa.DataFrameSchema, frame: pl.DataFrame) -> set[str]:
    """Names only: Pandera's own messages can quote cells."""
    # The explicit context overrides environment variables that would switch Pandera off.
    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        try:
            schema.validate(frame, lazy=True)
        except SchemaErrors as errors:
            return {
                str(getattr(error.check, "name", error.check)) for error in errors.schema_errors
            }
    return set()
