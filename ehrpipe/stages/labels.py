"""labels: one partition's landmarks, and what happened after each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule, settle_follow_up
from ehrpipe.cohort.labels import build_labels
from ehrpipe.cohort.partition import PartitionTables
from ehrpipe.cohort.worklist import Shortlist
from ehrpipe.config.settings import Config, SplitSettings
from ehrpipe.config.task import Task
from ehrpipe.engine.stage import stage
from ehrpipe.sources.reading import ReadFacts
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import read_frame, scan_frame, write_frame
from ehrpipe.tables.splits import with_splits


@dataclass(frozen=True)
class Splits:
    """How subjects are split: as delivered, where that leaves some to train on, or by settings."""

    settings: SplitSettings
    supplied: bool
    evaluated_from: datetime | None = None  # then all are held out, from this time on

    def subjects(self, records: Entry[None]) -> pl.DataFrame:
        subjects, stays = read_frame(records, "subjects"), scan_frame(records, "stays")
        if self.evaluated_from:
            return subjects.with_columns(split=pl.lit("held_out"))
        return with_splits(subjects, stays, self.settings, supplied=self.supplied)


@dataclass(frozen=True)
class LabelFacts:
    counts: dict[str, Any]  # who was left out by each rule, and what the checks need
    outcomes: list[str]  # their names, in the order of the label file's columns


def partition_tables(records: Entry[None], *, has_visit_table: bool = True) -> PartitionTables:
    names = ("subjects", "stays", "visits", "periods", "withheld", "cohort_table", "traits")
    frames: dict[str, Any] = {name: read_frame(records, name) for name in names}
    frames |= {name: scan_frame(records, name) for name in ("events", "unrolled")}
    return PartitionTables(**frames, has_visit_table=has_visit_table)


def follow_up_rule(
    config: Config,
    reads: Mapping[str, Entry[ReadFacts]],
    records: Sequence[Entry[None]],
    *,
    scoring: bool,
) -> FollowUpRule:
    return settle_follow_up(
        config.source,
        config.task,
        (partition_tables(entry, has_visit_table="visits" in reads) for entry in records),
        has_periods="follow_up" in reads and reads["follow_up"].facts.rows > 0,
        scoring=scoring,
    )


@stage(version=7)
def labels(
    folder: Path,
    records: Entry[None],
    task: Task,
    follow_up: FollowUpRule,
    splits: Splits,
    has_visit_table: bool,
    shortlist: Shortlist | None = None,
) -> LabelFacts:
    tables = partition_tables(records, has_visit_table=has_visit_table)
    tables = replace(tables, subjects=splits.subjects(records))
    rows, counts = build_labels(
        tables, task, follow_up, splits.settings, shortlist, splits.evaluated_from
    )
    write_frame(rows, folder, "labels")
    return LabelFacts(counts, list(task.outcome_names))
