"""What follows each landmark: the outcome, something that competes with it, or censoring."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule, ending_by
from ehrpipe.cohort.partition import (
    LANDMARK,
    OCCURRED_AT,
    VISIBLE_AT,
    PartitionTables,
    after_landmarks,
    at_landmarks,
    holding,
    is_of_kind,
)
from ehrpipe.config.task import Outcome, Task
from ehrpipe.durations import in_words
from ehrpipe.sources.cells.times import TIME
from ehrpipe.tables.moments import (
    DEATH,
    END,
    EVENT,
    FOLLOW_UP,
    NEVER,
    START,
    Moment,
    close_of_day,
    in_days,
    start_of_day,
)
from ehrpipe.tensors.labels import CENSORED, COMPETING, OCCURRED

OUTCOME, DISCHARGE, RIVAL = Moment("outcome"), Moment("discharge"), Moment("rival")
ADMISSION = Moment("admission")

# A stay that starts on the day another ends, or this soon after it, is a transfer.
TRANSFER = timedelta(hours=1)
# Deaths and discharges are timed by different clocks, and hospitals often enter midnight as the
# discharge of someone who dies later that day.
_DIES_IN_STAY = DEATH.time.is_not_null() & (
    pl.col("ends_in_death")
    | DEATH.by(DISCHARGE)
    | (~DEATH.is_date & (DEATH.time - DISCHARGE.time <= TRANSFER))
    | (start_of_day(DEATH.time) == DISCHARGE.time)
).fill_null(False)
# The death that ends a stay comes by that stay's last day, whenever it was registered.
_REGISTERED_LATE = DEATH.day > DISCHARGE.day


@dataclass(frozen=True)
class Followed:
    """One outcome of some landmarks. The series have an entry for each."""

    duration_days: pl.Series
    event: pl.Series
    at_risk: dict[str, pl.Series]  # under each rule's name, who meets it
    occurrences: int  # in the records, whether or not after a landmark


@dataclass(frozen=True)
class _Next:
    """What the function for one kind of outcome finds."""

    landmarks: pl.DataFrame  # with the moment OUTCOME, which is null where none follows
    occurrences: int
    at_risk: dict[str, pl.Expr] = field(default_factory=dict)


def _with_next(landmarks: pl.DataFrame, found: pl.DataFrame) -> pl.DataFrame:
    """Adds the soonest OUTCOME among the rows whose `at` is after the landmark."""
    # A row is never the next if one with a sooner outcome is still to come when it is.
    at = pl.col("at")
    can_be_next = (at > at.cum_max().shift().over("subject_id")).fill_null(True)
    soonest_first = found.sort("subject_id", OUTCOME.time, OUTCOME.is_date)
    return after_landmarks(landmarks, soonest_first.filter(can_be_next), "at")


def _not_yet_in_stay(landmarks: pl.DataFrame, found: pl.DataFrame) -> dict[str, pl.Expr]:
    """The rule of `once_per: stay`. Each row `found` has its time `at`, and its `visit_start`.

    A row is of the landmark's stay if it came after the admission, or its visit began no sooner.
    """
    begun = pl.coalesce("visit_start", "at").cum_max().over("subject_id")
    so_far = found.sort("subject_id", "at").select("subject_id", "at", begun=begun)
    last = at_landmarks(landmarks.select("subject_id", LANDMARK.name), so_far, "at")
    occurred = (ADMISSION.latest < last["at"]) | (ADMISSION.earliest <= last["begun"])
    return {"outcome has not yet occurred in this stay": ~occurred.fill_null(False)}


def _follows_on(end: Moment, start: Moment) -> pl.Expr:
    soon = ~end.is_date & ~start.is_date & (start.time - end.time <= TRANSFER)
    return (start.day <= end.day) | soon


def _without_continuations(stays: pl.DataFrame) -> pl.DataFrame:
    """Those of the stays, in order of their starts, that follow on from no earlier one."""

    def latest_before(end: pl.Expr) -> pl.Expr:
        return end.cum_max().forward_fill().shift().over("subject_id")

    end, date_end = map(latest_before, (END.time, pl.when(END.is_date).then(END.time)))
    stays = stays.with_columns(previous=end, previous_is_date=end.eq_missing(date_end))
    return stays.remove(_follows_on(Moment("previous"), START))


def _death(landmarks: pl.DataFrame, tables: PartitionTables, part: Outcome) -> _Next:
    rows = landmarks.with_columns(DEATH.renamed(OUTCOME.name))
    if part.until:
        rows = rows.with_columns(OUTCOME.moved_to(DISCHARGE, where=_REGISTERED_LATE))
    return _Next(rows, tables.subjects["death"].count())


def _next_visit(
    landmarks: pl.DataFrame, tables: PartitionTables, part: Outcome, task: Task, *, scoring: bool
) -> _Next:
    if tables.has_visit_table:
        stays = tables.stays.filter(is_of_kind(part.visit_kinds))
    else:
        stays = tables.ended_visits.with_columns(start_is_date=True, stale_at=NEVER)
    stays = stays.sort("subject_id", "start").with_columns(
        end=pl.when(END.time == NEVER).then("stale_at").otherwise("end"),
        end_is_date=END.is_date.fill_null(False),
    )
    starts = (pl.col("subject_id"), START.time.alias("at"), *START.renamed(OUTCOME.name))
    if task.landmarks.kind != "visit_end":
        # The landmark may lie in a stay. What continues that stay is no new visit.
        rows = _with_next(landmarks, _without_continuations(stays).select(starts))
        begun = stays.select("subject_id", at="start", visit_start="start")
        return _Next(rows, len(stays), _not_yet_in_stay(landmarks, begun) if part.once_per else {})
    under_way = holding(landmarks, stays.select("subject_id", since="start", until="end"))
    rules = {"no other visit under way": pl.lit(under_way["since"].is_null())}
    if not scoring:  # a transfer lies after the landmark, so it must not change who is scored
        rules["not transferred"] = ~_follows_on(LANDMARK, OUTCOME).fill_null(False)
    return _Next(_with_next(landmarks, stays.select(starts)), len(stays), rules)


def _next_code(
    landmarks: pl.DataFrame, tables: PartitionTables, part: Outcome, task: Task
) -> _Next:
    # At a visit's end, a code with that day's date has already occurred.
    at = EVENT.earliest if task.landmarks.kind == "visit_end" else OCCURRED_AT
    own = Moment("occurred_at")  # a row that became known only later counts from its own time
    occurrences = (
        tables.occurrences(part)
        .with_columns(occurred_at_is_date=close_of_day(own.time) == own.time)
        .with_columns(EVENT.moved_to(own, where=own.time.is_not_null()))
    )
    found = occurrences.select("subject_id", *EVENT.at_latest(OUTCOME.name), at=at)
    first = found.group_by("subject_id").agg(first_at=pl.min("at"))
    rows = _with_next(landmarks, found).join(first, "subject_id", "left", maintain_order="left")
    # A fatal stay may be closed, and so coded, after the death. What it records came before.
    rows = rows.with_columns(OUTCOME.moved_to(DEATH, where=~OUTCOME.by(DEATH)))
    if part.once_per:
        placed = occurrences.select("subject_id", "visit_start", at=VISIBLE_AT)
        return _Next(rows, len(found), _not_yet_in_stay(landmarks, placed))
    not_yet = (pl.col("first_at") > LANDMARK.time).fill_null(True)
    return _Next(
        rows, len(found), {} if part.recurrent else {"outcome has not yet occurred": not_yet}
    )


def _next_occurrence(
    landmarks: pl.DataFrame, tables: PartitionTables, part: Outcome, task: Task, *, scoring: bool
) -> _Next:
    """Of a plain outcome. A new kind of outcome gets its function, and a case here."""
    match part.event:
        case "death":
            found = _death(landmarks, tables, part)
        case "next_visit":
            found = _next_visit(landmarks, tables, part, task, scoring=scoring)
        case "code":
            found = _next_code(landmarks, tables, part, task)
    if not part.until:
        return found
    in_stay = _DIES_IN_STAY if part.event == "death" else _DIES_IN_STAY | OUTCOME.by(DISCHARGE)
    return _Next(
        found.landmarks.with_columns(pl.when(in_stay).then(OUTCOME.time).alias(OUTCOME.name)),
        found.occurrences,
        {"in a visit at the landmark": DISCHARGE.time > LANDMARK.time, **found.at_risk},
    )


def _with_soonest(landmarks: pl.DataFrame, parts: Sequence[_Next]) -> pl.DataFrame:
    """Adds as OUTCOME the first of the parts'. A date counts as the close of its day."""
    first, *others = parts
    rows = landmarks.hstack(first.landmarks.select(OUTCOME.at_latest(OUTCOME.name)))
    other = Moment("other")
    wins_tie = (other.time == OUTCOME.time) & ~other.is_date  # a time of day says more
    is_sooner = OUTCOME.time.is_null() | (other.time < OUTCOME.time) | wins_tie
    for part in others:
        rows = rows.with_columns(part.landmarks.select(OUTCOME.at_latest(other.name)))
        rows = rows.with_columns(OUTCOME.moved_to(other, where=is_sooner))
    return rows


def _days_until(moment: Moment) -> pl.Expr:
    """Whole days where either is a date, but a date later on the landmark's day is not day 0."""
    days = LANDMARK.days_until(moment)
    return pl.when(days > 0).then(days).otherwise(in_days(moment.latest - LANDMARK.time))


def _followed_days(horizons: Sequence[float]) -> pl.Expr:
    """Events count up to the close of follow-up's last day, and so must the hours without any."""
    days = LANDMARK.days_until(FOLLOW_UP)
    if any(horizon % 1 for horizon in horizons):
        to_close = in_days(FOLLOW_UP.latest - LANDMARK.time)
        days = pl.when(FOLLOW_UP.is_date).then(to_close).otherwise(days)
    return days.fill_null(0)


def follow_outcome(
    landmarks: pl.DataFrame, tables: PartitionTables, task: Task, name: str, rule: FollowUpRule
) -> Followed:
    """`landmarks` have their subject's death and their `follow_up`."""
    parts, scoring = task.parts(name), rule.rule == "unknown"
    found = [_next_occurrence(landmarks, tables, part, task, scoring=scoring) for part in parts]
    at_risk: dict[str, pl.Series] = {}
    for one in found:
        for words, condition in one.at_risk.items():
            meets = one.landmarks.select(condition.fill_null(False)).to_series()
            at_risk[words] = at_risk.get(words, meets) & meets

    rows = _with_soonest(landmarks, found).with_columns(DEATH.at_latest(RIVAL.name))
    if all(part.until for part in parts):
        is_open = DISCHARGE.time == NEVER
        leaves = ~_DIES_IN_STAY & ~is_open
        rows = rows.with_columns(RIVAL.moved_to(DISCHARGE, where=leaves | _REGISTERED_LATE))
        # Whoever is still there may leave on the day after the data ends.
        rows = rows.with_columns(ending_by(pl.when(is_open).then(pl.lit(rule.data_end, TIME))))

    horizons = task.horizons_of(name)
    # A worklist must know of any event since a stay's latest landmark.
    longest = max(horizons[-1], task.landmarks.every_days or 0) if scoring else horizons[-1]
    to_outcome, to_rival = _days_until(OUTCOME), _days_until(RIVAL)
    first = OUTCOME.by(DEATH).fill_null(True)  # an outcome wins a tie
    occurred = OUTCOME.by(FOLLOW_UP) & first & (to_outcome <= longest)
    competing = RIVAL.by(FOLLOW_UP) & (to_rival <= longest)
    censored_after = _followed_days(horizons).clip(0, longest)
    duration_days, event = rows.select(
        duration_days=pl.when(occurred)
        .then(to_outcome)
        .when(competing)
        .then(to_rival)
        .otherwise(censored_after),
        event=pl.when(occurred).then(OCCURRED).when(competing).then(COMPETING).otherwise(CENSORED),
    )
    if task.gap_days and not scoring:
        in_gap = (event != CENSORED) & (duration_days <= task.gap_days)
        at_risk[f"no event in the gap of {in_words(task.gap_days)}"] = ~in_gap
    return Followed(duration_days, event, at_risk, sum(one.occurrences for one in found))
