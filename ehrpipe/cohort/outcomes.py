"""What follows each landmark: the outcome, something that competes with it, or censoring."""

from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule, ending_by
from ehrpipe.cohort.partition import (
    LANDMARK,
    OCCURRED_AT,
    PartitionTables,
    after_landmarks,
    holding,
    is_of_kind,
)
from ehrpipe.config.task import Outcome, Task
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
    start_of_day,
)
from ehrpipe.tensors.labels import CENSORED, COMPETING, OCCURRED

OUTCOME, DISCHARGE, RIVAL = Moment("outcome"), Moment("discharge"), Moment("rival")

# A stay that starts on the day another ends, or this soon after it, is a transfer.
TRANSFER = timedelta(hours=1)


@dataclass(frozen=True)
class Followed:
    """One outcome of some landmarks. The series have an entry for each."""

    duration_days: pl.Series
    event: pl.Series
    at_risk: dict[str, pl.Series]  # under each rule's name, who meets it
    occurrences: int  # in the records, whether or not after a landmark


def _packed(time: pl.Expr, is_date: pl.Expr) -> pl.Expr:
    """One integer, so that the flag is carried through a minimum."""
    return time.cast(pl.Int64) * 2 + is_date


def _unpacked(packed: pl.Expr, name: str) -> list[pl.Expr]:
    return [(packed // 2).cast(TIME).alias(name), (packed % 2 == 1).alias(f"{name}_is_date")]


def _with_next(landmarks: pl.DataFrame, found: pl.DataFrame) -> pl.DataFrame:
    """Adds as `outcome` the least of `packed` among the rows whose `at` is after the landmark."""
    soonest = found.sort("subject_id", "at").select(
        "subject_id", "at", pl.col("packed").cum_min(reverse=True).over("subject_id")
    )
    return after_landmarks(landmarks, soonest, "at").with_columns(
        _unpacked(pl.col("packed"), OUTCOME.name)
    )


def _follows_on(end: Moment, start: Moment) -> pl.Expr:
    soon = ~end.is_date & ~start.is_date & (start.time - end.time <= TRANSFER)
    return (start.day <= end.day) | soon


def _next_visit(
    landmarks: pl.DataFrame, tables: PartitionTables, part: Outcome, task: Task, *, scoring: bool
) -> tuple[pl.DataFrame, dict[str, pl.Expr], int]:
    if tables.has_visit_table:
        stays = tables.stays.filter(is_of_kind(part.visit_kinds))
    else:
        stays = tables.ended_visits.with_columns(start_is_date=True, stale_at=NEVER)
    stays = stays.sort("subject_id", "start").with_columns(
        end=pl.when(END.time == NEVER).then("stale_at").otherwise("end"),
        end_is_date=END.is_date.fill_null(False),
        at=START.time,
        packed=_packed(START.time, START.is_date),
    )
    if task.landmarks.kind != "visit_end":
        # The landmark may lie in a stay. What continues that stay is no new visit.
        previous = _packed(END.time, END.is_date).cum_max().shift().over("subject_id")
        continues = _follows_on(Moment("previous"), START).fill_null(False)
        fresh = stays.with_columns(_unpacked(previous, "previous")).filter(~continues)
        return _with_next(landmarks, fresh), {}, len(stays)
    under_way = holding(landmarks, stays.select("subject_id", since="start", until="end"))
    rules = {"no other visit under way": pl.lit(under_way["since"].is_null())}
    if not scoring:  # a transfer lies after the landmark, so it must not change who is scored
        rules["not transferred"] = ~_follows_on(LANDMARK, OUTCOME).fill_null(False)
    return _with_next(landmarks, stays), rules, len(stays)


def _next_code(
    landmarks: pl.DataFrame, tables: PartitionTables, part: Outcome, task: Task
) -> tuple[pl.DataFrame, dict[str, pl.Expr], int]:
    # At a visit's end, a code with that day's date has already occurred.
    at = EVENT.earliest if task.landmarks.kind == "visit_end" else OCCURRED_AT
    own = pl.col("occurred_at")  # a row that became known only later counts from its own time
    found = (
        tables.occurrences(part)
        .with_columns(occurred_at_is_date=close_of_day(own) == own)
        .with_columns(Moment("occurred_at").or_else(EVENT))
        .with_columns(Moment("occurred_at").renamed(EVENT.name))
        .select("subject_id", at=at, packed=_packed(EVENT.latest, EVENT.is_date))
    )
    first = found.group_by("subject_id").agg(first_at=pl.min("at"))
    rows = _with_next(landmarks, found).join(first, "subject_id", "left", maintain_order="left")
    not_yet = (pl.col("first_at") > LANDMARK.time).fill_null(True)
    return rows, {} if part.recurrent else {"outcome has not yet occurred": not_yet}, len(found)


# Deaths and discharges are timed by different clocks, and hospitals often enter midnight as the
# discharge of someone who dies later that day.
_DIES_IN_STAY = DEATH.time.is_not_null() & (
    pl.col("ends_in_death")
    | DEATH.by(DISCHARGE)
    | (~DEATH.is_date & (DEATH.time - DISCHARGE.time <= TRANSFER))
    | (start_of_day(DEATH.time) == DISCHARGE.time)
).fill_null(False)
# The death that ends a stay comes by that stay's last day, whenever it was registered.
_DEATH_IN_STAY = (
    pl.when(DEATH.day > DISCHARGE.day)
    .then(_packed(DISCHARGE.time, DISCHARGE.is_date))
    .otherwise(_packed(DEATH.latest, DEATH.is_date))
)


def _next_occurrence(
    landmarks: pl.DataFrame, tables: PartitionTables, part: Outcome, task: Task, *, scoring: bool
) -> tuple[pl.Series, dict[str, pl.Series], int]:
    """For each landmark the packed time of a plain outcome, and who is at risk of it."""
    rules: dict[str, pl.Expr]
    if part.event == "death":
        rows, rules = landmarks.with_columns(DEATH.renamed(OUTCOME.name)), {}
        count = tables.subjects["death"].count()
    elif part.event == "next_visit":
        rows, rules, count = _next_visit(landmarks, tables, part, task, scoring=scoring)
    else:
        rows, rules, count = _next_code(landmarks, tables, part, task)
    packed = _packed(OUTCOME.latest, OUTCOME.is_date)
    if part.event == "code":
        # A fatal stay may be closed, and so coded, after the death. What it records came before.
        packed = (
            pl.when(~OUTCOME.by(DEATH)).then(_packed(DEATH.latest, DEATH.is_date)).otherwise(packed)
        )
    if part.until:
        if part.event == "death":
            packed = pl.when(_DIES_IN_STAY).then(_DEATH_IN_STAY)
        else:
            packed = pl.when(OUTCOME.by(DISCHARGE) | _DIES_IN_STAY).then(packed)
        rules = {"in a visit at the landmark": DISCHARGE.time > LANDMARK.time, **rules}
    met = {name: rows.select(rule.fill_null(False)).to_series() for name, rule in rules.items()}
    return rows.select(packed).to_series(), met, count


def _days_until(moment: Moment) -> pl.Expr:
    """Whole days where either is a date, but a date later on the landmark's day is not day 0."""
    days = LANDMARK.days_until(moment)
    rest_of_day = (moment.latest - LANDMARK.time).dt.total_microseconds() / 86_400e6
    return pl.when(days > 0).then(days).otherwise(rest_of_day)


def follow_outcome(
    landmarks: pl.DataFrame, tables: PartitionTables, task: Task, name: str, rule: FollowUpRule
) -> Followed:
    """`landmarks` have their subject's death and their `follow_up`."""
    parts, scoring = task.parts(name), rule.rule == "unknown"
    times, at_risk, occurrences = [], dict[str, pl.Series](), 0
    for part in parts:
        packed, met, count = _next_occurrence(landmarks, tables, part, task, scoring=scoring)
        times.append(pl.lit(packed))
        at_risk |= {words: at_risk.get(words, meets) & meets for words, meets in met.items()}
        occurrences += count

    rival = _packed(DEATH.latest, DEATH.is_date)
    if all(part.until for part in parts):
        is_open = DISCHARGE.time == NEVER
        leaves = ~_DIES_IN_STAY & ~is_open
        discharge = _packed(DISCHARGE.time, DISCHARGE.is_date)
        rival = pl.when(leaves).then(discharge).otherwise(_DEATH_IN_STAY)
        # Whoever is still there may leave on the day after the data ends.
        data_end = pl.when(is_open).then(pl.lit(rule.data_end, TIME))
        landmarks = landmarks.with_columns(ending_by(data_end))
    rows = landmarks.with_columns(
        *_unpacked(pl.min_horizontal(times), OUTCOME.name), *_unpacked(rival, RIVAL.name)
    )

    longest = max(task.horizons_days)
    to_outcome, to_rival = _days_until(OUTCOME), _days_until(RIVAL)
    first = OUTCOME.by(DEATH).fill_null(True)  # an outcome wins a tie
    occurred = OUTCOME.by(FOLLOW_UP) & first & (to_outcome <= longest)
    competing = RIVAL.by(FOLLOW_UP) & (to_rival <= longest)
    censored_after = LANDMARK.days_until(FOLLOW_UP).fill_null(0).clip(0, longest)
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
        at_risk[f"no event in the gap of {task.gap_days} days"] = ~in_gap
    return Followed(duration_days, event, at_risk, occurrences)
