"""What the rows of one code in one step come to: the one that counts, and summaries of all.

In a series of partial steps, each step has the rows of the one before it and some more. Summaries
are then carried on from step to step, so that the cost is that of rows plus tokens.
"""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.indices import (
    Indices,
    is_sorted,
    places_in_runs,
    run_offsets,
    running,
    spans,
    stable_order,
)
from ehrpipe.tables.code_enums import sequence_keys
from ehrpipe.tensors.shards import SUMMARIES

Floats = NDArray[np.float64]

# In `recent`, a code's first result in a step weighs exp(-4) times as much as its last.
_RECENT_DECAY = 4.0
_TERMS = 28  # of the series of exp(x), which for x up to that decay leaves an error of 1e-13
_LEAST_SPAN_SECONDS = 1e-6


class CodeRuns(NamedTuple):
    """Events in an order in which each token's rows are one run, sorted by time."""

    rows: pl.DataFrame
    offsets: Indices  # (runs + 1,)
    preferred: Indices  # each run's rows again, so that of any of them the last one counts

    @property
    def chosen(self) -> Indices:
        """By run, the row that gives the token its block, bin and time."""
        return self.preferred[self.offsets[1:] - 1]


def _by_preference(results: pl.DataFrame) -> pl.Series:
    """Which of a code's results in one step names its token. `place` puts them in order of time.

    It is the last one with a value, which is what a clinician would see at discharge. If none has
    a value, it is the first. Where several blocks have the code, only the first block counts.
    """
    place, has_value = pl.col("place"), pl.col("value").is_not_null()
    best_last = [-pl.col("block").cast(pl.Int16), has_value]
    best_last.append(pl.when(has_value).then(place).otherwise(-place))
    return results.select(place.sort_by("token", *best_last)).to_series()


def code_runs(events: pl.DataFrame) -> CodeRuns:
    """The result does not depend on the order of the rows."""
    key = sequence_keys(events, one_block_a_code=True)
    if not is_sorted(key):
        order = stable_order(key)
        events, key = events[order], key[order]
    offsets, preferred = run_offsets(key), np.arange(len(events))
    # Most tokens have one row. Only the others need sorting, and a choice.
    sizes = np.diff(offsets)
    places = spans(offsets[:-1][sizes > 1], sizes[sizes > 1])
    several = events[places].with_columns(place=places, token=key[places])
    several = several.sort("token", "known_at", "value", "known_at_is_date", "block", "place")
    if not is_sorted(moved := several["place"].to_numpy()):
        order = np.arange(len(events))
        order[places] = moved
        events = events[order]
    preferred[places] = _by_preference(several.with_columns(place=places)).to_numpy()
    return CodeRuns(events, offsets, preferred)


class _Pieces:
    """A piece is the rows of one run that become known in one step."""

    def __init__(self, run: Indices, since: Indices, steps: int) -> None:
        key = run * steps + since
        self.order = stable_order(key)
        self.offsets = run_offsets(key[self.order])
        first_rows = self.order[self.offsets[:-1]]
        self.key, self.run, self.since = key[first_rows], run[first_rows], since[first_rows]
        self.place = places_in_runs(self.run)
        self.opening_row = first_rows[np.arange(len(first_rows)) - self.place]  # of its run
        self.rows_so_far = running(np.add, np.diff(self.offsets), self.place)

    def so_far(self, combine: np.ufunc, by_row: NDArray[Any]) -> NDArray[Any]:
        """By piece, over its rows and those of its run's earlier pieces."""
        return running(combine, combine.reduceat(by_row[self.order], self.offsets[:-1]), self.place)

    def spread_to_rows(self, by_piece: NDArray[Any]) -> NDArray[Any]:
        by_row = np.empty(len(self.order), by_piece.dtype)
        by_row[self.order] = np.repeat(by_piece, np.diff(self.offsets))
        return by_row


class Summed(NamedTuple):
    """By token. `chosen` and `latest` are rows of the runs."""

    visit_index: Indices
    chosen: Indices
    latest: Indices
    rows: Indices  # how many
    summaries: NDArray[np.float32] | None  # (SUMMARIES, tokens)


def sum_up(runs: CodeRuns, scores: NDArray[np.float32] | None) -> Summed:
    """A row is in the step `visit_index`, or else in each step from `since` up to `stop`."""
    rows, sizes = runs.rows, np.diff(runs.offsets)
    grows = "since" in rows.columns
    since = rows["since" if grows else "visit_index"].to_numpy().astype(np.int64)
    run, steps = np.repeat(np.arange(len(sizes)), sizes), int(since.max(initial=0)) + 1

    def summaries(at_run: Indices, at_step: Indices) -> NDArray[np.float32] | None:
        if scores is None:
            return None
        scored = np.flatnonzero(~np.isnan(scores))
        pieces = _Pieces(run[scored], since[scored], steps)
        time = rows["known_at"].to_physical().to_numpy()[scored]
        latest = np.searchsorted(pieces.key, at_run * steps + at_step, "right") - 1
        has_score = np.append(pieces.run, -1)[latest] == at_run
        found = np.full((len(SUMMARIES), len(latest)), np.nan, np.float32)
        columns = _summaries(pieces, scores[scored].astype(np.float64), time)
        for summary, name in zip(found, SUMMARIES, strict=True):
            summary[has_score] = columns[name][latest[has_score]]
        return found

    if not grows:
        own = since[runs.offsets[:-1]]
        summed = summaries(np.arange(len(sizes)), own)
        return Summed(own, runs.chosen, runs.offsets[1:] - 1, sizes, summed)
    pieces = _Pieces(run, since, steps)
    is_last = np.roll(pieces.place == 0, -1)
    stop = np.where(is_last, rows["stop"].to_numpy()[pieces.opening_row], np.roll(pieces.since, -1))
    piece = np.repeat(np.arange(len(stop)), stop - pieces.since)
    summed = summaries(pieces.run, pieces.since)
    return Summed(
        visit_index=spans(pieces.since, stop - pieces.since),
        chosen=runs.preferred[pieces.so_far(np.maximum, np.argsort(runs.preferred))][piece],
        latest=pieces.so_far(np.maximum, np.arange(len(rows)))[piece],
        rows=pieces.rows_so_far[piece],
        summaries=None if summed is None else summed[:, piece],
    )


def _summaries(pieces: _Pieces, score: Floats, time: Indices) -> dict[str, Floats]:
    """By piece, of its run so far. A run's rows are in order of time."""
    first, last = (pieces.so_far(end, np.arange(len(score))) for end in (np.minimum, np.maximum))
    # Counted from one of the run's own rows, sums lose no digits, and equal scores have no spread.
    origin = pieces.spread_to_rows(pieces.opening_row)
    excess, seconds = score - score[origin], (time - time[origin]) / 1e6
    mean = pieces.so_far(np.add, excess) / pieces.rows_so_far
    variance = pieces.so_far(np.add, excess**2) / pieces.rows_so_far - mean**2
    decay = _RECENT_DECAY / (seconds[last] - seconds[first]).clip(min=_LEAST_SPAN_SECONDS)
    return {
        "last": score[last],
        "first": score[first],
        "mean": score[pieces.opening_row] + mean,
        "lowest": pieces.so_far(np.minimum, score),
        "highest": pieces.so_far(np.maximum, score),
        "recent": score[pieces.opening_row] + _recent(pieces, excess, seconds, decay),
        "spread": np.sqrt(variance.clip(min=0)),
    }


def _recent(pieces: _Pieces, score: Floats, seconds: Floats, decay: Floats) -> Floats:
    """The mean with the weights exp(decay * seconds).

    The decay changes as a run grows, so no sum of weights can be carried on. Sums of the powers of
    time can, and the weights are a series in those.
    """
    if not pieces.place.any():
        weight = np.exp(pieces.spread_to_rows(decay) * seconds)
        return np.asarray(pieces.so_far(np.add, score * weight) / pieces.so_far(np.add, weight))
    weighted = weights = np.zeros(len(decay))
    power, factor = np.ones(len(score)), np.ones(len(decay))
    for term in range(1, _TERMS + 1):
        weighted = weighted + factor * pieces.so_far(np.add, score * power)
        weights = weights + factor * pieces.so_far(np.add, power)
        power, factor = power * seconds, factor * decay / term
    return weighted / weights
