"""Running values within groups, in one pass over a column. A group's rows must be neighbours."""

import polars as pl

from ehrpipe.sources.cells.times import TIME


def position_in(group: str) -> pl.Expr:
    """Each row's place in its group, from 0."""
    row, opens = pl.int_range(pl.len()), pl.col(group).ne_missing(pl.col(group).shift())
    return row - (row * opens).cum_max()


def _lift(group: str) -> pl.Expr:
    """Added to times, it puts each run of `group` after all before it, so one pass serves all.

    That is ten times as quick as `over`, which takes the groups one by one.
    """
    return pl.col(group).rle_id().cast(pl.Int128) * 2**62


def latest_so_far(time: pl.Expr, group: str) -> pl.Expr:
    """Among this row and those before it in its group."""
    return ((time.to_physical() + _lift(group)).cum_max() - _lift(group)).cast(pl.Int64).cast(TIME)


def earliest_from_here(time: pl.Expr, group: str) -> pl.Expr:
    """Among this row and those after it in its group."""
    lifted = (time.to_physical() + _lift(group)).cum_min(reverse=True)
    return (lifted - _lift(group)).cast(pl.Int64).cast(TIME)
