"""One partition's typed rows to subjects, visits and events, with every row accounted for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from ehrpipe.config.mapping import Source
from ehrpipe.sources.reasons import IS_KEPT, NAMES, Reason, first_reason
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.tables.events import NO_EVENTS, NO_WITHHELD, open_day_visits, place_events
from ehrpipe.tables.moments import END, EVENT, START
from ehrpipe.tables.results import RESULT, compact, without_repeats
from ehrpipe.tables.splits import settle_splits
from ehrpipe.tables.subjects import mark_repeats, settle_subjects, with_subject
from ehrpipe.tables.visits import NO_VISIT_ROWS, settle_stays, timeline

_LINE = ["file", "line"]


@dataclass(frozen=True)
class Ingested:
    frames: dict[str, pl.DataFrame]
    facts: dict[str, Any]


def _settle_periods(rows: pl.DataFrame) -> pl.DataFrame:
    faults = (
        Reason.MISSING_TIME.where(END.time.is_null()),
        Reason.ENDS_BEFORE_START.where(~START.by(END)),
    )
    return mark_repeats(
        rows.with_columns(first_reason("reason", *faults)), "subject_id", "start", "end"
    )


def _visit_index(visits: pl.DataFrame, slots: pl.Series) -> pl.Series:
    index = pl.zeros(
        int(visits.select(pl.col("slot").max().fill_null(0)).item()) + 1, pl.UInt32, eager=True
    )
    return index.scatter(visits["slot"], pl.int_range(len(visits), dtype=pl.UInt32, eager=True))[
        slots
    ]


def ingest(
    source: Source,
    load: Callable[[str], RowGroups],
    files: dict[str, list[str]],
    known_visit_ids: Callable[[pl.Series], pl.Series],
) -> Ingested:
    """`files` names the tables that are present; `load` gives one's rows."""
    small = {name: load(name).rows() for name in files if name not in source.events}
    subjects = settle_subjects(
        small["subjects"],
        small.get("deaths"),
        small.get("visits"),
        filter_is_cohort=source.filter_is_cohort,
    )
    stays = settle_stays(small.get("visits", NO_VISIT_ROWS), subjects.states)
    settled = {"subjects": subjects.rows, "visits": stays.rows}
    rules: dict[str, Callable[[pl.DataFrame], pl.DataFrame]] = {
        "deaths": lambda rows: mark_repeats(rows, "subject_id"),
        "follow_up": _settle_periods,
        "splits": lambda rows: settle_splits(rows, files["splits"]),
    }
    for name in rules.keys() & small.keys():
        settled[name] = rules[name](with_subject(small[name], subjects.states))

    blocks = [name for name in source.events if name in files]
    placed = {
        name: place_events(
            load(name), source.events[name], rank, subjects.states, stays, known_visit_ids
        )
        for rank, name in enumerate(blocks)
    }
    events = pl.concat([NO_EVENTS, *(block.kept for block in placed.values())])
    traits = pl.concat([NO_EVENTS, *(block.traits for block in placed.values())])
    events, days = open_day_visits(events, first_slot=len(stays.kept))
    visits = timeline(stays.kept, days, subjects.kept)
    events = events.with_columns(visit_index=_visit_index(visits, events["slot"]))
    events, repeats = without_repeats(events.drop("slot"))
    traits = compact(traits.select("subject_id", "block", "code", *RESULT).sort(pl.all()))

    ledger, set_aside = {}, []
    for name in files:
        if name in placed:
            own = pl.col("block") == blocks.index(name)
            kept = events.select("block", *_LINE).filter(own).select(_LINE)
            kept = pl.concat([kept, placed[name].lines])
            duplicate = pl.lit(Reason.DUPLICATE.value, pl.UInt8)
            again = repeats.filter(own).select(*_LINE).with_columns(reason=duplicate)
            aside = pl.concat([placed[name].set_aside, again])
            if source.events[name].each or source.events[name].crosswalk:
                # A line with several codes is kept if any of them is.
                kept = kept.unique()
                aside = aside.join(kept, _LINE, "anti").group_by(_LINE).agg(_telling_reason())
        else:
            kept = settled[name].filter(IS_KEPT)
            aside = settled[name].filter(~IS_KEPT).select(*_LINE, "reason")
        counts = sorted(aside["reason"].value_counts().rows())
        ledger[name] = {"kept": len(kept), "set_aside": {NAMES[r]: n for r, n in counts}}
        set_aside.append(_spelled_out(aside, name, files[name]))

    chosen = settled.get("splits", pl.DataFrame(schema=_NO_SPLITS)).filter(IS_KEPT)
    supplied = chosen.select("subject_id", supplied_split="split")
    periods = settled.get("follow_up", NO_VISIT_ROWS).filter(IS_KEPT)
    frames = {
        "subjects": subjects.kept.join(supplied, "subject_id", "left", maintain_order="left"),
        "stays": stays.kept.drop("slot"),
        "visits": visits.drop("slot"),
        "events": events.select(
            "visit_index",
            "block",
            "code",
            *RESULT,
            known_at=EVENT.earliest,
            known_at_is_date=EVENT.is_date,
        ),
        "traits": traits,
        "periods": periods.select("subject_id", "start", "end", "end_is_date").sort(pl.all()),
        "withheld": pl.concat([NO_WITHHELD, *(block.withheld for block in placed.values())])
        .unique()
        .sort(pl.all()),
        "units": _units(events, traits),
        "set_aside": pl.concat(set_aside),
    }
    facts = {
        "ledger": ledger,
        "blocks": blocks,
        "links": {name: block.counts for name, block in placed.items()},
        "deaths": subjects.kept["death"].count(),
        "deaths_recorded": subjects.deaths_recorded,
    }
    return Ingested(frames, facts)


_NO_SPLITS = {"subject_id": pl.String, "split": pl.String, "reason": pl.UInt8}


def _units(*results: pl.DataFrame) -> pl.DataFrame:
    """How many numbers each code has in each unit."""
    counts = (
        rows.select("code", "unit", "value")
        .drop_nulls()
        .group_by("code", "unit")
        .len()
        .with_columns(pl.col("code", "unit").cast(pl.String))
        for rows in results
    )
    return pl.concat(counts).group_by("code", "unit").sum().sort("code", "unit")


def _telling_reason() -> pl.Expr:
    """An empty first cell says nothing about the codes beside it."""
    reason = pl.col("reason")
    return reason.filter(reason != Reason.NO_CODE.value).min().fill_null(Reason.NO_CODE.value)


def _spelled_out(aside: pl.DataFrame, table: str, files: list[str]) -> pl.DataFrame:
    aside = aside.sort(pl.col("file").cast(pl.UInt64) * 2**32 + pl.col("line"))
    return pl.DataFrame(
        {
            "table": pl.repeat(table, len(aside), dtype=pl.String, eager=True),
            "file": pl.Series(files, dtype=pl.String).gather(aside["file"]),
            "line": aside["line"],
            "reason": pl.Series(NAMES).gather(aside["reason"]),
        }
    )
