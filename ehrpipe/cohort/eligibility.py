"""Who is left in, rule by rule. Every rule here looks at the past alone."""

from dataclasses import dataclass, field
from datetime import date, datetime, time

import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule, holding_period
from ehrpipe.cohort.partition import LANDMARK, VISIBLE_AT, PartitionTables, at_landmarks, is_of_kind
from ehrpipe.cohort.repeats import SINCE, is_in_window
from ehrpipe.config.code_sets import CodeSet
from ehrpipe.config.task import Task
from ehrpipe.durations import in_words
from ehrpipe.results.wording import describe_condition
from ehrpipe.tables.moments import BIRTH, DEATH, EVENT, in_days


@dataclass(frozen=True)
class Step:
    """Who was left after a rule."""

    rule: str
    subjects: pl.Series
    landmarks: int


@dataclass
class Cohort:
    rows: pl.DataFrame  # landmarks
    steps: list[Step] = field(default_factory=list)

    def keep(self, rule: str, condition: pl.Expr | pl.Series) -> None:
        self.rows = self.rows.filter(condition)
        self.steps.append(Step(rule, self.rows["subject_id"].unique(), len(self.rows)))


def _earliest(landmarks: pl.DataFrame, times: pl.DataFrame) -> pl.Series:
    """For each landmark, the first `time` of its subject."""
    first = times.group_by("subject_id").agg(EVENT.time.min())
    return landmarks.select("subject_id").join(first, "subject_id", "left", maintain_order="left")[
        "time"
    ]


def _has_had(
    landmarks: pl.DataFrame, tables: PartitionTables, task: Task, codes: CodeSet
) -> pl.Expr:
    seen = VISIBLE_AT
    if task.landmarks.kind == "visit_end":
        # At a visit's end the inputs are the visits that have ended.
        seen = pl.when("is_input").then("visit_end").otherwise(VISIBLE_AT)
    found = tables.occurrences(codes).select("subject_id", SINCE, seen=seen).drop_nulls()
    so_far = found.sort("seen").with_columns(SINCE.cum_max().over("subject_id"))
    last = at_landmarks(landmarks.select("subject_id", LANDMARK.name), so_far, "seen")
    return pl.lit(last.select(SINCE.is_not_null() & is_in_window(codes, LANDMARK.time)).to_series())


def _observed_since(
    landmarks: pl.DataFrame, tables: PartitionTables, rule: FollowUpRule
) -> pl.Expr:
    """The start of the landmark's period or, with no periods, the stated day or first record."""
    # Traits that are no input are dated at birth, and show no observation.
    timed = tables.withheld.join(tables.subjects.select("subject_id", "birth"), "subject_id")
    timed = timed.filter(EVENT.day > BIRTH.day)
    records = [
        tables.stays.select("subject_id", time="start"),
        tables.visits.select("subject_id", time="start"),
        timed.select("subject_id", time=pl.max_horizontal("time", "visit_start")),
    ]
    since = pl.lit(_earliest(landmarks, pl.concat(records)))
    if rule.observed_from:
        since = pl.max_horizontal(BIRTH.time, datetime.combine(rule.observed_from, time.min))
    if rule.has_periods:
        stated = pl.lit(holding_period(landmarks, tables, rule)["observed_since"])
        since = pl.when(stated.dt.date() == date.min).then(since).otherwise(stated)
        if rule.observed_from:
            since = since.clip(datetime.combine(rule.observed_from, time.min))
    return since


def _ends_one_of(landmarks: pl.DataFrame, stays: pl.DataFrame) -> pl.Expr:
    """Stays that end together are one visit, and any of them may be among these."""
    ends = stays.select("subject_id", prediction_time="end", fits=True).unique()
    found = landmarks.join(ends, ["subject_id", LANDMARK.name], "left", maintain_order="left")
    return pl.lit(found["fits"]).fill_null(False)


def _is_of_eligible_kind(landmarks: pl.DataFrame, tables: PartitionTables, task: Task) -> pl.Expr:
    fits = is_of_kind(task.eligibility.visit_kinds)
    if task.landmarks.kind != "visit_end":
        return fits
    return _ends_one_of(landmarks, tables.stays.filter(fits))


def apply_eligibility(
    cohort: Cohort, tables: PartitionTables, task: Task, rule: FollowUpRule
) -> None:
    kind, rules = task.landmarks.kind, task.eligibility
    if task.landmarks.count_from_visit_start:
        cohort.keep("the visit was closed, or is still recent", ~pl.col("is_stale"))
    if kind == "visit_end":
        # A death on the day of discharge is mostly one in hospital, whatever the clock says.
        is_fatal = _ends_one_of(cohort.rows, tables.stays.filter("ends_in_death"))
        lives_on = (LANDMARK.day < DEATH.day) & ~is_fatal
        cohort.keep("alive on the day after", DEATH.time.is_null() | lives_on)
    else:
        cohort.keep("alive at the landmark", ~DEATH.by(LANDMARK).fill_null(False))
    if days := task.landmarks.washout_days:
        since = _observed_since(cohort.rows, tables, rule)
        # Whole days are days of the calendar, and hours are hours of the clock.
        observed = LANDMARK.time - since if days % 1 else LANDMARK.day - since.dt.date()
        cohort.keep(f"observed for {in_words(days)} before", in_days(observed) >= days)

    if rules.min_age is not None:
        cohort.keep(f"aged {rules.min_age} or more", pl.col("age_years") >= rules.min_age)
    if rules.max_age is not None:
        cohort.keep(f"aged {rules.max_age} or less", pl.col("age_years") <= rules.max_age)
    if rules.visit_kinds:
        cohort.keep("a visit of an eligible kind", _is_of_eligible_kind(cohort.rows, tables, task))
    if rules.nth_visit is not None:
        cohort.keep(f"visit number {rules.nth_visit}", pl.col("number") == rules.nth_visit)
    if rules.from_visit is not None:
        later = pl.col("number") >= rules.from_visit
        cohort.keep(f"visit number {rules.from_visit} or later", later)
    for codes in rules.with_codes:
        has_had = _has_had(cohort.rows, tables, task, codes)
        cohort.keep(describe_condition(codes, is_required=True), has_had)
    for codes in rules.without_codes:
        has_had = _has_had(cohort.rows, tables, task, codes)
        cohort.keep(describe_condition(codes, is_required=False), ~has_had)
