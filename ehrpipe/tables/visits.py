"""Stays (the sound rows of the visit table) and the timeline of visits that they form.

A time with an offset from UTC stays on its own clock, so that its calendar day is that of the dates
beside it. But a lab's `20:00Z` and a discharge's `13:00-08:00` cannot be compared so. A time that
falls in a stay, or within a day after it, therefore moves to that stay's clock. Only earlier times
are consulted.
"""

from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import polars as pl

from ehrpipe.schemas.reasons import IS_KEPT, Reason, first_reason, has_reason
from ehrpipe.sources.cells.times import TIME
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.tables.moments import (
    END,
    LONGEST_STAY,
    NEVER,
    START,
    age_years,
    position_in,
)
from ehrpipe.tables.subjects import ATTRIBUTES, mark_repeats, outside_life, with_subject
from ehrpipe.tensors.shards import TOP_AGE

LINKED = ("slot", "start", "end", "end_is_date")  # what an event learns of its stay

NO_VISIT_ROWS = pl.DataFrame(
    schema={
        **dict.fromkeys(["subject_id", "visit_id", "kind"], pl.String),
        **dict.fromkeys(["start", "end"], TIME),
        **dict.fromkeys(
            ["start_is_date", "end_is_date", "death_given", "died", "ended"], pl.Boolean
        ),
        **dict.fromkeys(["file", "line"], pl.UInt32),
        "reason": pl.UInt8,
    }
)


@dataclass(frozen=True)
class SettledStays:
    rows: pl.DataFrame
    # Sorted by subject and end. `start` is its earliest instant and `end` its latest; an open
    # stay ends NEVER. Stays that end together share a `slot`.
    kept: pl.DataFrame
    # What a (subject_id, visit_id) leads to: LINKED, or a `visit_reason`. If it is `reused`, that
    # is its last stay, so that a code with no time is never known too soon.
    links: pl.DataFrame
    reused: pl.DataFrame  # subject_id, visit_id and LINKED of every stay whose ID is reused


def without_provisional_ends(rows: pl.DataFrame) -> pl.DataFrame:
    """Some sources give a stay in progress the day of the export as its end."""
    return rows.with_columns(end=pl.when(~pl.col("in_progress")).then(END.time))


def _with_uses(rows: pl.DataFrame) -> pl.DataFrame:
    """Numbers in `use` the stays that share an ID: a row that starts after all the earlier ones
    with its ID have ended is a new stay, which must not undo them."""
    key = ["subject_id", "visit_id"]
    use = pl.zeros(len(rows), pl.UInt32, eager=True).alias("use")
    shared = (
        rows.with_row_index()
        .filter(IS_KEPT, pl.col("visit_id").is_not_null())
        .filter(pl.len().over(key) > 1)
        .with_columns(START.or_else(END))
        .with_columns(until=END.latest.max().over(*key, "start"))
        .sort(*key, "start")
    )
    until = pl.col("until").fill_null(START.time + LONGEST_STAY)
    is_new = (START.earliest > until.cum_max().shift()).fill_null(False)
    numbers = shared.select(is_new.cum_sum().over(key)).to_series()
    return rows.with_columns(use.scatter(shared["index"], numbers))


def _ends_in_death() -> pl.Expr:
    """The stay's own row says so. The date of death may come from another clock, or another office.

    Some tables repeat a subject's death, or flag, on all of that subject's stays.
    """
    by_next_day = (pl.col("death_day") - END.day).dt.total_days() <= 1
    is_last = START.time.max().over("subject_id") <= END.latest.fill_null(NEVER)
    fatal = (pl.col("died") & (by_next_day | is_last)) | (pl.col("death_given") & by_next_day)
    return fatal.fill_null(False)


def settle_stays(rows: pl.DataFrame, states: pl.DataFrame) -> SettledStays:
    # Rows with one ID are one stay: they may fill each other's gaps, but not disagree.
    nameless = pl.when(pl.col("visit_id").is_null()).then(pl.struct("start", "end", "kind"))
    rows = _with_uses(rows).with_columns(
        stay=pl.struct("subject_id", "visit_id", "use", sound=IS_KEPT, times=nameless).rank("dense")
    )
    differs = [(c.min() != c.max()).over("stay") for c in (START.time, END.time)]
    conflict = Reason.CONFLICTING_ROWS.where(pl.any_horizontal(differs))
    rows = (
        rows.with_columns(first_reason("reason", conflict))
        .with_columns(
            *(moment.time.min().over("stay") for moment in (START, END)),
            *(
                (moment.is_date & moment.time.is_not_null()).any().over("stay")
                for moment in (START, END)
            ),
            pl.col("kind").min().over("stay"),
            pl.col("death_given", "died", "ended").any().over("stay"),
            ATTRIBUTES.min().over("stay"),
        )
        .with_columns(START.or_else(END))
        .pipe(with_subject, states)
        .with_columns(
            first_reason(
                "reason",
                Reason.MISSING_TIME.where(START.time.is_null()),
                Reason.ENDS_BEFORE_START.where(~START.by(END)),
                *outside_life(START.day),
            )
        )
        .pipe(mark_repeats, "stay")
        .with_columns(first_reason("reason", Reason.OPEN_VISIT.where(IS_KEPT & END.time.is_null())))
    )
    kept = (
        rows.filter(IS_KEPT | has_reason(Reason.OPEN_VISIT))
        .select(
            "subject_id",
            "visit_id",
            "kind",
            "start",
            "start_is_date",
            "end_is_date",
            ATTRIBUTES,
            end=END.latest.fill_null(NEVER),
            ends_in_death=_ends_in_death(),
            # Of a stay that ended at an unknown time, only the start is of use.
            stale_at=pl.when(pl.col("ended") & END.time.is_null())
            .then(START.time)
            .otherwise(START.time + LONGEST_STAY),
        )
        .sort("subject_id", "end", "start", "visit_id", "kind")
        .with_columns(slot=pl.struct("subject_id", "end").rle_id())
    )
    key = ["subject_id", "visit_id"]
    lost = (
        rows.drop_nulls(key)
        .join(kept, key, "anti")
        .group_by(key)
        .agg(filtered=has_reason(Reason.FILTERED).all())
        .select(
            *key,
            visit_reason=pl.coalesce(
                Reason.FILTERED.where(pl.col("filtered")),
                Reason.VISIT_SET_ASIDE.where(~pl.col("filtered")),
            ),
        )
    )
    uses = kept.drop_nulls("visit_id").select(*key, *LINKED, reused=pl.len().over(key) > 1)
    links = pl.concat([uses.unique(key, keep="last"), lost], how="diagonal")
    return SettledStays(rows, kept, links, uses.filter("reused").drop("reused"))


def count_unclosed(stays: pl.DataFrame) -> int:
    """Open stays that a later, finished stay suggests were never closed."""
    is_open = END.time == NEVER
    latest_finished = START.day.filter(~is_open).max().over("subject_id")
    return len(stays.filter(is_open, START.day < latest_finished))


def holding_slots(events: pl.DataFrame, stays: pl.DataFrame) -> pl.Series:
    """For each event (`subject_id`, `earliest`, `latest`), the earliest-ending stay that holds it.

    An as-of join finds the first stay to end at or after the event. If that one starts too late,
    a binary search over range minima finds the next that does not: never a join of all with all.
    """
    stays = stays.select("subject_id", "start", "slot", end=pl.min_horizontal("end", "stale_at"))
    stays = stays.sort("subject_id", "end", "start", "slot")
    candidates = stays.select(
        "subject_id",
        "end",
        first=pl.int_range(pl.len()),
        soonest=START.time.cum_min(reverse=True).over("subject_id"),
    )
    found = (
        events.with_row_index()
        .sort("earliest")
        .join_asof(
            candidates.sort("end", "first"),
            left_on="earliest",
            right_on="end",
            by="subject_id",
            strategy="forward",
            check_sortedness=False,
        )
        .filter(pl.col("soonest") <= pl.col("latest"))
    )
    position, latest = found["first"].to_numpy().copy(), found["latest"].to_numpy()
    # minima[k][i] is the earliest start among the 2**k stays from i on.
    minima = [stays["start"].to_numpy()]
    late = np.flatnonzero(minima[0][position] > latest)
    while len(late) and (width := 1 << (len(minima) - 1)) < len(stays):
        below = minima[-1]
        minima.append(np.concatenate([np.minimum(below[:-width], below[width:]), below[-width:]]))
    for level in reversed(range(len(minima))):
        position[late] += (minima[level][position[late]] > latest[late]) * (1 << level)
    slots = pl.repeat(None, len(events), dtype=pl.UInt32, eager=True)
    return slots.scatter(found["index"], stays["slot"].gather(position))


def timeline(stays: pl.DataFrame, days: pl.DataFrame, subjects: pl.DataFrame) -> pl.DataFrame:
    """One row a visit, in sequence order. `days` has the day visits' subject, end and slot."""
    real = (
        stays.filter(END.time != NEVER)
        .group_by("slot")
        .agg(
            pl.col("subject_id", "end").first(),
            END.is_date.any(),
            START.time.min(),
            # Of the stays that end together, the one that began first speaks for the visit.
            pl.col("kind").first(),
            ATTRIBUTES.first(),
            source_visit_id=pl.col("visit_id").first(),
        )
        .with_columns(is_day_visit=False)
    )
    day_visits = days.with_columns(
        end_is_date=True, start=END.time.dt.truncate("1d"), is_day_visit=True
    )
    return (
        pl.concat([real, day_visits], how="diagonal")
        .join(subjects.select("subject_id", "birth"), "subject_id")
        .sort("subject_id", "end", "is_day_visit")
        .with_columns(
            subject_index=pl.col("subject_id").rle_id().cast(pl.Int32),
            visit_id=position_in("subject_id").cast(pl.Int32),
            age_years=age_years(END.time),
        )
        .with_columns(age=pl.col("age_years").clip(0, TOP_AGE).cast(pl.UInt8))
        .drop("birth")
    )


_OFFSETS = "^(time|start|end|death)_offset$"
_WIDEST_GAP = timedelta(hours=26)  # between two clocks: a time that is later stays later on any
_DAYLIGHT_SAVING_MINUTES = 60


def _minutes(offset: pl.Expr) -> pl.Expr:
    return pl.duration(minutes=offset, time_unit="us")


def stay_clocks(visits: pl.DataFrame | None) -> pl.DataFrame:
    """The instants at which stays start and end, each with its clock. Empty without offsets."""
    schema = {"subject_id": pl.String(), "since": pl.Datetime("us"), "clock": pl.Int16()}
    marks = [pl.DataFrame(schema=schema).with_columns(is_end=False)]
    for name in ("start", "end"):
        if visits is not None and f"{name}_offset" in visits:
            clock = pl.col(f"{name}_offset")
            since = pl.col(name) - _minutes(clock)
            marks.append(
                visits.select("subject_id", since=since, clock=clock, is_end=name == "end")
            )
    return pl.concat(marks).drop_nulls().sort("since", "is_end", "clock")


def _moved(rows: pl.DataFrame, name: str, clocks: pl.DataFrame) -> pl.Series:
    offset = pl.col(f"{name}_offset")
    instants = rows.select("subject_id", name, offset, utc=pl.col(name) - _minutes(offset))
    latest = (
        instants.with_row_index()
        .sort("utc")
        .join_asof(clocks, left_on="utc", right_on="since", by="subject_id", check_sortedness=False)
        .sort("index")
    )
    is_near = ~pl.col("is_end") | (pl.col("utc") - pl.col("since") <= _WIDEST_GAP)
    moved = pl.when(is_near).then(pl.col("utc") + _minutes(pl.col("clock")))
    return latest.select(pl.coalesce(moved, name).alias(name)).to_series()


def _differs(rows: pl.DataFrame, name: str, clocks: pl.DataFrame) -> bool:
    if clocks.is_empty() or f"{name}_offset" not in rows or not rows[f"{name}_offset"].count():
        return False
    return pl.concat([rows[f"{name}_offset"], clocks["clock"]]).drop_nulls().n_unique() > 1


def on_stay_clocks(rows: pl.DataFrame, clocks: pl.DataFrame) -> pl.DataFrame:
    """A table of subjects, visits or deaths, without its offsets."""
    if _differs(rows, "death", clocks):
        rows = rows.with_columns(_moved(rows, "death", clocks))
    if "start_offset" in rows and "end_offset" in rows:
        ahead = pl.col("end_offset") - pl.col("start_offset")
        start = pl.when(ahead.abs() > _DAYLIGHT_SAVING_MINUTES).then(
            pl.col("start") + _minutes(ahead)
        )
        rows = rows.with_columns(start=pl.coalesce(start, "start"))
    return rows.drop(pl.selectors.matches(_OFFSETS))


def events_on_stay_clocks(groups: RowGroups, clocks: pl.DataFrame) -> RowGroups:
    own = groups.own
    if _differs(own, "time", clocks):
        own = own.with_columns(_moved(groups.rows(), "time", clocks))
    return replace(groups, own=own.drop(pl.selectors.matches(_OFFSETS)))
