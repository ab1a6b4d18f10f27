"""One partition's typed rows to the frames of later stages, with every row accounted for.

subjects   one row a kept subject
stays      the kept rows of the visit table, open ones included
visits     each subject's timeline: finished stays, and day visits for events outside them
events     every result in a visit, with the time at which it became known
unrolled   the events whose codes were shortened or crossed, under the codes that they had before
traits     results with no time, known from the start
withheld   events in no visit's input: those of open stays, and of `input: false` blocks

It knows no task, so every task of a data set shares its entries.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.config.mapping import Source
from ehrpipe.engine.stage import stage
from ehrpipe.schemas.contracts import validated
from ehrpipe.schemas.reasons import IS_KEPT, Reason, first_reason
from ehrpipe.sources.buckets import read_ids
from ehrpipe.sources.reading import load_part
from ehrpipe.sources.row_groups import RowGroups, earliest_starts
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import InMemory
from ehrpipe.tables.code_enums import concat_coded
from ehrpipe.tables.events import (
    NO_EVENTS,
    NO_WITHHELD,
    RESULT,
    FirstStarts,
    Placed,
    compact,
    open_day_visits,
    place_events,
    without_repeats,
)
from ehrpipe.tables.ledger import LINE, Lines, kept_once
from ehrpipe.tables.moments import END, EVENT, START
from ehrpipe.tables.splits import settle_splits
from ehrpipe.tables.subjects import (
    Tables,
    mark_repeats,
    settle_subjects,
    with_death_days,
    with_sex_from_traits,
    with_subject,
)
from ehrpipe.tables.visits import (
    NO_VISIT_ROWS,
    count_unclosed,
    events_on_stay_clocks,
    on_stay_clocks,
    settle_stays,
    stay_clocks,
    timeline,
    without_provisional_ends,
)

_EVENT = (
    pl.col("visit_index", "block", "code", *RESULT),
    EVENT.earliest.alias("known_at"),
    EVENT.is_date.alias("known_at_is_date"),
    pl.col("occurred_at"),
)
_NO_SPLITS = {
    **dict.fromkeys(["subject_id", "split"], pl.String),
    "other_name": pl.Boolean,
    "reason": pl.UInt8,
}


@dataclass(frozen=True)
class IngestFacts:
    counts: dict[str, Any]  # the ledger, and what the checks need
    supplied: int  # subjects whose split was delivered
    may_train: int  # those whom the delivered splits put in train, or leave out


def _settle_periods(rows: pl.DataFrame) -> pl.DataFrame:
    """A period with no end is still open."""
    faults = (
        Reason.MISSING_TIME.where(START.time.is_null() & END.time.is_null()),
        Reason.ENDS_BEFORE_START.where(~START.by(END)),
    )
    return mark_repeats(
        rows.with_columns(first_reason("reason", *faults)), "subject_id", "start", "end"
    )


def _settle_others(
    source: Source, tables: Tables, states: pl.DataFrame, files: Mapping[str, list[str]]
) -> Tables:
    """The tables that need nothing but their subjects."""
    hold_out = bool(source.splits and source.splits.other_names == "held_out")
    rules: dict[str, Callable[[pl.DataFrame], pl.DataFrame]] = {
        "deaths": lambda rows: mark_repeats(rows, "subject_id"),
        "follow_up": _settle_periods,
        "splits": lambda rows: settle_splits(rows, files["splits"], hold_out_others=hold_out),
    }
    return {
        name: rules[name](with_subject(tables[name], states)) for name in rules if name in tables
    }


def _block_lines(placed: Placed, rank: int, events: pl.DataFrame, repeats: pl.DataFrame) -> Lines:
    def own(rows: pl.DataFrame) -> pl.DataFrame:
        return rows.select("block", *LINE).filter(pl.col("block") == rank).drop("block")

    again = own(repeats).with_columns(reason=pl.lit(Reason.DUPLICATE.value, pl.UInt8))
    kept, set_aside = placed.lines.kept, placed.lines.set_aside
    return Lines(pl.concat([own(events), kept]), pl.concat([set_aside, again]))


def settle_partition(
    source: Source,
    load: Callable[[str], RowGroups],
    files: Mapping[str, list[str]],
    first_starts: FirstStarts,
) -> InMemory[IngestFacts]:
    """`files` names the tables that are present; `load` gives one's rows."""
    small = {name: load(name).rows() for name in files if name not in source.events}
    clocks = stay_clocks(small.get("visits"))
    small = {name: on_stay_clocks(rows, clocks) for name, rows in small.items()}
    if "visits" in small:
        small["visits"] = without_provisional_ends(small["visits"])
    small, death_counts = with_death_days(small, source.follow_up_ends)
    subjects = settle_subjects(
        small["subjects"],
        small.get("deaths"),
        small.get("visits"),
        filter_is_cohort=source.filter_is_cohort,
    )
    stays = settle_stays(small.get("visits", NO_VISIT_ROWS), subjects.states)
    settled = {"subjects": subjects.rows, "visits": stays.rows}
    settled |= _settle_others(source, small, subjects.states, files)

    blocks = [name for name in source.events if name in files]
    placed = {
        name: place_events(
            events_on_stay_clocks(load(name), clocks),
            source.events[name],
            rank,
            subjects.states,
            stays,
            first_starts,
        )
        for rank, name in enumerate(blocks)
    }
    events = concat_coded([NO_EVENTS, *(block.kept for block in placed.values())])
    traits = pl.concat([NO_EVENTS, *(block.traits for block in placed.values())])
    events, days = open_day_visits(events, first_slot=len(stays.kept))
    visits = timeline(stays.kept, days, subjects.kept)
    index = pl.int_range(len(visits), dtype=pl.UInt32, eager=True)
    events = events.with_columns(visit_index=pl.col("slot").replace_strict(visits["slot"], index))
    unrolled = events.filter(pl.col("source_code").is_not_null()).with_columns(code="source_code")
    events, repeats = without_repeats(events.drop("slot", "source_code"))
    people = subjects.kept
    if not source.subjects.sex.column:
        people = with_sex_from_traits(people, traits)
    traits = compact(traits.select("subject_id", "block", "code", *RESULT).sort(pl.all()))

    lines = {name: Lines.of(settled[name]) for name in small}
    for rank, name in enumerate(blocks):
        lines[name] = _block_lines(placed[name], rank, events, repeats)
        if source.events[name].each or source.events[name].crosswalk:
            lines[name] = lines[name].once_each()

    chosen = settled.get("splits", pl.DataFrame(schema=_NO_SPLITS)).filter(IS_KEPT)
    supplied = chosen.select("subject_id", supplied_split="split")
    periods = settled.get("follow_up", NO_VISIT_ROWS).filter(IS_KEPT)
    withheld = (
        pl.concat([NO_WITHHELD, *(b.withheld for b in placed.values())]).unique().sort(pl.all())
    )
    frames = {
        "subjects": people.join(supplied, "subject_id", "left", maintain_order="left"),
        "stays": stays.kept.drop("slot").rename({"visit_id": "source_visit_id"}),
        "visits": visits.drop("slot"),
        "events": events.select(_EVENT),
        "unrolled": compact(unrolled.select(_EVENT).unique().sort(pl.all())),
        "traits": traits,
        "periods": periods.select("subject_id", "start", "end", "end_is_date").sort(pl.all()),
        "withheld": withheld,
        "units": _units(events, traits, withheld.filter("is_input")),
        "subject_states": subjects.states.sort("subject_id"),
        "set_aside": pl.concat(lines[name].spelled_out(name, files[name]) for name in files),
    }
    counts = {
        "ledger": {name: lines[name].counts() for name in files},
        "kept_once": kept_once(lines, files),
        "doubts": death_counts
        | {
            "other_split_names": int(chosen["other_name"].sum()),
            **{
                name: sum(block.counts.get(name, 0) for block in placed.values())
                for name in ("traits", "changing_traits")
            },
            "reused_visit_ids": len(stays.reused),
            "unclosed_visits": count_unclosed(stays.kept),
        },
        "blocks": blocks,
        "links": {name: block.counts for name, block in placed.items()},
        "deaths": subjects.kept["death"].count(),
        "deaths_recorded": subjects.deaths_recorded,
    }
    splits = frames["subjects"]["supplied_split"]
    may_train = int((splits.fill_null("train") == "train").sum())
    return InMemory(frames, IngestFacts(counts, splits.count(), may_train))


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


# Of the frames, those that say nothing of the kept rows. Their line numbers shift, for one, when
# other subjects change.
NOT_KEPT = ("set_aside", "subject_states")


def kept_rows(ingested: Entry[Any]) -> Entry[None]:
    return ingested.without(*(f"{name}.arrow" for name in NOT_KEPT))


def checked_rows(rows: Entry[None], partition: int) -> RowGroups:
    groups = load_part(rows, partition)
    validated("row_keys", groups.heads)
    validated("row_cells", groups.own)
    return groups


@stage(version=4)
def ingest(
    folder: Path,
    mapping: Source,
    rows: Mapping[str, Entry[None]],
    file_names: Mapping[str, list[str]],
    all_visits: Entry[Any] | None,
    partition: int,
) -> IngestFacts:
    def first_starts(ids: pl.Series) -> pl.DataFrame:
        """An event can name the visit of a subject in another partition."""
        assert all_visits
        return earliest_starts(read_ids(all_visits, "visit_id", "own"), ids)

    def load(table: str) -> RowGroups:
        return checked_rows(rows[table], partition)

    ingested = settle_partition(mapping, load, file_names, first_starts)
    for name in NOT_KEPT:  # the gate checks the others
        validated(name, ingested.frames[name])
    return ingested.store(folder)
