"""Batches of one split, for ehrpipe's trainer or anyone's own.

A few shards are held in memory at a time, as a group, with their labels and windows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ehrpipe.errors import UsageError
from ehrpipe.indices import Indices, offsets_of, spans, stable_order
from ehrpipe.tensors.batch import Batch, Inputs, KeyedBatch
from ehrpipe.tensors.labels import (
    NOT_AT_RISK,
    LabelKeys,
    Prepared,
    count_labels,
    in_splits,
    integers,
    is_split_by_date,
    read_labels,
    read_outcomes,
)
from ehrpipe.tensors.shards import (
    SPLITS,
    Shard,
    count_tokens,
    join_shards,
    read_shard,
    records_until,
    subjects_of,
)
from ehrpipe.tensors.windows import WindowRule, Windows, length_buckets, pad_windows, plan_windows

BATCH_TOKENS = 4096
# About 40 MB. Subjects fall into shards by a hash, so a group is a random sample of them.
GROUP_TOKENS = 4_000_000

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class ShardGroup:
    shard: Shard
    windows: Windows  # of every split
    rows: Indices  # the windows to serve
    label_offsets: Indices  # (windows + 1,) window w scores the labels from [w] to [w + 1]
    label_index: Indices  # each label's row in the label files, laid end to end
    visit_index: Indices
    visit_ids: Indices  # each label's, in its window
    duration_days: NDArray[np.float32]  # (labels, outcomes)
    event: Indices  # (labels, outcomes)

    @property
    def lengths(self) -> Indices:
        return self.windows.costs[self.rows]

    def labels_of(self, rows: Indices) -> tuple[Indices, Indices]:
        """The labels that these windows score, and how many each scores."""
        counts = self.label_offsets[rows + 1] - self.label_offsets[rows]
        return spans(self.label_offsets[rows], counts), counts

    def batch(self, rows: Indices) -> Batch:
        return Batch(**self.tensors(rows))

    def tensors(self, rows: Indices) -> dict[str, torch.Tensor]:
        """A row of -1 only fills a batch of fixed shape. So do labels that are at no risk."""
        labels, counts = self.labels_of(rows[rows >= 0])
        inputs = Inputs.of(pad_windows(self.shard, self.windows, np.where(rows < 0, rows[0], rows)))
        spare = inputs.gap_days.numel() - len(labels) if self.windows.rule.is_fixed else 0

        def filled(array: NDArray[Any], value: int = 0) -> torch.Tensor:
            more = np.full((spare, *array.shape[1:]), value, array.dtype)
            return torch.from_numpy(np.concatenate([array, more]))

        duration_days, event = (
            filled(self.duration_days[labels]),
            filled(self.event[labels], NOT_AT_RISK),
        )
        return dict(
            **vars(inputs),
            landmark_rows=filled(np.repeat(np.arange(len(counts)), counts)),
            landmark_visits=filled(self.visit_ids[labels]),
            duration_days=duration_days[:, 0].clone(),
            event=event[:, 0].clone(),
            outcome_duration_days=duration_days,
            outcome_event=event,
            label_index=filled(self.label_index[labels], -1),
        )


class ShardGroups:
    """A split, or several, as a sequence of groups. Only the last one asked for stays in memory."""

    def __init__(
        self,
        prepared: Prepared,
        split: str | tuple[str, ...],
        rule: WindowRule,
        *,
        landmarks_only: bool = False,
    ) -> None:
        splits = split if isinstance(split, tuple) else (split,)
        for name in splits:
            if name not in SPLITS:
                raise UsageError(f'There is no split "{name}". Choose from {", ".join(SPLITS)}.')
        self._prepared = prepared
        self._splits = [SPLITS.index(name) for name in splits]
        self._rule = rule
        self._landmarks_only = landmarks_only
        self._members = _even_groups([count_tokens(folder) for folder in prepared.shards])
        label_counts = [count_labels(path) for path in prepared.labels]
        self._first_labels = np.cumsum([0, *label_counts])
        self._held: dict[int, ShardGroup] = {}

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[ShardGroup]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> ShardGroup:
        if number not in self._held:
            self._held.clear()
            self._held[number] = self._load(self._members[number])
        return self._held[number]

    def _load(self, members: list[int]) -> ShardGroup:
        shards, visits, kept = zip(*map(self._read, members), strict=True)
        first_visits = np.cumsum([0, *(len(shard.gap_days) for shard in shards[:-1])])
        visit_index = np.concatenate([v + n for v, n in zip(visits, first_visits, strict=True)])
        rows = np.flatnonzero(np.concatenate(kept))
        files = [self._prepared.labels[member] for member in members]
        durations, events = read_outcomes(files, len(self._prepared.outcomes))

        shard = join_shards(shards)
        windows = plan_windows(shard, self._rule)
        scoring, visit_ids = windows.scoring(visit_index)
        order = stable_order(scoring)
        rows, label_offsets = rows[order], offsets_of(np.bincount(scoring, minlength=len(windows)))
        served = np.isin(shard.split[windows.subjects], self._splits)
        if self._landmarks_only:
            served &= np.diff(label_offsets) > 0
        return ShardGroup(
            shard,
            windows,
            np.flatnonzero(served),
            label_offsets,
            rows + self._first_labels[members[0]],
            visit_index[order],
            visit_ids[order],
            durations[rows].astype(np.float32),
            events[rows].astype(np.int64),
        )

    def _read(self, member: int) -> tuple[Shard, Indices, NDArray[np.bool_]]:
        """A shard, the visits of the labels that are kept, and which of its labels those are."""
        shard, path = read_shard(self._prepared.shards[member]), self._prepared.labels[member]
        is_by_date = is_split_by_date(path)
        labels = read_labels(path, ["split", "visit_index"] if is_by_date else ["visit_index"])
        visits = integers(labels, "visit_index")
        if is_by_date:
            kept = in_splits(labels, [SPLITS[split] for split in self._splits])
        elif self._landmarks_only:
            kept = np.isin(shard.split[subjects_of(shard, visits)], self._splits)
        else:
            return shard, visits, np.ones(len(visits), dtype=bool)
        # No visit is kept after a record's last landmark in these splits.
        shard, visits = records_until(shard, visits[kept])
        shard = replace(shard, split=np.full_like(shard.split, self._splits[0]))
        return shard, visits, kept


def _even_groups(token_counts: Sequence[int]) -> list[list[int]]:
    """Runs of shards of about equal size: a small last group would fill its buckets badly."""
    total = max(sum(token_counts), 1)
    count = -(-total // GROUP_TOKENS)
    groups: dict[int, list[int]] = {}
    before = 0
    for member, tokens in enumerate(token_counts):
        middle = before + tokens // 2
        groups.setdefault(min(middle * count // total, count - 1), []).append(member)
        before += tokens
    return list(groups.values())


class Loader(Generic[Item]):
    def __init__(
        self,
        groups: ShardGroups,
        build: Callable[[ShardGroup, Indices], Item],  # a batch, from some of a group's windows
        *,
        batch_size: int | None = None,
        batch_tokens: int = BATCH_TOKENS,
        seed: int | None = None,  # None: not shuffled
    ) -> None:
        self._groups = groups
        self._build = build
        self._batch_size = batch_size
        self.batch_tokens = batch_tokens
        self._seed = seed
        self._passes = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        self._passes += 1
        return self.epoch(self._passes - 1)

    def epoch(self, number: int, *, start: int = 0, step: int = 1) -> Iterator[Item]:
        """Batches `start`, `start + step`, ... of that pass. The others are never built."""
        random = None if self._seed is None else np.random.default_rng([self._seed, number])
        count = len(self._groups)
        position = 0
        for index in np.arange(count) if random is None else random.permutation(count):
            group = self._groups[index]
            for rows in self._divide(group, random):
                if position >= start and (position - start) % step == 0:
                    yield self._build(group, rows)
                position += 1
            del group  # or it would stay in memory while the next one loads

    @cached_property
    def _length(self) -> int:
        return sum(len(self._divide(group, None)) for group in self._groups)

    def _divide(self, group: ShardGroup, random: np.random.Generator | None) -> list[Indices]:
        if self._batch_size is not None:
            rows = group.rows if random is None else random.permutation(group.rows)
            return [rows[i : i + self._batch_size] for i in range(0, len(rows), self._batch_size)]
        lengths = group.windows.rule.padded(group.lengths)
        buckets = length_buckets(lengths, self.batch_tokens, random)
        if random is not None:
            buckets = [buckets[i] for i in random.permutation(len(buckets))]
        if not group.windows.rule.is_fixed:
            return [group.rows[bucket] for bucket in buckets]
        spare = (max(self.batch_tokens // lengths[some[0]] - len(some), 0) for some in buckets)
        return [
            np.append(group.rows[some], np.full(count, -1))
            for some, count in zip(buckets, spare, strict=True)
        ]


def batches(
    prepared: Prepared,
    split: str,
    rule: WindowRule,
    *,
    batch_size: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
) -> Loader[KeyedBatch]:
    """Every window of the split, also those that score no landmark.

    A batch holds up to `batch_size` windows of any length or, by default, windows of like length
    in `BATCH_TOKENS` slots. With `shuffle`, each pass has a new order, which follows from `seed`.
    """
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"batch_size: is {batch_size}. Set it to 1 or more.")
    groups = ShardGroups(prepared, split, rule)
    keys = LabelKeys(prepared.labels)

    def build(group: ShardGroup, rows: Indices) -> KeyedBatch:
        return KeyedBatch(keys, **group.tensors(rows))

    return Loader(groups, build, batch_size=batch_size, seed=seed if shuffle else None)
