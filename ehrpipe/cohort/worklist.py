"""Who can be on a worklist: the living who are still at risk, each at their latest landmark."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from ehrpipe.cohort.partition import LANDMARK, PartitionTables
from ehrpipe.config.task import Task
from ehrpipe.sources.times import TIME
from ehrpipe.tables.moments import DEATH
from ehrpipe.tensors.labels import CENSORED, OCCURRED, outcome_columns


@dataclass(frozen=True)
class Shortlist:
    as_of: datetime  # nothing later is read
    outcome: int  # a position among the task's outcomes
    horizon_days: int
    is_now: bool  # no time was asked for, so `as_of` is where the data ends

    @property
    def cut(self) -> datetime:
        return self.as_of + timedelta(microseconds=1)

    @property
    def age_days(self) -> pl.Expr:
        """Of a landmark."""
        return (pl.lit(self.as_of, TIME) - LANDMARK.time).dt.total_microseconds() / 86_400e6


def still_at_risk(tables: PartitionTables, task: Task, shortlist: Shortlist) -> pl.Expr:
    """A condition on landmarks that were labelled from these tables as they stood at the cut."""
    event = pl.col(outcome_columns(shortlist.outcome)[1])
    recurs = all(part.recurrent for part in task.parts(task.outcome_names[shortlist.outcome]))
    # The data's end passes over a death that lies long after all else. That subject is dead too.
    excluded = tables.subjects.filter(DEATH.time.is_not_null() & shortlist.is_now)["subject_id"]
    if codes := task.eligibility.without_codes:  # also where the code came after the landmark
        coded = tables.before(shortlist.cut).occurrences(codes)
        excluded = pl.concat([excluded, coded["subject_id"]])
    return pl.all_horizontal(
        pl.col("subject_id").is_last_distinct(),
        shortlist.age_days <= shortlist.horizon_days,
        (shortlist.as_of < DEATH.latest).fill_null(True),
        event.is_in([CENSORED, OCCURRED] if recurs else [CENSORED]),
        ~pl.col("subject_id").is_in(excluded.implode()),
    )
