"""One pass over some records, which gives each landmark a running summary of each of its codes.

A step reads the finished steps before it, and itself. So a partial step is a branch off its record:
it has the same forebears as it would have as the last step of a record of its own.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ehrpipe.indices import Indices, offsets_of, opens_run, run_offsets, spans, stable_order
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.vocabulary import IN_PROGRESS

SECONDS_PER_DAY = 86_400

Numbers = NDArray[Any]
Flags = NDArray[np.bool_]


class Steps:
    """The steps that some landmarks read, numbered from 0. `visit_index` must not fall."""

    def __init__(self, shard: Shard, visit_index: Indices) -> None:
        subject = np.searchsorted(shard.subject_offsets, visit_index, "right") - 1
        last = np.flatnonzero(np.diff(subject, append=-1))
        first = shard.subject_offsets[subject[last]]
        index = spans(first, visit_index[last] + 1 - first)
        self.shard = shard
        self.index = index[~shard.is_partial[index] | np.isin(index, visit_index)]  # in the shard
        self.own = np.searchsorted(self.index, visit_index)  # by landmark
        self.subject = np.searchsorted(shard.subject_offsets, self.index, "right") - 1
        self.first = np.searchsorted(self.subject, self.subject)
        self.is_partial = shard.is_partial[self.index]
        self.tokens = shard.visit_offsets[self.index + 1] - shard.visit_offsets[self.index]

    def before(self, amounts: Numbers) -> Indices:
        """By step, the sum of these whole numbers over the finished steps before it."""
        sums = offsets_of(amounts * ~self.is_partial)
        return np.asarray(sums[:-1] - sums[self.first])

    @cached_property
    def clock(self) -> Indices:
        """Since the record's first step. Seconds add up exactly, so no rounding is shared."""
        gap_days = np.nan_to_num(self.shard.gap_days[self.index]).astype(np.float64)
        gaps = np.rint(gap_days * SECONDS_PER_DAY).astype(np.int64)
        gaps *= self.before(np.ones_like(gaps)) > 0
        return self.before(gaps) + gaps

    @cached_property
    def ends_visit(self) -> Flags:
        return np.asarray(~self.is_partial & (self.shard.visit_kinds[self.index] != IN_PROGRESS))

    @cached_property
    def visit(self) -> Indices:
        """How many visits ended before each step. So the steps of one stay share a number."""
        return self.before(self.ends_visit)


class Chains:
    """Items of steps, such as tokens. A chain is one subject's items with one key, in order.

    Each pair of a landmark and a key so far gets the latest such item. Pairs go by landmark.
    An item of a step that `is_private` is read by that step alone.
    """

    def __init__(self, steps: Steps, step: Indices, key: Numbers, is_private: Flags) -> None:
        self.order = stable_order(key.astype(np.int64))
        self.key, self.step = key[self.order].astype(np.int64), step[self.order]
        item, private = np.arange(len(step)), is_private[self.step]
        opens = opens_run(self.key) | opens_run(steps.subject[self.step])
        chain_start = np.flatnonzero(opens)[np.cumsum(opens) - 1]

        # An item follows the last shared one, or else the one before it in its own private step.
        branches = ~private | opens | opens_run(self.step)
        branch_start = np.maximum.accumulate(item * branches)
        shared_before = offsets_of(~private)
        self.position = shared_before[:-1] - shared_before[chain_start] + item - branch_start
        shared = np.flatnonzero(~private)
        last_shared = np.append(0, shared)[shared_before[:-1]]
        self.previous = np.where(self.position > 0, np.where(branches, last_shared, item - 1), item)

        until = self.step + 1
        record_end = np.searchsorted(steps.subject, steps.subject, "right")
        is_last = np.diff(chain_start[shared], append=-1) != 0
        own_steps = self.step[shared]
        until[shared] = np.where(is_last, record_end[own_steps], np.roll(own_steps, -1))
        landmarks_before = offsets_of(np.bincount(steps.own, minlength=len(steps.index)))
        low, high = landmarks_before[self.step], landmarks_before[until]
        rows, latest = spans(low, high - low), np.repeat(item, high - low)
        by_row = stable_order(rows)
        rows, latest = rows[by_row], latest[by_row]
        if private.any():
            kept = np.roll(opens_run(rows) | opens_run(self.key[latest]), -1)
            rows, latest = rows[kept], latest[kept]
        self.rows, self.latest = rows, latest  # by pair, its landmark and its item

    @cached_property
    def _layers(self) -> list[tuple[Indices, Indices]]:
        """The second item of every chain with the one before it, then the third, and so on."""
        order = stable_order(self.position)
        previous, offsets = self.previous[order], run_offsets(self.position[order])
        return [(order[a:b], previous[a:b]) for a, b in pairwise(offsets[1:].tolist())]

    @cached_property
    def start(self) -> Indices:
        """By item, the first of its chain."""
        return self.running(np.minimum, np.arange(len(self.key)))

    def running(
        self, combine: Callable[..., Numbers], values: Numbers, kept: Numbers | None = None
    ) -> Numbers:
        """Each item combined with the result before it in its chain, of which a share is `kept`.

        Unlike a cumulative sum over all chains, no result depends on another chain's rounding.
        """
        values = values.copy()
        for items, previous in self._layers:
            earlier = values.take(previous, axis=0)
            if kept is not None:
                earlier *= kept.take(items, axis=0)
            values[items] = combine(values.take(items, axis=0), earlier)
        return values
