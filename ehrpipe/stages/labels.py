"""labels: one partition's landmarks, and what happened after each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.cohort.labels import FollowUpRule, build_labels
from ehrpipe.cohort.landmarks import PartitionTables
from ehrpipe.config.mapping import Source
from ehrpipe.config.task import Task
from ehrpipe.engine.stage import stage
from ehrpipe.stages.read import ReadFacts
from ehrpipe.stages.vocabulary import Splits
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import read_frame, scan_frame, write_frame


@dataclass(frozen=True)
class LabelFacts:
    counts: dict[str, Any]  # who was left out by each rule, and what the checks need


def _last_day(records: Sequence[Entry[None]], has_visit_table: bool) -> date | None:
    """The last day on which a kept visit starts or a kept subject dies.

    A visit's end can be one that was only planned, so ends are left out.
    """
    visits = "stays" if has_visit_table else "visits"
    columns = [
        scan_frame(entry, name).select(day=pl.col(column).dt.date())
        for entry in records
        for name, column in ((visits, "start"), ("subjects", "death"))
    ]
    day: date | None = pl.concat(columns).max().collect().item()
    return day


def follow_up_rule(
    source: Source,
    reads: Mapping[str, Entry[ReadFacts]],
    records: Sequence[Entry[None]],
    *,
    scoring: bool,
) -> FollowUpRule:
    rule, last = "unknown" if scoring else source.follow_up_ends.rule, None
    if rule == "periods" and not ("follow_up" in reads and reads["follow_up"].facts.rows):
        rule = "last_record"  # for a preset's table that was not delivered; two checks warn of it
    if rule == "date":
        last = date.fromisoformat(str(source.follow_up_ends.at))
    if rule == "end_of_data":
        last = _last_day(records, "visits" in reads)
    return FollowUpRule(rule, last, source.deaths_after_follow_up == "count")


@stage(version=2)
def labels(
    folder: Path,
    records: Entry[None],
    task: Task,
    follow_up: FollowUpRule,
    splits: Splits,
    has_visit_table: bool,
) -> LabelFacts:
    tables = PartitionTables(
        splits.subjects(records),
        stays=read_frame(records, "stays"),
        visits=read_frame(records, "visits"),
        periods=read_frame(records, "periods"),
        withheld=read_frame(records, "withheld"),
        events=scan_frame(records, "events"),
        has_visit_table=has_visit_table,
    )
    rows, counts = build_labels(tables, task, follow_up)
    write_frame(rows, folder, "labels")
    return LabelFacts(counts)
