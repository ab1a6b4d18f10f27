"""A partition's label file: landmarks, then eligibility, follow-up, outcomes and splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import polars as pl

from ehrpipe.cohort.eligibility import Cohort, Step, apply_eligibility
from ehrpipe.cohort.follow_up import (
    FollowUpRule,
    ending_by,
    follow_up_counts,
    with_follow_up,
    with_later_deaths,
)
from ehrpipe.cohort.landmarks import find_landmarks
from ehrpipe.cohort.outcomes import follow_outcome
from ehrpipe.cohort.partition import LANDMARK, PartitionTables, partition_tables
from ehrpipe.cohort.steps import Grid, History, tokens
from ehrpipe.cohort.worklist import Shortlist, still_at_risk
from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.config.settings import SplitSettings
from ehrpipe.config.task import Task
from ehrpipe.engine.stage import Job, frames_stage
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import Frames, InMemory, only_frames, read_frame
from ehrpipe.tables.moments import age_years
from ehrpipe.tables.splits import SplitRule, is_at_held_out_site
from ehrpipe.tables.subjects import ATTRIBUTES
from ehrpipe.tables.tokens import TokenFacts
from ehrpipe.tensors.labels import NOT_AT_RISK, outcome_columns
from ehrpipe.tensors.shards import TOP_AGE


@dataclass(frozen=True)
class _Labelled:
    cohort: Cohort
    by_outcome: dict[str, list[Step]]  # with several outcomes, each one's own exclusions
    occurrences: Counter[str]


def _label(
    tables: PartitionTables,
    task: Task,
    rule: FollowUpRule,
    splits: SplitSettings,
    since: datetime = datetime.min,
    from_date: datetime | None = None,
) -> _Labelled:
    rows, has_any = find_landmarks(tables, task, rule)
    rows = (
        rows.filter(LANDMARK.time.is_between(since, tables.cut, closed="left"))
        .join(tables.subjects, "subject_id", maintain_order="left")
        .with_columns(age_years=age_years(LANDMARK.time))
    )
    cohort = Cohort(rows, [Step("subjects kept", tables.subjects["subject_id"], len(rows))])
    cohort.keep(has_any, pl.lit(True))
    apply_eligibility(cohort, tables, task, rule)
    if from_date and from_date > datetime.min:
        cohort.keep(f"on or after {from_date:%Y-%m-%d}", LANDMARK.time >= from_date)
    if splits.held_out_where:
        elsewhere = (pl.col("split") == "held_out") & ~is_at_held_out_site(splits)
        cohort.keep("not another site's landmark of a held-out subject", ~elsewhere)

    rows = with_follow_up(cohort.rows, tables, rule)
    if rule.count_later_deaths:
        rows = with_later_deaths(rows)
    if tables.cut < datetime.max:
        rows = rows.with_columns(ending_by(pl.lit(rule.data_end)))

    by_outcome, occurrences, columns = {}, Counter[str](), {}
    for number, name in enumerate(task.outcome_names):
        outcome = follow_outcome(rows, tables, task, name, rule)
        at_risk, steps = pl.repeat(True, len(rows), eager=True), [cohort.steps[-1]]
        for words, meets in outcome.at_risk.items():
            at_risk &= meets
            steps.append(
                Step(words, rows["subject_id"].filter(at_risk).unique(), int(at_risk.sum()))
            )
        by_outcome[name], occurrences[name] = steps, outcome.occurrences
        duration, event = outcome_columns(number)
        columns[duration] = pl.when(at_risk).then(outcome.duration_days).otherwise(0.0)
        columns[event] = pl.when(at_risk).then(outcome.event).otherwise(NOT_AT_RISK).cast(pl.Int8)
    cohort.rows = rows.with_columns(**columns)
    at_some_risk = pl.any_horizontal(pl.col(r"^event(_\d+)?$") != NOT_AT_RISK)
    cohort.keep("at risk of at least one outcome", at_some_risk)
    if len(by_outcome) == 1:
        cohort.steps[-1:] = by_outcome.popitem()[1][1:]
    return _Labelled(cohort, by_outcome, occurrences)


def _attrition(sides: Sequence[Sequence[Step]]) -> list[dict[str, Any]]:
    """A subject with landmarks on both sides of a date counts once."""
    return [
        {
            "rule": steps[0].rule,
            "subjects": pl.concat(step.subjects for step in steps).n_unique(),
            "landmarks": sum(step.landmarks for step in steps),
        }
        for steps in zip(*sides, strict=True)
    ]


def build_labels(
    tables: PartitionTables,
    task: Task,
    rule: FollowUpRule,
    splits: SplitSettings,
    shortlist: Shortlist | None = None,
    from_date: datetime | None = None,
    step_days: float | None = None,
) -> InMemory["LabelFacts"]:
    if shortlist:
        known = tables.before(shortlist.cut)
        sides = [_label(known, task, shortlist.follow_up(rule), splits)]
        rows = sides[0].cohort.rows.filter(still_at_risk(tables, task, shortlist))
    elif cut := splits.cut:
        # The earlier landmarks are worked out from an export that ends at the cut.
        sides = [
            _label(tables.before(cut), task, rule.before(cut), splits),
            _label(tables, task, rule, splits, since=cut),
        ]
        earlier, later = (side.cohort.rows for side in sides)
        rows = (
            pl.concat([earlier, later.with_columns(split=pl.lit("held_out"))])
            .sort("subject_id", LANDMARK.name)
            .with_columns(
                is_new_subject=~pl.col("subject_id").is_in(earlier["subject_id"].implode())
            )
        )
    else:
        sides = [_label(tables, task, rule, splits, from_date=from_date)]
        rows = sides[0].cohort.rows
    reached = rule.data_end, rows[LANDMARK.name].max()
    grid = Grid.of(step_days, tables, *reached) if step_days else None
    at_visit_ends = task.landmarks.kind == "visit_end"
    if grid or not at_visit_ends:
        rows = History(tables, grid).with_indices(rows, at_visit_ends=at_visit_ends)

    if (by := f"{ATTRIBUTE}{splits.by}") in rows.columns and splits.by:
        group = pl.coalesce(pl.first(by).over("subject_id"), "subject_id")
        rows = rows.with_columns(split_group=group)

    outcomes = [name for n in range(len(task.outcome_names)) for name in outcome_columns(n)]
    labels = rows.select(
        "subject_id",
        LANDMARK.time,
        *outcomes,
        "split",
        pl.col("subject_index").cast(pl.Int32),
        pl.col("visit_index").cast(pl.Int64),
        pl.col("visit_id").cast(pl.Int32),
        pl.col("age_years").clip(0, TOP_AGE).cast(pl.UInt8).alias("age"),
        "sex",
        LANDMARK.is_date,
        "source_visit_id",
        ATTRIBUTES,
        "^(is_new_subject|split_group)$",
    )
    # The checks are about follow-up as the source gives it, with no cut and no later death added.
    times = labels.select("subject_id", LANDMARK.time, LANDMARK.is_date)
    fates = times.join(tables.subjects, "subject_id", maintain_order="left")
    followed = with_follow_up(fates, tables, rule)
    excluded = task.eligibility.without_codes
    facts = follow_up_counts(followed, rule) | {
        "excluded_codes": [len(tables.occurrences(codes)) for codes in excluded],
        "attrition": _attrition([side.cohort.steps for side in sides]),
        "outcome_attrition": {
            name: _attrition([side.by_outcome[name] for side in sides])
            for name in sides[0].by_outcome
        },
        "occurrences": dict(sides[-1].occurrences),
    }
    open_until = grid.open_until.isoformat() if grid and grid.open_until else None
    steps = step_days, open_until, "is_partial" in rows.columns and rows["is_partial"].any()
    return InMemory({"labels": labels}, LabelFacts(facts, list(task.outcome_names), *steps))


@dataclass(frozen=True)
class LabelFacts:
    counts: dict[str, Any]  # who was left out by each rule, and what the checks need
    outcomes: list[str]  # their names, in the order of the label file's columns
    # The steps that the labels point into.
    step_days: float | None = None
    open_until: str | None = None
    has_partial_steps: bool = False

    @property
    def grid(self) -> Grid | None:
        until = datetime.fromisoformat(self.open_until) if self.open_until else None
        return Grid(self.step_days, until) if self.step_days else None


@frames_stage(version=10)
def labels(
    kept_rows: Frames[Any],
    task: Task,
    follow_up: FollowUpRule,
    splits: SplitRule,
    has_visit_table: bool,
    shortlist: Shortlist | None,
    cohort_table: Frames[Any] | None,
    step_days: float | None = None,
) -> InMemory[LabelFacts]:
    tables = partition_tables(kept_rows, has_visit_table=has_visit_table)
    tables = replace(tables, subjects=splits.subjects(kept_rows))
    if cohort_table:
        tables = replace(tables, cohort_table=read_frame(cohort_table, "cohort_table"))
    rules = task, follow_up, splits.settings
    return build_labels(tables, *rules, shortlist, splits.from_date, step_days)


def tokens_job(
    kept: Entry[None],
    vocabulary: Entry[Any],
    splits: SplitRule,
    labelled: Entry[Any],
    facts: LabelFacts,
    *,
    only_labelled: bool = False,
) -> Job[TokenFacts]:
    """The steps that some labels point into. Its key holds no label that it need not read."""
    landmarks = only_frames(labelled, "labels")
    partial = landmarks if facts.has_partial_steps else None
    return tokens(
        kept, vocabulary, splits, facts.grid, partial, landmarks if only_labelled else None
    )


def per_outcome(label_file: pl.LazyFrame, outcomes: Sequence[str]) -> pl.LazyFrame:
    """A row for each landmark and each outcome that it is at risk of."""
    rows = label_file.with_row_index("landmark")
    columns = {name: outcome_columns(number) for number, name in enumerate(outcomes)}
    each = pl.concat(
        rows.with_columns(duration_days=days, event=event, outcome=pl.lit(name))
        for name, (days, event) in columns.items()
    )
    return each.filter(pl.col("event") != NOT_AT_RISK).sort("landmark", maintain_order=True)
