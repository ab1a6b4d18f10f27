"""For how long each step of `train` and `tuning` is followed, and whether death ends that.

It is all that pretraining needs besides the shards, and it knows no task. Nothing here depends on
a subject of `held_out` or on anything from `splits.held_out_from` on, not even the data's end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import polars as pl

from ehrpipe.cohort.follow_up import (
    FollowUpRule,
    ending_by,
    last_start_or_death,
    with_follow_up,
    with_later_deaths,
)
from ehrpipe.cohort.outcomes import follow_outcome
from ehrpipe.cohort.partition import LANDMARK, PartitionTables, partition_tables
from ehrpipe.cohort.steps import Grid, History
from ehrpipe.config.mapping import MAX_DAYS
from ehrpipe.config.task import Outcome, Task
from ehrpipe.engine.stage import stage
from ehrpipe.model.pretrained.corpus import futures_file
from ehrpipe.schemas.contracts import validated
from ehrpipe.sources.cells.times import TIME
from ehrpipe.store.entries import Entry
from ehrpipe.tables.moments import END, NEVER, START
from ehrpipe.tables.splits import SplitRule


def learnable(
    tables: PartitionTables, subjects: pl.DataFrame, cut: datetime | None
) -> PartitionTables:
    """`subjects` have their splits."""
    subjects = subjects.filter(pl.col("split") != "held_out")
    is_own = pl.col("subject_id").is_in(subjects["subject_id"].implode())
    stays, visits = tables.stays.filter(is_own), tables.visits.filter(is_own)
    tables = replace(tables, subjects=subjects, stays=stays, visits=visits)
    return tables.before(cut) if cut else tables


def follow_steps(steps: pl.DataFrame, tables: PartitionTables, rule: FollowUpRule) -> pl.DataFrame:
    """`steps` are all of a partition's finished ones, and `visit_index` counts those."""
    # What an open stay holds is not yet in the record, so follow-up stops where it starts.
    is_open = (END.time == NEVER) & (pl.col("stale_at") >= pl.lit(rule.data_end, TIME))
    admitted = tables.stays.filter(is_open).group_by("subject_id").agg(admitted=START.time.min())
    limit = pl.min_horizontal("admitted", pl.lit(tables.cut, TIME))
    rows = (
        steps.select("subject_id", *END.at_latest(LANDMARK.name))
        .with_row_index("visit_index")
        .join(tables.subjects, "subject_id", maintain_order="left")
        .join(admitted, "subject_id", "left", maintain_order="left")
        .filter(LANDMARK.time < limit)
    )
    rows = with_follow_up(rows, tables, rule)
    if rule.count_later_deaths:
        rows = with_later_deaths(rows)
    death = Task("death", Outcome(event="death"), (rule.days or MAX_DAYS,))
    followed = follow_outcome(rows.with_columns(ending_by(limit)), tables, death, "death", rule)
    return rows.select(
        "subject_id",
        LANDMARK.time,
        "split",
        pl.col("visit_index").cast(pl.Int64),
        duration_days=followed.duration_days.cast(pl.Float32).clip(0),
        event=followed.event.cast(pl.Int8),
    )


@dataclass(frozen=True)
class FutureFacts:
    steps: int
    later_steps: int  # those that follow another of their subject's


@stage(version=1)
def futures(
    folder: Path,
    kept_rows: Sequence[Entry[None]],
    follow_up: FollowUpRule,
    splits: SplitRule,
    has_visit_table: bool,
    grids: Sequence[Grid | None],
) -> FutureFacts:
    cut = splits.settings.cut

    def partition(kept: Entry[None]) -> tuple[PartitionTables, PartitionTables]:
        whole = partition_tables(kept, has_visit_table=has_visit_table)
        return whole, learnable(whole, splits.subjects(kept), cut)

    if cut:
        rule = follow_up.before(cut)
    else:
        end = last_start_or_death(partition(kept)[1] for kept in kept_rows) or datetime.min
        last_day = end.date() if follow_up.is_inferred else follow_up.last_day
        rule = replace(follow_up, last_day=last_day, data_end=end)
    steps = subjects = 0
    for number, (kept, grid) in enumerate(zip(kept_rows, grids, strict=True)):
        whole, own = partition(kept)
        rows = follow_steps(History(whole, grid).finished, own, rule)
        validated("futures", rows).write_parquet(folder / futures_file(number))
        steps, subjects = steps + len(rows), subjects + rows["subject_id"].n_unique()
    return FutureFacts(steps, steps - subjects)
