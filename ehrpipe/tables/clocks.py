"""Times with offsets from UTC, made comparable.

Such a time stays on its own clock, so that its calendar day is that of the dates beside it. But a
lab's `20:00Z` and a discharge's `13:00-08:00` cannot be compared so. A time that falls in a stay,
or within a day after it, therefore moves to that stay's clock. Only earlier times are consulted.
"""

from dataclasses import replace
from datetime import timedelta

import polars as pl

from ehrpipe.sources.row_groups import RowGroups

_OFFSETS = "^(time|start|end|death)_offset$"
_WIDEST_GAP = timedelta(hours=26)  # between two clocks: a time that is later stays later on any
_DAYLIGHT_SAVING_MINUTES = 60


def _minutes(offset: pl.Expr) -> pl.Expr:
    return pl.duration(minutes=offset, time_unit="us")


def stay_clocks(visits: pl.DataFrame | None) -> pl.DataFrame:
    """The instants at which stays start and end, each with its clock. Empty without offsets."""
    schema = {"subject_id": pl.String(), "since": pl.Datetime("us"), "clock": pl.Int16()}
    marks = [pl.DataFrame(schema=schema).with_columns(is_end=False)]
    for name in ("start", "end"):
        if visits is not None and f"{name}_offset" in visits:
            clock = pl.col(f"{name}_offset")
            since = pl.col(name) - _minutes(clock)
            marks.append(
                visits.select("subject_id", since=since, clock=clock, is_end=name == "end")
            )
    return pl.concat(marks).drop_nulls().sort("since", "is_end", "clock")


def _moved(rows: pl.DataFrame, name: str, clocks: pl.DataFrame) -> pl.Series:
    offset = pl.col(f"{name}_offset")
    instants = rows.select("subject_id", name, offset, utc=pl.col(name) - _minutes(offset))
    latest = (
        instants.with_row_index()
        .sort("utc")
        .join_asof(clocks, left_on="utc", right_on="since", by="subject_id", check_sortedness=False)
        .sort("index")
    )
    is_near = ~pl.col("is_end") | (pl.col("utc") - pl.col("since") <= _WIDEST_GAP)
    moved = pl.when(is_near).then(pl.col("utc") + _minutes(pl.col("clock")))
    return latest.select(pl.coalesce(moved, name).alias(name)).to_series()


def _differs(rows: pl.DataFrame, name: str, clocks: pl.DataFrame) -> bool:
    if clocks.is_empty() or f"{name}_offset" not in rows or not rows[f"{name}_offset"].count():
        return False
    return pl.concat([rows[f"{name}_offset"], clocks["clock"]]).drop_nulls().n_unique() > 1


def on_stay_clocks(rows: pl.DataFrame, clocks: pl.DataFrame) -> pl.DataFrame:
    """A table of subjects, visits or deaths, without its offsets."""
    if _differs(rows, "death", clocks):
        rows = rows.with_columns(_moved(rows, "death", clocks))
    if "start_offset" in rows and "end_offset" in rows:
        ahead = pl.col("end_offset") - pl.col("start_offset")
        start = pl.when(ahead.abs() > _DAYLIGHT_SAVING_MINUTES).then(
            pl.col("start") + _minutes(ahead)
        )
        rows = rows.with_columns(start=pl.coalesce(start, "start"))
    return rows.drop(pl.selectors.matches(_OFFSETS))


def events_on_stay_clocks(groups: RowGroups, clocks: pl.DataFrame) -> RowGroups:
    own = groups.own
    if _differs(own, "time", clocks):
        own = own.with_columns(_moved(groups.rows(), "time", clocks))
    return replace(groups, own=own.drop(pl.selectors.matches(_OFFSETS)))
