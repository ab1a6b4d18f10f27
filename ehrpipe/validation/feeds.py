"""Whether each table, and the deaths, still arrive at the end of a delivery that is scored.

A feed that has stopped leaves old rows in place, so a table's volume does not show it. Here each
feed is held against its own past, and a model of any age is therefore protected.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.partition import PartitionTables, partition_tables
from ehrpipe.cohort.worklist import Shortlist
from ehrpipe.config.mapping import Events, Source
from ehrpipe.config.task import Task
from ehrpipe.durations import in_words
from ehrpipe.engine.stage import frames_stage
from ehrpipe.model.training_profile import FeedProfile
from ehrpipe.store.stage_frames import Frames, InMemory, read_frame
from ehrpipe.store.upgrade.old_models import assumed_feeds
from ehrpipe.tables.moments import DEATH, END, EVENT, NEVER
from ehrpipe.validation.checks import Measure, list_names
from ehrpipe.validation.like_training import chance_of_at_most

# A feed is a table, or after a space a part of one. No block can have these names.
_STAYS, _OPEN_STAYS, _VISITS, _LAST_VISITS = "visits", "visits open", "visits all", "visits last"
# Hospitals know of deaths on their wards, and learn of the others from a registry.
_DEATHS, _LATER_DEATHS = "deaths", "deaths outside a stay"

_NO_DAYS = np.empty(0, np.int32)
_LAG_DAYS, _YEAR = 7, 365
_CHANCE = 1e-4  # low, since the same feeds are judged every night
_TRICKLE = 0.1  # of the usual rows: a few that still come do not make a feed run
_ENOUGH_SUBJECTS = 11
# So many subjects must be expected before it is a fault that there is none.
_EXPECTED_DEATHS, _EXPECTED_ELSEWHERE = 3, 7


@dataclass(frozen=True)
class Feeds:
    blocks: Sequence[str]  # those that were delivered, in the order of their numbers
    subjects: int
    holders: Mapping[str, int]  # by feed, the subjects with a row at any time
    silent_days: Mapping[str, int]  # of the feeds that have stopped
    days_without_discharge: int  # the silence of the stays, if open ones count as going on

    def seen_by(self, task: Task) -> "Feeds":
        """Where risks are given at discharge, admissions that go on show that those are missing."""
        if task.landmarks.kind != "visit_end":
            return self
        silent = sorted({**self.silent_days, _STAYS: self.days_without_discharge}.items())
        return replace(self, silent_days={feed: days for feed, days in silent if days})

    def profile(self, mapping: Source) -> FeedProfile:
        hidden = (name for name, block in mapping.events.items() if not block.input)
        held = (feed for feed in (_DEATHS, _LATER_DEATHS, *hidden) if feed in self.holders)
        shares = {feed: float(f"{self.holders[feed] / self.subjects:.1g}") for feed in held}
        return FeedProfile(shares, dict(self.silent_days))


def deaths_with_discharge(tables: PartitionTables) -> pl.DataFrame:
    """The subjects who died, each with the `end` of their last stay."""
    discharges = tables.stays.group_by("subject_id").agg(END.time.max())
    return tables.subjects.drop_nulls("death").join(discharges, "subject_id", "left")


def _dated_rows(
    tables: PartitionTables, blocks: Sequence[str], cut: datetime
) -> dict[str, pl.DataFrame]:
    """By feed, `subject_id` and `time`. An input counts once a visit, and at that visit's end."""
    visits = tables.visits.select("subject_id", time="end")
    dead = deaths_with_discharge(tables).with_columns(time="death")
    named = {
        _STAYS: visits.filter(~tables.visits["is_day_visit"]),
        _OPEN_STAYS: tables.stays.filter(END.time == NEVER).with_columns(time="start"),
        _VISITS: visits,
        _LAST_VISITS: visits.filter(EVENT.time < cut).group_by("subject_id").max(),
        _DEATHS: dead,
        _LATER_DEATHS: dead.filter((DEATH.day > END.day).fill_null(True)),
    }
    # In a lone block, as in MEDS, the first part of a code tells its source.
    family = pl.col("code").cast(pl.String).str.extract("^([^/]+)//")
    inputs = tables.events.select("visit_index", feed="block" if blocks[1:] else family)
    for (feed,), rows in inputs.unique().collect().group_by("feed"):
        name = blocks[feed] if blocks[1:] else f"{blocks[0]} {feed}" if feed else blocks[0]
        named[name] = visits[rows["visit_index"]]
    hidden = tables.withheld.filter(~pl.col("is_input")).select("block", *visits.columns).unique()
    for (block,), rows in hidden.group_by("block"):
        own = named.get(blocks[block], visits.clear())
        named[blocks[block]] = pl.concat([own, rows.drop("block")])
    return {feed: rows for feed, rows in named.items() if len(rows)}


def _from_each_day(counts: np.ndarray) -> np.ndarray:
    return np.asarray(np.cumsum(counts[::-1])[::-1])


def _silent_days(day: np.ndarray, rows: np.ndarray, visits: np.ndarray, last: np.ndarray) -> int:
    """0 for a feed that runs. The arrays count by day; `last` counts subjects' last visits.

    A silence is measured in the visits that it spans, so a quiet season is none.
    """
    rows_after, visits_after, subjects_after = (_from_each_day(n) - n for n in (rows, visits, last))
    end = day[np.count_nonzero(subjects_after >= 3)]  # which no mistyped date can move
    possible = (rows > 0) & (end - day > _LAG_DAYS) & (subjects_after >= _ENOUGH_SUBJECTS)
    year_start = np.searchsorted(day, day - _YEAR)
    rows_in_year = _from_each_day(rows)[year_start] - rows_after
    for stop in np.flatnonzero(possible & (rows_after <= _TRICKLE * rows_in_year)):
        year = slice(year_start[stop], stop + 1)
        had, seen, after = rows_in_year[stop], rows_after[stop], visits_after[stop]
        before = np.cumsum(visits[year])
        # A feed that comes in batches is often silent for a while.
        longest_pause = np.diff(before[rows[year] > 0], prepend=0).max()
        if (
            after > 1.5 * longest_pause
            and seen <= _TRICKLE * had * min(after / max(before[-1], 1), 1)
            and chance_of_at_most(seen, had + seen, after / (after + before[-1] + 1)) <= _CHANCE
        ):
            return int(end - day[stop])
    return 0


def count_feeds(
    partitions: Iterable[PartitionTables], blocks: Sequence[str], until: datetime | None
) -> Feeds:
    """A worklist reads nothing from `until` on."""
    subjects, cut = 0, until or datetime.max
    holders, dated = Counter[str](), defaultdict[str, list[np.ndarray]](list)
    for tables in partitions:
        subjects += len(tables.subjects)
        for feed, rows in _dated_rows(tables, blocks, cut).items():
            holders[feed] += rows["subject_id"].n_unique()
            numbers = rows.select(EVENT.day.filter(EVENT.time < cut).to_physical())
            dated[feed].append(numbers.to_series().to_numpy())
    every = np.concatenate([_NO_DAYS, *chain.from_iterable(dated.values())])
    day = pl.Series(every).unique().sort().to_numpy()

    def daily(feed: str) -> np.ndarray:
        own = np.sort(np.concatenate([_NO_DAYS, *dated[feed]]))
        return np.diff(np.searchsorted(own, day, "right"), prepend=0).astype(np.float64)

    visits, last = daily(_VISITS), daily(_LAST_VISITS)

    def silence(feed: str, more: np.ndarray | int = 0) -> int:
        if not len(day) or holders[feed] < _ENOUGH_SUBJECTS:
            return 0
        return _silent_days(day, daily(feed), visits + more, last + more)

    judged = sorted(holders.keys() - {_OPEN_STAYS, _VISITS, _LAST_VISITS})
    stopped = {feed: days for feed in judged if (days := silence(feed))}
    return Feeds(
        blocks,
        subjects,
        dict(sorted(holders.items())),
        stopped,
        silence(_STAYS, daily(_OPEN_STAYS)),
    )


def _chooses_landmarks(name: str, block: Events, task: Task) -> bool:
    rules = task.eligibility
    sets = [*rules.with_codes, *rules.without_codes, *filter(None, [task.landmarks.first])]
    if any(name in codes.block for codes in sets):
        return True
    wanted = [text for one in sets if not one.block for text in (*one.codes, *one.prefixes)]
    heads = [template.partition("{")[0] if "{" in template else "" for template in block.code]
    return any(text.startswith(head) or head.startswith(text) for text in wanted for head in heads)


def _deaths(feeds: Feeds, usual: FeedProfile) -> Measure:
    for feed, enough in ((_DEATHS, _EXPECTED_DEATHS), (_LATER_DEATHS, _EXPECTED_ELSEWHERE)):
        is_clear = usual.shares.get(feed, 0) * feeds.subjects >= enough
        if feed not in feeds.holders and (is_clear or feed == _DEATHS):
            detail = f"The delivery has no {feed}."
            return Measure("deaths_delivered", 1, 1, detail, advisory=not is_clear)
        if days := feeds.silent_days.get(feed):
            return Measure("deaths_delivered", 1, 1, f"The {feed} stop {days:,} days early.")
    return Measure("deaths_delivered", 0, 1)


def _worklist_measures(shortlist: Shortlist) -> Iterator[Measure]:
    end = shortlist.data_end
    days = shortlist.days_after(min(end.time, shortlist.as_of))
    # Sparse data may well pause before a time that was asked for. A list's name is a promise.
    is_misnamed = shortlist.days_after(shortlist.as_of) > shortlist.max_age_days
    is_old = days > shortlist.max_age_days
    detail = f"The list would be {in_words(math.ceil(days * 24) / 24)} old." if is_old else ""
    is_clear = is_misnamed or days > end.longest_pause_days
    yield Measure("worklist_current", int(is_old), 1, detail, advisory=not is_clear)
    yield Measure("worklist_strays", end.strays if shortlist.is_now else 0, end.subjects)


def feed_measures(
    feeds: Feeds,
    usual: FeedProfile | None,
    mapping: Source,
    task: Task,
    shortlist: Shortlist | None,
    *,
    needs_outcomes: bool,
) -> Iterator[Measure]:
    usual = usual or FeedProfile(**assumed_feeds(mapping, feeds.silent_days))
    for name, block in mapping.events.items():
        needed = shortlist or needs_outcomes or _chooses_landmarks(name, block, task)
        if needed and not block.input and name in usual.shares:
            is_clear = usual.shares[name] * feeds.subjects >= _EXPECTED_ELSEWHERE
            lacks = name not in feeds.blocks or (is_clear and name not in feeds.holders)
            detail = "It is missing or empty." if lacks else ""
            yield Measure(f"training_table:{name}", int(lacks), 1, detail)
    # A model has learnt to do without a table that had ended in its training data. A list is about
    # the latest visits, so there it must have ended long ago, or a retraining would hide the fault.
    retired = {f for f, days in usual.silent_days.items() if days > (_YEAR if shortlist else 0)}
    for table in (_STAYS, *(n for n in feeds.blocks if shortlist or mapping.events[n].input)):
        own = {f: days for f, days in feeds.silent_days.items() if f.split()[0] == table}
        detail = list_names(f"{feed}: silent for {days:,} days" for feed, days in own.items())
        total = int(table != _STAYS or _STAYS in feeds.holders)
        is_known = bool(own) and own.keys() <= retired
        yield Measure(f"feed_running:{table}", int(bool(own)), total, detail, advisory=is_known)
    if shortlist:
        yield _deaths(feeds, usual)
        yield from _worklist_measures(shortlist)


@frames_stage(version=2)
def feeds(
    rows: Sequence[Frames[Any]], blocks: Sequence[str], until: datetime | None
) -> InMemory[Feeds]:
    if sum(len(read_frame(part, "subjects", "subject_id")) for part in rows) == 1:
        return InMemory({}, Feeds(blocks, 1, {}, {}, 0))  # one subject's rows are no feed
    return InMemory({}, count_feeds(map(partition_tables, rows), blocks, until))
