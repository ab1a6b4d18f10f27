"""Whether the times of a delivery are exact enough for predictions inside a stay."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import polars as pl

from ehrpipe.cohort.partition import (
    LANDMARK,
    PartitionTables,
    holding,
    is_of_kind,
    partition_tables,
)
from ehrpipe.config.task import Outcome, Task
from ehrpipe.sources.reading import ReadFacts
from ehrpipe.store.stage_frames import Frames, read_frame
from ehrpipe.tables.moments import DEATH, END, START
from ehrpipe.validation.checks import Measure, list_names


def _reach_into_stays(labelled: Frames[Any], ingested: Frames[Any]) -> bool:
    """Whether some landmark lies in a stay, and after its first day."""
    stays = read_frame(ingested, "stays").select(
        "subject_id",
        since=START.time.dt.truncate("1d") + timedelta(days=1),
        until=pl.min_horizontal("end", "stale_at"),
    )
    landmarks = read_frame(labelled, "labels", "subject_id", LANDMARK.name)
    return bool(holding(landmarks, stays)["since"].count())


def timing_measures(
    task: Task,
    reads: Mapping[str, Frames[ReadFacts]],
    labels: Sequence[Frames[Any]],
    ingests: Sequence[Frames[Any]],
) -> Iterator[Measure]:
    """Rows that may have been coded at discharge matter only to a prediction during their stay.

    An index date on the day of admission stands for the admission and what it was for.
    """
    unknown = {table: read.facts.counts.get("unknown_timing") for table, read in reads.items()}
    if task.landmarks.kind == "visit_end" or not any(unknown.values()):
        return
    if task.landmarks.count_from_visit_start or any(map(_reach_into_stays, labels, ingests)):
        for table, rows in unknown.items():
            if rows:
                yield Measure(f"timing_known:{table}", rows, reads[table].facts.rows)


def _lack_an_hour(tables: PartitionTables, part: Outcome) -> pl.Series:
    """For each time at which a plain outcome is recorded, whether it is only a date."""
    if part.event == "death":
        # A registry gives the later deaths by date alone, and `until` does not count those.
        discharges = tables.stays.group_by("subject_id").agg(END.time.max())
        dead = tables.subjects.drop_nulls("death").join(discharges, "subject_id", "left")
        return (dead.filter(DEATH.day <= END.day) if part.until else dead)["death_is_date"]
    if part.event == "next_visit":
        return tables.stays.filter(is_of_kind(part.visit_kinds))["start_is_date"]
    return tables.occurrences(part)["time_is_date"]


def hour_measures(task: Task, ingests: Sequence[Frames[Any]]) -> Iterator[Measure]:
    """A date cannot say which of a day's landmarks an outcome followed within hours."""
    in_hours, undated = [n for n in task.outcome_names if task.horizons_of(n)[0] < 1], []
    for name in in_hours:
        dates = pl.concat(
            _lack_an_hour(tables, part)
            for tables in map(partition_tables, ingests)
            for part in task.parts(name)
        )
        if 2 * dates.sum() > len(dates):
            undated.append(name)
    if in_hours:
        yield Measure("outcome_has_hour", len(undated), len(in_hours), list_names(undated))
