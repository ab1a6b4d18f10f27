"""What pretraining predicts the time to, and when those things occur in a batch's records."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from ehrpipe.indices import Indices, spans
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.labels import OCCURRED
from ehrpipe.tensors.loader import ShardGroup
from ehrpipe.tensors.shards import SPLITS, Shard, subjects_of
from ehrpipe.tensors.vocabulary import IN_PROGRESS, SPECIAL_CODES, Vocabulary

FEWEST_SUBJECTS = 25  # of `train`
MOST_CODES = 4096
VISIT, DEATH = "[VISIT]//", "[DEATH]"
EDGES_DAYS = (1 / 24, 3 / 24, 0.5, 2, 7, 30, 90, 180, 365, 730, 1825, 3650)


@dataclass(frozen=True)
class Targets:
    codes: tuple[str, ...]  # base codes. A row counts for its code's ancestors too
    kinds: tuple[str, ...]  # of visit
    has_deaths: bool  # enough to learn from
    edges_days: tuple[float, ...]  # of the time bins, from 0. What lies beyond the last is censored

    @property
    def names(self) -> tuple[str, ...]:
        """In the order of the heads' rows."""
        return (*self.codes, *(VISIT + kind for kind in self.kinds), DEATH)

    def known_to(self, vocabulary: Vocabulary) -> "Targets":
        codes = tuple(filter(set(vocabulary.base_codes).__contains__, self.codes))
        kinds = tuple(kind for kind in self.kinds if kind in vocabulary.visit_kinds)
        return Targets(codes, kinds, self.has_deaths, self.edges_days)


def _rows(offsets: Indices, columns: NDArray[np.integer], width: int) -> sparse.csr_array:
    shape = len(offsets) - 1, width
    return sparse.csr_array((np.ones(len(columns), bool), columns, offsets), shape, copy=True)


def _by_step(shard: Shard, vocabulary: Vocabulary) -> sparse.csr_array:
    """(steps, base codes and then kinds of visit) bool."""
    lineage = vocabulary.lineage[vocabulary.base_ids]
    offsets = np.arange(len(lineage) + 1) * lineage.shape[1]
    counts_for = _rows(offsets, lineage.ravel(), len(vocabulary.base_codes))
    codes = _rows(shard.visit_offsets, shard.codes, len(vocabulary)) @ counts_for
    kinds = _rows(
        np.arange(len(shard.gap_days) + 1), shard.visit_kinds, len(vocabulary.visit_kinds)
    )
    return sparse.hstack([codes, kinds], format="csr")


def _by_range(by_step: sparse.csr_array, first: Indices, end: Indices) -> sparse.csr_array:
    """Whether each occurs in each range of steps."""
    offsets = np.append(0, np.cumsum(end - first))
    return _rows(offsets, spans(first, end - first), by_step.shape[0]) @ by_step


def _clock_days(shard: Shard) -> NDArray[np.float64]:
    """Only differences within one subject mean anything."""
    return np.nancumsum(shard.gap_days, dtype=np.float64)


def choose_targets(groups: Iterable[ShardGroup], vocabulary: Vocabulary) -> Targets:
    """From the subjects of `train`. The bins run from a short gap to most records' ends."""
    codes, kinds = vocabulary.base_codes, vocabulary.visit_kinds
    subjects, deaths, gaps, reaches = np.zeros(len(codes) + len(kinds)), 0, [], []
    for group in groups:
        shard, own = group.shard, group.shard.split == SPLITS.index("train")
        first, end = shard.subject_offsets[:-1][own], shard.subject_offsets[1:][own]
        subjects += _by_range(_by_step(shard, vocabulary), first, end).sum(0)
        steps, clock = spans(first, end - first), _clock_days(shard)
        dies = group.event[steps, 0] == OCCURRED
        deaths += len(np.unique(subjects_of(shard, steps[dies])))
        to_last_step = clock[np.repeat(end - 1, end - first)] - clock[steps]
        every = len(steps) // 100_000 + 1
        reaches.append(np.where(dies, group.duration_days[steps, 0], to_last_step)[::every])
        gaps.append(shard.gap_days[steps][::every])
    subjects[: len(SPECIAL_CODES)] = subjects[len(codes) + IN_PROGRESS] = 0
    commonest = np.sort(np.argsort(-subjects[: len(codes)], kind="stable")[:MOST_CODES])

    def edge_at(days: list[NDArray[np.floating]], share: float) -> int:
        known = np.concatenate(days)
        found = np.quantile(known[known > 0], share) if (known > 0).any() else 365
        return min(int(np.searchsorted(EDGES_DAYS, 0.99 * found)), len(EDGES_DAYS) - 1)

    shortest, longest = sorted([edge_at(gaps, 0.1), edge_at(reaches, 0.75)])
    return Targets(
        tuple(codes[code] for code in commonest if subjects[code] >= FEWEST_SUBJECTS),
        tuple(
            k for k, n in zip(kinds, subjects[len(codes) :], strict=True) if n >= FEWEST_SUBJECTS
        ),
        deaths >= FEWEST_SUBJECTS,
        (0, *EDGES_DAYS[shortest : longest + 1]),
    )


class Future(NamedTuple):
    """B windows of V steps, and what follows each step.

    A subject has few of all the targets. Only those U have columns here, so a batch's size does not
    follow the vocabulary's.
    """

    inputs: Inputs
    followed_days: Tensor  # (B, V); 0 for a step that is context or padding
    dies: Tensor  # (B, V) bool, at the end of that time
    targets: Tensor  # (B, U) into `Targets.names`; -1 for padding
    occurs: Tensor  # (B, V, U) bool
    before: Tensor  # (B, U) bool: it occurred before the window
    after_days: Tensor  # (B, U) from the window's first step to the first time after it, or inf


class Futures:
    """Builds batches. It remembers the occurrences of the one group that a loader holds."""

    def __init__(self, targets: Targets, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._reach_days = vocabulary, targets.edges_days[-1]
        names = (*vocabulary.base_codes, *(VISIT + kind for kind in vocabulary.visit_kinds))
        column = {name: number for number, name in enumerate(names)}
        self._columns = np.array([column[name] for name in targets.names[:-1]], np.int64)
        self._shard: Shard | None = None

    def _hold(self, shard: Shard) -> None:
        self._shard, self._clock = shard, _clock_days(shard)
        self._by_step = _by_step(shard, self._vocabulary)[:, self._columns]
        offsets = shard.subject_offsets
        by_subject = _by_range(self._by_step, offsets[:-1], offsets[1:])
        self._most = int(np.diff(by_subject.indptr).max(initial=1))

    def __call__(self, group: ShardGroup, rows: Indices) -> Future:
        if group.shard is not self._shard:
            self._hold(group.shard)
        batch, windows = group.batch(rows), group.windows
        shape, rows = batch.gap_days.shape, rows[rows >= 0]
        scored = batch.label_index >= 0
        at = batch.landmark_rows[scored], batch.landmark_visits[scored]
        followed = torch.zeros(shape).index_put(at, batch.duration_days[scored])
        dies = torch.zeros(shape, dtype=torch.bool).index_put(at, batch.event[scored] == OCCURRED)

        # Every occurrence in these windows' whole records, in order of window and step.
        offsets, subjects = group.shard.subject_offsets, windows.subjects[rows]
        counts = offsets[subjects + 1] - offsets[subjects]
        steps = spans(offsets[subjects], counts)
        found = self._by_step[steps].tocoo()
        window, step = np.repeat(np.arange(len(rows)), counts)[found.row], steps[found.row]
        pairs, pair = np.unique(window * len(self._columns) + found.col, return_inverse=True)
        column = pair - np.searchsorted(pairs, np.arange(len(rows)) * len(self._columns))[window]
        first, end = windows.first_visit[rows][window], windows.end_visit[rows][window]

        width = int(column.max(initial=0)) + 1
        if windows.rule.is_fixed:
            width = 1 << (self._most - 1).bit_length()
        targets, before = np.full((shape[0], width), -1), np.zeros((shape[0], width), bool)
        occurs, after = np.zeros((*shape, width), bool), np.full(before.shape, np.inf, np.float32)
        early, late = step < first, step >= end
        inside = ~early & ~late
        targets[window, column] = found.col
        before[window[early], column[early]] = True
        occurs[window[inside], (step - first)[inside], column[inside]] = True
        days = (self._clock[step[late]] - self._clock[first[late]]).astype(np.float32)
        np.minimum.at(after, (window[late], column[late]), days)
        return Future(
            batch.inputs,
            followed.clamp(max=self._reach_days),
            dies & (followed <= self._reach_days),
            *map(torch.from_numpy, (targets, occurs, before, after)),
        )
