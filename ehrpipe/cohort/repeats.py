"""Rules on how often and how lately a set's codes were recorded.

Whole days are days of the calendar, and hours are hours of the clock.
"""

import polars as pl

from ehrpipe.config.code_sets import CodeSet
from ehrpipe.durations import as_timedelta
from ehrpipe.tables.moments import close_of_day, start_of_day

SINCE = pl.col("since")


def is_in_window(codes: CodeSet, end: pl.Expr) -> pl.Expr:
    """Whether the time `since` lies in the set's window before `end`, if it has one."""
    if not (days := codes.window_days):
        return pl.lit(True)
    opens = end - as_timedelta(days)
    return SINCE.ge(opens if days % 1 else start_of_day(opens))


def completing(rows: pl.DataFrame, codes: CodeSet) -> pl.DataFrame:
    """The rows that are the last of `at_least`. Each comes with the time `since` which it is known.

    That becomes the time of the first of them. It is as late as can be, to fit any window.
    """
    days = codes.apart_days or 1
    earlier = SINCE - as_timedelta(days)
    known = rows.select("subject_id", previous=SINCE).unique().sort("previous")
    rows = rows.with_columns(last=SINCE)
    for _ in range(codes.at_least - 1):
        rows = rows.with_columns(since=earlier if days % 1 else close_of_day(earlier))
        rows = rows.sort(SINCE).join_asof(
            known, left_on="since", right_on="previous", by="subject_id", check_sortedness=False
        )
        rows = rows.drop_nulls("previous").drop("since").rename({"previous": "since"})
    return rows.filter(is_in_window(codes, pl.col("last"))).drop("last")
