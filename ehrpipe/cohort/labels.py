"""What follows each landmark: the outcome, a competing death, or censoring."""

from dataclasses import dataclass
from datetime import date
from typing import Any

import polars as pl

from ehrpipe.cohort.landmarks import OUTCOME, PartitionTables, find_landmarks
from ehrpipe.config.task import Task
from ehrpipe.sources.times import TIME
from ehrpipe.tables.moments import DEATH, END, FOLLOW_UP, NEVER, START
from ehrpipe.tensors.labels import CENSORED, COMPETING, OCCURRED


@dataclass(frozen=True)
class FollowUpRule:
    rule: str  # as in `FollowUp.rule`, or "unknown" where outcomes are not needed
    last_day: date | None  # for `date` and `end_of_data`
    count_later_deaths: bool


def _last_records(records: PartitionTables) -> pl.DataFrame:
    ends = pl.concat(
        [
            records.visits.select("subject_id", "end"),
            records.stays.select("subject_id", end="start"),
        ]
    )
    return ends.group_by("subject_id").agg(last_record=END.time.max())


def _with_follow_up(
    rows: pl.DataFrame, records: PartitionTables, rule: FollowUpRule
) -> pl.DataFrame:
    """Sets `follow_up`, which is null where the source says nothing for this landmark."""
    if rule.rule == "periods":
        # Of the periods that have begun, the one that lasts longest.
        begun = (
            records.periods.with_columns(START.time.fill_null(pl.lit(date.min, TIME)))
            .sort("start", "end")
            .select("subject_id", begun="start", until=END.latest.cum_max().over("subject_id"))
        )
        rows = (
            rows.sort("end")
            .join_asof(
                begun, left_on="end", right_on="begun", by="subject_id", check_sortedness=False
            )
            .sort("visit_index")
        )
        until = pl.col("until")
        return rows.with_columns(
            follow_up=pl.when(until.dt.date() >= END.day).then(until), follow_up_is_date=True
        )
    if rule.rule == "column":
        return rows.with_columns(FOLLOW_UP.or_else(DEATH))
    if rule.rule == "last_record":
        last = pl.max_horizontal("last_record", "death")
        return rows.with_columns(follow_up=last, follow_up_is_date=True)
    # Horizons never exceed `days_after_landmark`, so that end cuts nothing short.
    end = NEVER if rule.last_day is None else pl.lit(rule.last_day, TIME)
    return rows.with_columns(follow_up=end, follow_up_is_date=rule.last_day is not None)


def build_labels(
    records: PartitionTables, task: Task, rule: FollowUpRule
) -> tuple[pl.DataFrame, dict[str, Any]]:
    cohort, occurrences = find_landmarks(records, task)
    rows = cohort.rows.join(_last_records(records), "subject_id", maintain_order="left")
    rows = _with_follow_up(rows, records, rule)
    followed = END.by(FOLLOW_UP).fill_null(False)
    dead = DEATH.time.is_not_null()
    seen_to_die = DEATH.by(FOLLOW_UP).fill_null(False)
    stops_early = (FOLLOW_UP.day - pl.col("last_record").dt.date()).dt.total_days() <= 1
    per_subject = rows.group_by("subject_index").agg(
        dead=dead.any(),
        seen_to_die=seen_to_die.any(),
        stops_early=stops_early.fill_null(True).all(),
    )
    counts = per_subject.select(
        dead=pl.col("dead").sum(),
        deaths_after_follow_up=(pl.col("dead") & ~pl.col("seen_to_die")).sum(),
        survivors=(~pl.col("dead")).sum(),
        followed_to_last_visit=(~pl.col("dead") & pl.col("stops_early")).sum(),
    ).row(0, named=True)
    counts |= {"unfollowed": len(rows.filter(~followed)), "eligible": len(rows)}
    if rule.count_later_deaths:
        later = pl.when(dead & ~seen_to_die)
        rows = rows.with_columns(
            follow_up=later.then(DEATH.time).otherwise(FOLLOW_UP.time),
            follow_up_is_date=later.then(DEATH.is_date).otherwise(FOLLOW_UP.is_date),
        )

    longest = max(task.horizons_days)
    to_outcome, to_death = END.days_until(OUTCOME), END.days_until(DEATH)
    first = OUTCOME.by(DEATH).fill_null(True)  # an outcome wins a tie
    occurred = OUTCOME.by(FOLLOW_UP) & first & (to_outcome <= longest)
    competing = DEATH.by(FOLLOW_UP) & (to_death <= longest)
    censored_after = END.days_until(FOLLOW_UP).fill_null(0).clip(0, longest)
    cohort.rows = rows.with_columns(
        event=pl.when(occurred).then(OCCURRED).when(competing).then(COMPETING).otherwise(CENSORED),
        duration_days=pl.when(occurred)
        .then(to_outcome)
        .when(competing)
        .then(to_death)
        .otherwise(censored_after),
    )
    if task.gap_days and rule.rule != "unknown":
        in_gap = (pl.col("event") != CENSORED) & (pl.col("duration_days") <= task.gap_days)
        cohort.keep(f"no event in the gap of {task.gap_days} days", ~in_gap)
    labels = cohort.rows.select(
        "subject_id",
        pl.col("end").alias("prediction_time"),
        pl.col("duration_days").cast(pl.Float64),
        pl.col("event").cast(pl.Int8),
        "split",
        "subject_index",
        pl.col("visit_index").cast(pl.Int64),
        "visit_id",
        "age",
        "sex",
    )
    return labels, {"attrition": cohort.attrition, "counts": counts | {"occurrences": occurrences}}
