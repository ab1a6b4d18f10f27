"""A subject's history as steps, stored once, and the step that each landmark reads up to.

A finished step is a visit that has ended or, where stays are cut on a grid, the time up to a grid
point. An event joins the first of these to end once it is known. A landmark that is on no step's
end gets a partial step, which holds whatever else it knows, and which nothing else reads.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.cohort.partition import (
    KNOWN,
    LANDMARK,
    VISIBLE_AT,
    PartitionTables,
    holding,
    partition_tables,
    refuse_too_many,
)
from ehrpipe.durations import as_timedelta
from ehrpipe.engine.stage import stage
from ehrpipe.indices import Indices, opens_run, run_offsets, spans
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import STEPS, Frames, InMemory, read_frame
from ehrpipe.tables.code_enums import as_enum, concat_coded, sequence_keys
from ehrpipe.tables.events import RESULT
from ehrpipe.tables.moments import END, EVENT, NEVER, START, age_years, position_in
from ehrpipe.tables.splits import SplitRule
from ehrpipe.tables.tokens import TokenFacts, token_rows
from ehrpipe.tensors.shards import TOP_AGE
from ehrpipe.tensors.vocabulary import Vocabulary

_MICROSECOND = timedelta(microseconds=1)
_EVENT = ("block", "code", *RESULT, KNOWN.name, f"{KNOWN.name}_is_date")
_NO_STEP = -1


@dataclass(frozen=True)
class Grid:
    step_days: float
    open_until: datetime | None  # how far stays that are still open are cut; None if there are none

    @classmethod
    def of(cls, step_days: float, tables: PartitionTables, *reached: Any) -> "Grid":
        """Open stays are cut up to the last visit's end, or the latest time that is `reached`."""
        has_open_stays = tables.stays.select((END.time == NEVER).any()).item()
        times: list[Any] = list(filter(None, (tables.visits["end"].max(), *reached)))
        return cls(step_days, max(times, default=None) if has_open_stays else None)


class _Instants:
    """Some subjects' times, in order of both. A subject is a number here."""

    def __init__(self, owner: Indices, time: pl.Series) -> None:
        self.owner, self.time = owner, time.to_physical().to_numpy()
        # One integer holds both, as ranks: the times themselves would leave no room for the owner.
        self._times = np.unique(self.time)
        self._keys = owner * (len(self._times) + 1) + np.searchsorted(self._times, self.time)

    def count_before(self, owner: Indices, time: pl.Series, *, ties: bool = False) -> Indices:
        """With those of all earlier subjects, so that it is also a position."""
        times = time.to_physical().to_numpy()
        rank = np.searchsorted(self._times, times, "right" if ties else "left")
        return np.searchsorted(self._keys, owner * (len(self._times) + 1) + rank)


@dataclass(frozen=True)
class History:
    """Of one partition. `landmarks` are in order of subject and time."""

    tables: PartitionTables
    grid: Grid | None

    @cached_property
    def _subject_ids(self) -> pl.Enum:
        return pl.Enum(self.tables.subjects["subject_id"].sort())

    def _owners(self, rows: pl.DataFrame) -> Indices:
        return rows["subject_id"].cast(self._subject_ids).to_physical().to_numpy().astype(np.int64)

    @cached_property
    def _stays(self) -> pl.DataFrame:
        """Whether a stay will ever be closed is not known yet, so every stay goes stale alike."""
        until = pl.min_horizontal("end", "stale_at")
        return self.tables.stays.select(
            "subject_id", "start", "end", since=START.latest, until=until
        )

    def _stay_starts(self, landmarks: pl.DataFrame) -> pl.Series:
        return holding(landmarks, self._stays.drop("end"))["start"]

    def _ending_at(self, landmarks: pl.DataFrame) -> pl.DataFrame:
        """A step for each, with the columns of `visits`, during which a stay may go on."""
        births = self.tables.subjects.sort("subject_id")["birth"]
        rows = (
            landmarks.select("subject_id", *LANDMARK.renamed("end"))
            .with_columns(self._stay_starts(landmarks), births.gather(self._owners(landmarks)))
            .with_columns(START.time.fill_null(END.time), age_years=age_years(END.time))
            .with_columns(age=pl.col("age_years").clip(0, TOP_AGE).cast(pl.UInt8))
            .with_columns(is_day_visit=False, is_open=True)
        )
        return rows.drop("birth")

    def _grid_points(self, grid: Grid) -> pl.DataFrame:
        last = pl.col("until") - _MICROSECOND
        if grid.open_until:
            last = last.clip(upper_bound=pl.when(END.time == NEVER).then(grid.open_until))
        step = as_timedelta(grid.step_days) // _MICROSECOND
        lengths = self._stays.select((last - pl.col("since")).dt.total_microseconds())
        counts = (lengths.to_series().to_numpy() // step).clip(min=0)
        refuse_too_many(int(counts.sum()), "steps")
        into = pl.Series(spans(np.ones_like(counts), counts) * step).cast(pl.Duration("us"))
        stays = self._stays.select("subject_id", "since")[np.repeat(np.arange(len(counts)), counts)]
        points = stays.select("subject_id", (pl.col("since") + into).alias(LANDMARK.name))
        points = points.unique(maintain_order=True).sort(pl.all())
        return points.with_columns(prediction_time_is_date=False)

    @cached_property
    def finished(self) -> pl.DataFrame:
        """In sequence order. Those of the grid are `is_open`, and follow a visit that ends then."""
        visits = self.tables.visits.with_columns(is_open=False)
        if self.grid is None:
            return visits
        both = [visits, self._ending_at(self._grid_points(self.grid))]
        return pl.concat(both, how="diagonal").sort("subject_id", "end", maintain_order=True)

    @cached_property
    def _ends(self) -> _Instants:
        return _Instants(self._owners(self.finished), self.finished["end"])

    @cached_property
    def visit_steps(self) -> Indices:
        """By visit, the finished step that ends with it."""
        return np.flatnonzero(~self.finished["is_open"].to_numpy())

    def _placed(self, events: pl.DataFrame) -> pl.DataFrame:
        """These events and the inputs of open stays. Each gets its `owner`, the instant `since`
        which it is known, its finished `step` if it has one, and the instant `until` that ends."""
        visits, index = self.tables.visits, events["visit_index"].to_numpy()
        closed = events.select(_EVENT).hstack(
            visits.select(visit_start="start", visit_end="end")[index]
        )
        withheld = self.tables.withheld.filter("is_input").with_columns(
            *EVENT.renamed(KNOWN.name), visit_end=NEVER
        )
        parts = [closed, withheld.select(closed.columns)] if len(withheld) else [closed]
        if len(withheld):
            parts = [part.cast({"value_text": pl.String, "unit": pl.String}) for part in parts]
        rows = concat_coded(parts).with_columns(KNOWN.renamed("time"))
        rows = rows.select(*_EVENT, since=VISIBLE_AT, until="visit_end")
        owner = np.concatenate([self._owners(visits)[index], self._owners(withheld)])
        step = np.concatenate([self.visit_steps[index], np.full(len(withheld), _NO_STEP)])
        if len(on_grid := np.flatnonzero(self.finished["is_open"].to_numpy())):
            points = _Instants(self._ends.owner[on_grid], self.finished["end"].gather(on_grid))
            following = points.count_before(owner, rows["since"])
            point = following.clip(max=len(on_grid) - 1)
            until = rows["until"].to_physical().to_numpy()
            is_sooner = (points.owner[point] == owner) & (points.time[point] < until)
            is_sooner &= following == point
            step = np.where(is_sooner, on_grid[point], step)
            until = np.where(is_sooner, points.time[point], until)
            rows = rows.with_columns(until=pl.Series(until).cast(rows["until"].dtype))
        return rows.with_columns(owner=owner, step=step)

    def _pending(self, placed: pl.DataFrame, landmarks: pl.DataFrame) -> pl.DataFrame:
        """Those that landmarks know before their step has ended: from row `first` up to `stop`."""
        times = _Instants(self._owners(landmarks), landmarks[LANDMARK.name])
        owner = placed["owner"].to_numpy()
        first, stop = (times.count_before(owner, placed[name]) for name in ("since", "until"))
        return placed.select(_EVENT).with_columns(first=first, stop=stop).filter(first < stop)

    def _knows_more(self, landmarks: pl.DataFrame) -> NDArray[np.bool_]:
        """Whether each of these, all at a visit's end, is in another stay or has events pending."""
        visits = self.tables.visits
        times = _Instants(self._owners(landmarks), landmarks[LANDMARK.name])
        first, stop = (
            times.count_before(self._owners(visits), visits[c]) for c in ("start", "end")
        )
        is_reached = pl.col("visit_index").is_in(np.flatnonzero(first < stop))
        events = self.tables.events.filter(is_reached).collect()
        pending = self._pending(self._placed(events), landmarks)
        begun, over = (np.bincount(pending[c], None, len(landmarks) + 1) for c in ("first", "stop"))
        in_stay = self._stay_starts(landmarks).is_not_null().to_numpy()
        return np.asarray(in_stay | (np.cumsum(begun - over)[:-1] > 0))

    def locate(self, landmarks: pl.DataFrame) -> tuple[Indices, NDArray[np.bool_]]:
        """How many of all finished steps come by each landmark, and whether it knows more."""
        owner, time = self._owners(landmarks), landmarks[LANDMARK.name]
        done = self._ends.count_before(owner, time, ties=True)
        is_partial = done == self._ends.count_before(owner, time)
        at_end = np.flatnonzero(~is_partial)
        at_end = at_end[~self.finished["is_open"].to_numpy()[done[at_end] - 1]]
        if len(at_end):
            is_partial[at_end] = self._knows_more(landmarks[at_end])
        return done, is_partial

    def with_indices(self, landmarks: pl.DataFrame, *, at_visit_ends: bool) -> pl.DataFrame:
        """Adds where each one's step will be in the shard, and whether it `is_partial`.

        Its `visit_id` is the number of steps that it reads before that one.
        """
        if at_visit_ends:
            done = self.visit_steps[landmarks["visit_index"].to_numpy()] + 1
            is_partial = np.zeros(len(landmarks), bool)
        else:
            done, is_partial = self.locate(landmarks)
        owner, last = self._owners(landmarks), done - 1 + is_partial
        in_shard = np.unique(np.concatenate([self._ends.owner, owner]))
        return landmarks.with_columns(
            subject_index=np.searchsorted(in_shard, owner),
            visit_index=done - 1 + np.cumsum(is_partial),
            visit_id=last - np.searchsorted(self._ends.owner, owner),
            is_partial=is_partial,
        )

    def tokens(
        self, events: pl.DataFrame, landmarks: pl.DataFrame | None, vocabulary: Vocabulary
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """All steps in sequence order, and their token rows."""
        steps, placed = self.finished.with_columns(is_partial=False), self._placed(events)
        if self.grid:
            in_steps = placed.filter(pl.col("step") != _NO_STEP)
            events = _without_repeats(in_steps.select(*_EVENT, visit_index="step"))
        if landmarks is None:
            steps = _numbered(steps)
            return steps, token_rows(steps, events, vocabulary)

        done, is_partial = self.locate(landmarks)
        landmarks, done = landmarks.filter(is_partial), done[is_partial]
        partial = self._ending_at(landmarks).with_columns(is_partial=True)
        pending = _growing(self._pending(placed, landmarks), self._owners(landmarks), done)
        # Each partial step follows the last finished step that its landmark knows.
        order = np.insert(np.arange(len(steps)), done, len(steps) + np.arange(len(done)))
        merged = _numbered(pl.concat([steps, partial], how="diagonal")[order])
        parts = []
        for own, rows in ((False, events), (True, pending)):
            some = merged.with_row_index().filter(is_partial=own)
            tokens = token_rows(some, rows, vocabulary)
            parts.append(tokens.with_columns(visit_index=some["index"][tokens["visit_index"]]))
        return merged, concat_coded(parts).sort("visit_index", maintain_order=True)


def _numbered(steps: pl.DataFrame) -> pl.DataFrame:
    return steps.with_columns(
        subject_index=pl.col("subject_id").rle_id().cast(pl.Int32),
        visit_id=position_in("subject_id").cast(pl.Int32),
    )


def _growing(pending: pl.DataFrame, owner: Indices, done: Indices) -> pl.DataFrame:
    """The events of partial steps. Until the next step is finished, these steps only gain events.

    So an event is listed once for such a series, and not for each of its landmarks.
    """
    series = np.cumsum(opens_run(owner) | opens_run(done)) - 1
    starts, first = run_offsets(series), pending["first"].to_numpy()
    counts = series[pending["stop"].to_numpy() - 1] + 1 - series[first]
    refuse_too_many(int(counts.sum()), "events in partial steps")
    own, source = spans(series[first], counts), np.repeat(np.arange(len(pending)), counts)
    rows = pending.select(_EVENT)[source].with_columns(
        visit_index=starts[own], since=np.maximum(first[source], starts[own]), stop=starts[own + 1]
    )
    return _without_repeats(rows.sort("since", maintain_order=True))


def _without_repeats(events: pl.DataFrame) -> pl.DataFrame:
    """Equal results of several visits, or of an open stay, are repeats once they share a step."""
    events = events.with_columns(
        pl.col("visit_index").cast(pl.UInt32), *map(as_enum, events.select("value_text", "unit"))
    )
    key = pl.Series("key", sequence_keys(events, one_block_a_code=True))
    contested = events.with_columns(key).with_row_index().filter(key.is_duplicated())
    ranked = contested.sort("^(since)$", "block", "index")
    repeats = ranked.filter(~pl.struct("key", *_EVENT[2:]).is_first_distinct())["index"]
    return events.filter(pl.repeat(True, len(events), eager=True).scatter(repeats, False))


def tokenise(
    kept: Frames[Any],
    vocabulary: Vocabulary,
    splits: SplitRule,
    grid: Grid | None = None,
    partial: Frames[Any] | None = None,
    shortlisted: Frames[Any] | None = None,
) -> InMemory[TokenFacts]:
    """`partial` are the labels, if any needs a partial step. Without them no task is known here.

    With the labels of a worklist as `shortlisted`, other subjects' events are left out.
    """
    visits, events = read_frame(kept, "visits"), read_frame(kept, "events", without=["occurred_at"])
    if shortlisted:
        listed = read_frame(shortlisted, "labels")["subject_id"].implode()
        events = events.filter(visits["subject_id"].is_in(listed).gather(events["visit_index"]))
    frames = {"subjects": splits.subjects(kept)}
    if grid or partial:
        history = History(partition_tables(kept), grid)
        landmarks = read_frame(partial, "labels") if partial else None
        frames[STEPS], frames["tokens"] = history.tokens(events, landmarks, vocabulary)
    else:
        frames["tokens"] = token_rows(visits, events, vocabulary)
    return InMemory(frames, TokenFacts(len(frames["tokens"])))


@stage(version=5)
def tokens(
    folder: Path,
    kept_rows: Entry[None],
    vocabulary: Entry[Any],
    splits: SplitRule,
    grid: Grid | None = None,
    landmarks: Entry[None] | None = None,
    shortlisted: Entry[None] | None = None,
) -> TokenFacts:
    known = Vocabulary.load(vocabulary.folder)
    return tokenise(kept_rows, known, splits, grid, landmarks, shortlisted).store(folder)
