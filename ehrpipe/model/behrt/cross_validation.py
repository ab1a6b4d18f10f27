"""Which landmarks each of BEHRT's networks learns from, and which judge it.

A large cohort has one network, which learns from `train` and is judged on `tuning`. A small one has
a network for each fold of the two, and stops early by their losses together.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ehrpipe.indices import Indices
from ehrpipe.model.behrt.losses import Share, SurvivalBatch
from ehrpipe.tensors.batch import Batch
from ehrpipe.tensors.folds import ENOUGH_TUNING_CASES, assign_folds, person_hashes, subject_hashes
from ehrpipe.tensors.labels import OCCURRED, Prepared, read_labels
from ehrpipe.tensors.loader import ShardGroup, ShardGroups
from ehrpipe.tensors.shards import SPLITS
from ehrpipe.tensors.windows import WindowRule

# Five networks take four times as long as one. Past this many tokens, that is worth it only where
# `tuning` has very few subjects with an outcome.
SMALL_COHORT_TOKENS = 150_000
VERY_FEW_TUNING_CASES = 50


@dataclass(frozen=True, eq=False)
class Folds:
    count: int  # of networks; network k never learns from fold k
    by_label: Indices  # by row of the label files, laid end to end; -1 in `held_out`

    @property
    def learning_splits(self) -> tuple[str, ...]:
        return ("train",) if self.count == 1 else ("train", "tuning")

    @property
    def judging_splits(self) -> tuple[str, ...]:
        return ("tuning",) if self.count == 1 else ("train", "tuning")

    def learnt(self, label_index: Indices) -> NDArray[np.bool_]:
        """(networks, landmarks) bool"""
        if self.count == 1:
            return np.ones((1, len(label_index)), dtype=bool)
        return np.not_equal(self.by_label[label_index], np.arange(self.count)[:, None])

    def to_learn(self, group: ShardGroup, rows: Indices) -> SurvivalBatch:
        batch = group.batch(rows)
        return _shared(batch, self.learnt(batch.label_index.numpy()))

    def to_judge(self, group: ShardGroup, rows: Indices) -> SurvivalBatch:
        batch = group.batch(rows)
        learnt = self.learnt(batch.label_index.numpy())
        return _shared(batch, learnt if self.count == 1 else ~learnt)


def _shared(batch: Batch, counted: NDArray[np.bool_]) -> SurvivalBatch:
    """`counted`, (networks, landmarks), says which landmarks each network reads."""
    shares = []
    for landmarks in map(np.flatnonzero, counted):
        windows, rows = np.unique(batch.landmark_rows.numpy()[landmarks], return_inverse=True)
        if not len(windows):
            # The network still reads a window, so that each of its weights gets a gradient, of 0.
            windows = np.zeros(1, np.int64)
        shares.append(Share(*map(torch.from_numpy, (windows, landmarks, rows))))
    return SurvivalBatch(batch, tuple(shares))


def plan_folds(prepared: Prepared, rule: WindowRule, wanted: bool | None) -> Folds:
    if wanted is False:
        return Folds(1, np.empty(0, np.int64))
    ids = (read_labels(path, ["subject_id"])["subject_id"] for path in prepared.labels)
    person = person_hashes(prepared.labels, np.concatenate([subject_hashes(each) for each in ids]))
    used, is_tuning, is_case = np.zeros((3, len(person)), dtype=bool)
    tokens = 0
    for group in ShardGroups(prepared, ("train", "tuning"), rule, landmarks_only=True):
        labels, counts = group.labels_of(group.rows)
        splits = group.shard.split[group.windows.subjects[group.rows]].repeat(counts)
        places = group.label_index[labels]
        used[places], is_tuning[places] = True, splits == SPLITS.index("tuning")
        # Any outcome counts, as the loss is that of all together.
        is_case[places] = (group.event[labels] == OCCURRED).any(axis=1)
        tokens += int(group.lengths.sum())
    enough = ENOUGH_TUNING_CASES if tokens <= SMALL_COHORT_TOKENS else VERY_FEW_TUNING_CASES
    if not wanted and len(np.unique(person[is_tuning & is_case])) >= enough:
        return Folds(1, np.empty(0, np.int64))
    no_cases = np.zeros((int(used.sum()), 1), np.int8)  # so that every fold has its turn
    by_label = np.full(len(person), -1)
    by_label[used], count = assign_folds(person[used], is_tuning[used], no_cases)
    return Folds(max(count, 1), by_label)
