"""The frames of formats 1 and 2 with today's columns, for those who read a finished run.

No stage is given such a frame, since every release runs the data stages again.
"""

import polars as pl

_TIME = pl.Datetime("us")
_RESULT = pl.Schema(
    {"value": pl.Float32, "value_bound": pl.Int8, "value_text": pl.String, "unit": pl.String}
)
# By frame, the columns that came with format 2.
_LATER_COLUMNS = {
    "events": _RESULT,
    "tokens": pl.Schema({"value": pl.Float32}),
    "withheld": pl.Schema([*_RESULT.items(), ("visit_start", _TIME), ("is_input", pl.Boolean)]),
    "labels": pl.Schema({"source_visit_id": pl.String}),
    "predictions": pl.Schema({"outcome": pl.String, "source_visit_id": pl.String}),
}
# The frames that came with it, and what stands in for them.
LATER_FRAMES = {
    "traits": pl.DataFrame(schema={"subject_id": pl.String, "code": pl.String, **_RESULT})
}


def upgraded_frame(name: str, rows: pl.DataFrame) -> pl.DataFrame:
    if name == "record_visits" and "is_partial" not in rows:
        # In format 2 each landmark had a record of its own, which no other landmark read.
        return rows.with_columns(is_partial="is_open")
    later = _LATER_COLUMNS.get(name, pl.Schema()).items()
    return rows.with_columns(pl.lit(None, kind).alias(c) for c, kind in later if c not in rows)


def with_outcome(predictions: pl.DataFrame, task_name: str) -> pl.DataFrame:
    """Format 1 had one outcome, which goes by the name of its task."""
    return predictions.with_columns(pl.col("outcome").fill_null(task_name))
