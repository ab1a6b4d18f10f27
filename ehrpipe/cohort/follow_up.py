"""Until when each landmark's outcomes are known, and where the data ends."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.partition import (
    KNOWN,
    LANDMARK,
    PartitionTables,
    at_landmarks,
    partition_tables,
)
from ehrpipe.cohort.stay_times import count_landmarks, is_stale, refuse_too_many_landmarks
from ehrpipe.config.settings import Config
from ehrpipe.sources.cells.times import TIME
from ehrpipe.store.stage_frames import Frames
from ehrpipe.tables.moments import (
    DEATH,
    END,
    EVENT,
    FOLLOW_UP,
    NEVER,
    START,
    close_of_day,
    position_in,
)

# A few rows are strays if they follow the rest after a silence this long, which is also many times
# the usual step between the last rows before it.
_STRAY_DAYS = 180
_STRAY_STEPS = 50
_STRAY_SHARE = 0.01
_STRAY_ROWS = 2
_PAST_SHARE = 0.75
# A period that ends so long after the data, as on 9999-12-31, is one that is still open.
_PLACEHOLDER_YEARS = 50


@dataclass(frozen=True)
class FollowUpRule:
    rule: str  # as in `FollowUp.rule`, or "unknown" where outcomes are not needed
    last_day: date | None  # for `date` and `end_of_data`, and the end of open periods
    later_deaths: str | None  # the user's choice, if there is one
    horizon_days: float  # the task's longest
    days: int | None = None  # for `days_after_landmark`
    data_end: datetime | None = None  # up to which open stays count
    is_inferred: bool = False  # `last_day` comes from the data
    has_periods: bool = False
    strays: int = 0  # rows that lie too far past the rest to be the data's end
    stray_year: int | None = None  # of the last of them
    last_of_each_stay: bool = False  # a worklist needs no earlier landmark of `every`
    observed_from: date | None = None

    @property
    def count_later_deaths(self) -> bool:
        return self.later_deaths == "count"

    @property
    def is_per_subject(self) -> bool:
        return self.rule in ("periods", "column")

    def before(self, cut: datetime) -> "FollowUpRule":
        """The data is known to reach the cut, and where it ends after that must not matter."""
        eve = cut - timedelta(microseconds=1)
        last_day = eve.date() if self.is_inferred else self.last_day
        return replace(self, last_day=last_day, data_end=eve)


def _latest(times: Iterable[pl.LazyFrame]) -> tuple[datetime | None, int, int | None]:
    """The last of some times, how many strays were passed over to find it, and their last year."""
    days = (
        pl.concat(times)
        .filter(EVENT.time < NEVER)
        .group_by(day=EVENT.day)
        .agg(EVENT.time.max(), rows=pl.len())
        .sort("day")
        .collect()
    )
    if days.is_empty():
        return None, 0, None
    day, rows = days["day"].to_physical().to_numpy(), days["rows"].to_numpy()
    later = rows.sum() - np.cumsum(rows)
    few = (later <= max(_STRAY_ROWS, _STRAY_SHARE * rows.sum())) & (2 * later < rows.sum())

    def precedes_silence(last: int) -> bool:
        steps, silence = np.diff(day[max(0, last - 100) : last + 1]), day[last + 1] - day[last]
        return len(steps) > 1 and silence > max(_STRAY_DAYS, _STRAY_STEPS * steps.mean())

    ends = [*filter(precedes_silence, np.flatnonzero(few[:-1]).tolist()), len(days) - 1]
    # What is yet to come was planned or mistyped, unless the source shifts its dates there.
    past = int((days["day"] <= date.today() + timedelta(days=1)).sum())
    if rows[:past].sum() > _PAST_SHARE * rows.sum():
        ends.append(past - 1)
    last = min(ends)
    return days["time"][last], int(later[last]), days["day"][-1].year


def _starts_and_deaths(tables: PartitionTables) -> list[pl.LazyFrame]:
    """What follow-up's end is inferred from. A visit's end may be one that was only planned."""
    visits = tables.stays if tables.has_visit_table else tables.visits
    return [visits.lazy().select(time="start"), tables.subjects.lazy().select(time="death")]


def last_start_or_death(partitions: Iterable[PartitionTables]) -> datetime | None:
    return _latest([times for tables in partitions for times in _starts_and_deaths(tables)])[0]


def recorded_times(tables: PartitionTables) -> list[pl.LazyFrame]:
    """Every time that shows the data still going on."""
    return [
        tables.stays.lazy().select(time=START.latest),
        tables.stays.lazy().select(time="end"),
        tables.subjects.lazy().select(time=DEATH.latest),
        tables.withheld.lazy().select(time=EVENT.latest),
        tables.events.select(time=KNOWN.latest),
    ]


def follow_up_rule(
    config: Config, reads: Mapping[str, Frames[Any]], kept: Iterable[Frames[Any]], *, scoring: bool
) -> FollowUpRule:
    """The partitions' kept rows are read only where an end has to be inferred.

    This is the first look at all stays together, so a task with too many landmarks stops here.
    """
    source, task = config.source, config.task
    has_periods = "follow_up" in reads and reads["follow_up"].facts.rows > 0
    ends, has_instants = source.follow_up_ends, task.landmarks.kind != "visit_end"
    rule = "unknown" if scoring else ends.rule
    if rule == "periods" and not has_periods:
        rule = "end_of_data"  # for a preset's table that was not delivered, which a check tells
    stated = ends.at if rule == "date" else ends.until
    last_day, strays, stray_year = date.fromisoformat(stated) if stated else None, 0, None
    is_inferred = rule == "end_of_data" or (rule == "periods" and not stated)

    anchors, times, stays, has_open_periods = [], [], [], False
    for partition in kept if is_inferred or has_instants else ():
        tables = partition_tables(partition, has_visit_table="visits" in reads)
        anchors += [frame.collect().lazy() for frame in _starts_and_deaths(tables)]
        times += [_per_day(frame) for frame in recorded_times(tables)] if has_instants else []
        stays.append(tables.stays.select(START.time, START.is_date, END.time, "stale_at"))
        has_open_periods |= tables.periods["end"].has_nulls()
    data_end = _latest(times)[0] if has_instants else None
    if task.landmarks.count_from_visit_start and not scoring:
        counts = count_landmarks(pl.concat(stays), task.landmarks, data_end)
        refuse_too_many_landmarks(int(counts.sum()), task.landmarks)
    if is_inferred:
        last, strays, stray_year = _latest(anchors)
        last_day = last and last.date()
    return FollowUpRule(
        rule,
        last_day,
        source.deaths_after_follow_up,
        task.all_horizons[-1],
        ends.days_after_landmark,
        data_end,
        is_inferred,
        has_periods,
        strays if rule == "end_of_data" or has_open_periods else 0,
        stray_year,
        observed_from=date.fromisoformat(source.observed_from) if source.observed_from else None,
    )


def for_one_subject(rule: FollowUpRule, kept: Frames[Any]) -> FollowUpRule:
    """One subject's long silence is no sign of a stray date, so their last record ends the data."""
    if rule.data_end is None:
        return rule
    times = pl.concat(recorded_times(partition_tables(kept)))
    last = times.filter(EVENT.day <= date.today() + timedelta(days=1)).max().collect().item()
    return replace(rule, data_end=max(rule.data_end, last or rule.data_end))


def _per_day(times: pl.LazyFrame) -> pl.LazyFrame:
    """Each day's last time, so that a partition's millions of events are not kept."""
    return times.group_by(day=EVENT.day).agg(EVENT.time.max()).select("time").collect().lazy()


def holding_period(
    landmarks: pl.DataFrame, tables: PartitionTables, rule: FollowUpRule
) -> pl.DataFrame:
    """`observed_since` and `observed_until` for each landmark, null where no period holds it.

    Periods that touch or overlap are one.
    """
    open_end = NEVER if rule.last_day is None else pl.lit(datetime.combine(rule.last_day, time.max))
    placeholder = END.time.dt.year() > open_end.dt.year() + _PLACEHOLDER_YEARS
    until = pl.col("observed_until")
    earlier_end = until.cum_max().over("subject_id").shift()
    gap_days = (START.day - earlier_end.dt.date()).dt.total_days()
    opens_period = (position_in("subject_id") == 0) | (gap_days > 1)
    periods = (
        tables.periods.with_columns(
            START.time.fill_null(pl.lit(date.min, TIME)),
            observed_until=pl.when(~placeholder).then(END.latest).otherwise(open_end),
        )
        .sort("subject_id", "start")
        .with_columns(period=opens_period.cum_sum())
        .group_by("subject_id", "period")
        .agg(until.max(), observed_since=START.time.min())
    )
    found = at_landmarks(landmarks.select("subject_id", LANDMARK.name), periods, "observed_since")
    holds = until.dt.date() >= LANDMARK.day
    return found.select(pl.when(holds).then(pl.col("^observed_.*$")).name.keep())


def _after_discharge(
    landmarks: pl.DataFrame, tables: PartitionTables, rule: FollowUpRule
) -> pl.DataFrame:
    """So many days count from the end of the current or latest earlier stay, never a later one."""
    stays = (
        tables.stays.filter(~is_stale(rule.data_end))
        .sort("subject_id", "start")
        .select("subject_id", "start", end=END.time.cum_max().over("subject_id"))
    )
    found = at_landmarks(landmarks.select("subject_id", LANDMARK.name), stays, "start")
    follow_up = (
        pl.when(END.time == NEVER)
        .then(pl.lit(rule.data_end or datetime.max, TIME))
        .when(END.time >= LANDMARK.time)
        .then(NEVER)  # horizons never exceed these days, so they cut nothing short
        .otherwise(END.time + timedelta(days=rule.days or 0))
    )
    return landmarks.hstack(found.select(follow_up=follow_up, follow_up_is_date=False))


def with_follow_up(
    landmarks: pl.DataFrame, tables: PartitionTables, rule: FollowUpRule
) -> pl.DataFrame:
    """Sets `follow_up`, which is null where the source says nothing for this landmark."""
    ends = pl.concat(
        [
            tables.ended_visits.select("subject_id", "end"),
            tables.stays.select("subject_id", end="start"),
        ]
    )
    last_records = ends.group_by("subject_id").agg(last_record=END.time.max())
    rows = landmarks.join(last_records, "subject_id", "left", maintain_order="left")
    if rule.rule == "column":
        return rows.with_columns(FOLLOW_UP.or_else(DEATH))
    rows = rows.drop("follow_up", "follow_up_is_date")
    if rule.rule == "periods":
        until = holding_period(rows, tables, rule)["observed_until"]
        return rows.with_columns(follow_up=until, follow_up_is_date=True)
    if rule.rule == "last_record":
        last = close_of_day(pl.max_horizontal("last_record", "death"))
        return rows.with_columns(follow_up=last, follow_up_is_date=True)
    if rule.rule == "days_after_landmark" and tables.has_visit_table:
        return _after_discharge(rows, tables, rule)
    stops = rule.rule in ("date", "end_of_data") and rule.last_day is not None
    end = pl.lit(rule.last_day, TIME) if stops else NEVER
    return rows.with_columns(follow_up=end, follow_up_is_date=stops)


def with_later_deaths(landmarks: pl.DataFrame) -> pl.DataFrame:
    is_later = DEATH.time.is_not_null() & ~DEATH.by(FOLLOW_UP).fill_null(False)
    return landmarks.with_columns(FOLLOW_UP.moved_to(DEATH, where=is_later))


def ending_by(limit: pl.Expr) -> list[pl.Expr]:
    """Follow-up, ended at an instant where that comes sooner."""
    sooner = pl.when(limit <= FOLLOW_UP.latest)
    return [
        sooner.then(limit).otherwise(FOLLOW_UP.time).alias("follow_up"),
        sooner.then(False).otherwise(FOLLOW_UP.is_date).alias("follow_up_is_date"),
    ]


def follow_up_counts(landmarks: pl.DataFrame, rule: FollowUpRule) -> dict[str, Any]:
    """What the checks need to tell whether survivors were watched as long as the dead."""
    dead = pl.col("dead")
    lag_days = (FOLLOW_UP.day - pl.col("last_record").dt.date()).dt.total_days()
    is_short = LANDMARK.days_until(FOLLOW_UP).fill_null(0) < rule.horizon_days
    ends_with_data = (FOLLOW_UP.day >= pl.lit(rule.last_day, pl.Date)).fill_null(False)
    subjects = landmarks.group_by("subject_id").agg(
        dead=DEATH.time.is_not_null().any(),
        seen_to_die=DEATH.by(FOLLOW_UP).fill_null(False).any(),
        dies_in_horizon=(LANDMARK.days_until(DEATH) <= rule.horizon_days).any(),
        is_short=is_short.any(),
        stops_early=((lag_days <= 1).fill_null(FOLLOW_UP.time.is_null()) & ~ends_with_data).all(),
        lag_days=lag_days.max(),
        end_day=FOLLOW_UP.day.max().to_physical(),
    )
    counts = subjects.select(
        dead=dead.sum(),
        deaths_after_follow_up=(dead & ~pl.col("seen_to_die")).sum(),
        missed_deaths=(pl.col("dies_in_horizon") & ~pl.col("seen_to_die")).sum(),
        survivors=(~dead).sum(),
        survivors_without_end=(~dead & pl.col("end_day").is_null()).sum(),
        followed_to_last_visit=(~dead & pl.col("stops_early") & pl.col("is_short")).sum(),
    ).row(0, named=True)
    unfollowed = landmarks.filter(~LANDMARK.by(FOLLOW_UP).fill_null(False))
    lags = (
        subjects.filter(~dead, "is_short", pl.col("lag_days") > 1, rule.is_per_subject)
        .group_by("lag_days")
        .agg(pl.len(), first=pl.min("end_day"), last=pl.max("end_day"))
        .sort("lag_days")
    )
    return {
        "counts": counts | {"unfollowed": len(unfollowed), "eligible": len(landmarks)},
        # Days from the last record to the end of follow-up: survivors, earliest and latest end.
        "lags": [list(row) for row in lags.rows()],
    }
