"""When predictions are made: a function for each kind of landmark.

Each gives one row per subject and instant, in that order, with the visit that the landmark
belongs to: `source_visit_id`, `kind`, `admission`, `discharge`, its attributes and its `number`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule
from ehrpipe.cohort.partition import (
    LANDMARK,
    NO_COHORT_TABLE,
    VISIBLE_AT,
    PartitionTables,
    at_landmarks,
    holding,
    is_of_kind,
)
from ehrpipe.cohort.stay_times import (
    INSTANT,
    count_landmarks,
    is_stale,
    refuse_too_many_landmarks,
    times_into_stay,
)
from ehrpipe.config.code_sets import CodeSet
from ehrpipe.config.task import Landmarks, Task, time_into_stay
from ehrpipe.engine.stage import stage
from ehrpipe.indices import spans
from ehrpipe.schemas.contracts import validated
from ehrpipe.schemas.reasons import IS_KEPT, Reason, first_reason
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import Frames, InMemory, read_frame
from ehrpipe.tables.ingest import checked_rows
from ehrpipe.tables.ledger import LINE, Lines
from ehrpipe.tables.moments import END, EVENT, START, close_of_day, position_in
from ehrpipe.tables.subjects import ATTRIBUTES, mark_repeats, outside_life, with_subject

_KEY = ("subject_id", LANDMARK.name)
_NUMBER = (position_in("subject_id") + 1).alias("number")
_STAY = (
    pl.col("source_visit_id", "kind", "ends_in_death"),
    *START.renamed("admission"),
    *END.renamed("discharge"),
    ATTRIBUTES,
)


def find_landmarks(
    tables: PartitionTables, task: Task, rule: FollowUpRule
) -> tuple[pl.DataFrame, str]:
    """The landmarks, and the name of the rule that a subject must meet to have any."""
    landmarks, kinds = task.landmarks, task.eligibility.visit_kinds
    if landmarks.count_from_visit_start:
        shortest = landmarks.every or min(landmarks.after_visit_start, key=time_into_stay)
        rows = _into_stays(tables, landmarks, kinds, rule)
        return rows, f"still in a visit {shortest} after its start"
    if landmarks.first:
        times = _first_known(tables, landmarks.first)
        what = landmarks.first.name or "a code that starts the study"
        return _with_stay(times, tables, kinds, rule), f"has {what}"
    if landmarks.kind == "table":
        times = tables.cohort_table.select(
            "subject_id", prediction_time=EVENT.latest, prediction_time_is_date=EVENT.is_date
        )
        return _with_stay(times, tables, kinds, rule), "listed in the cohort table"
    return _visit_ends(tables), "has a visit that has ended"


def _visit_ends(tables: PartitionTables) -> pl.DataFrame:
    visits = tables.ended_visits
    if tables.has_visit_table:
        visits = visits.filter(~pl.col("is_day_visit"))
    return visits.select(
        "subject_id",
        *END.renamed(LANDMARK.name),
        *("subject_index", "visit_index", "visit_id", "source_visit_id"),
        ATTRIBUTES,
        _NUMBER,
    )


def _by_start(stays: pl.DataFrame) -> pl.DataFrame:
    """Ends play no part in the order, since they are not known while a stay lasts."""
    return stays.sort("subject_id", "start", "source_visit_id", "kind").with_columns(_NUMBER)


def _into_stays(
    tables: PartitionTables, landmarks: Landmarks, kinds: tuple[str, ...], rule: FollowUpRule
) -> pl.DataFrame:
    stays = _by_start(tables.stays).with_columns(is_stale=is_stale(rule.data_end))
    counts = count_landmarks(stays, landmarks, rule.data_end)
    skipped = np.zeros_like(counts)
    if landmarks.every and rule.last_of_each_stay:
        skipped = (counts - 1).clip(0)
    counts = counts - skipped
    refuse_too_many_landmarks(int(counts.sum()), landmarks)
    rows = stays[np.repeat(np.arange(len(stays)), counts)].with_columns(
        into=times_into_stay(landmarks, spans(skipped, counts))
    )
    time = START.latest + pl.col("into")
    return (
        rows.with_columns(
            time.alias(LANDMARK.name),
            prediction_time_is_date=START.is_date & (time == close_of_day(time)),
        )
        # Two stays can give one instant. The one that the study is about speaks for it.
        .sort(*_KEY, "is_stale", ~is_of_kind(kinds) if kinds else "number", "number")
        .unique(_KEY, keep="first", maintain_order=True)
        .select(*_KEY, LANDMARK.is_date, *_STAY, "number", "is_stale")
    )


def _first_known(tables: PartitionTables, codes: CodeSet) -> pl.DataFrame:
    found = tables.occurrences(codes).select(
        "subject_id",
        VISIBLE_AT.alias(LANDMARK.name),
        prediction_time_is_date=close_of_day(VISIBLE_AT).eq(VISIBLE_AT),
    )
    return found.sort(_KEY).unique("subject_id", keep="first", maintain_order=True)


def _with_stay(
    times: pl.DataFrame, tables: PartitionTables, kinds: tuple[str, ...], rule: FollowUpRule
) -> pl.DataFrame:
    """Adds the stay that holds each instant, its last one included. Of several, the outermost."""
    times = times.sort(_KEY)
    stays = _by_start(tables.stays)
    candidates = stays.filter(is_of_kind(kinds), ~is_stale(rule.data_end)).select(
        "subject_id", *_STAY, since="start", until=END.time + INSTANT
    )
    if not tables.has_visit_table:
        stays = tables.ended_visits.select("subject_id", _NUMBER, start="end")
    numbered = at_landmarks(times, stays.select("subject_id", "start", "number"), "start")
    held = holding(times, candidates).drop("since", "until")
    return numbered.drop("start").with_columns(pl.col("number").fill_null(0)).hstack(held)


@dataclass(frozen=True)
class CohortTableFacts:
    counts: dict[str, Any]  # what `with_cohort_table` adds to the counts of `ingest`


def settle_cohort_table(
    ingested: Frames[Any], rows: pl.DataFrame, files: Mapping[str, list[str]]
) -> InMemory[CohortTableFacts]:
    """The user's own prediction times, with a ledger like that of any other table."""
    faults = (Reason.MISSING_TIME.where(EVENT.time.is_null()), *outside_life(EVENT.day))
    rows = with_subject(rows, read_frame(ingested, "subject_states"))
    rows = rows.with_columns(first_reason("reason", *faults))
    rows = mark_repeats(rows, "subject_id", EVENT.latest.alias("instant"))
    lines, own_files = Lines.of(rows), files["landmarks"]
    kept_once = {"landmarks": len(lines.kept)}
    if others := [name for name in files if files[name] == own_files and name != "landmarks"]:
        # The file gives other tables too. A line counts anew only if none of them kept it.
        aside = read_frame(ingested, "set_aside").filter(pl.col("table").is_in(others))
        lost = aside.filter(pl.len().over(LINE) == len(others))
        named = lines.kept.with_columns(pl.Series("file", own_files).gather(lines.kept["file"]))
        kept_once = {others[0]: len(named.join(lost, LINE, "semi"))}
    frames = {
        "cohort_table": rows.filter(IS_KEPT).select(NO_COHORT_TABLE.columns).sort(pl.all()),
        "set_aside": lines.spelled_out("landmarks", own_files),
    }
    counts = {"ledger": {"landmarks": lines.counts()}, "kept_once": kept_once}
    return InMemory(frames, CohortTableFacts(counts))


@stage(version=1)
def cohort_table(
    folder: Path,
    ingested: Entry[Any],
    rows: Entry[None],
    file_names: Mapping[str, list[str]],
    partition: int,
) -> CohortTableFacts:
    listed = settle_cohort_table(ingested, checked_rows(rows, partition).rows(), file_names)
    for name, frame in listed.frames.items():
        validated(name, frame)
    return listed.store(folder)
