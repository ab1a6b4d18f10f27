"""Batches of one split, for ehrpipe's trainer or anyone's own."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from ehrpipe.errors import UsageError
from ehrpipe.indices import Indices
from ehrpipe.tensors.batch import Batch
from ehrpipe.tensors.groups import ShardGroup, ShardGroups
from ehrpipe.tensors.labels import Prepared
from ehrpipe.tensors.windows import WindowRule, length_buckets

BATCH_TOKENS = 4096

Item = TypeVar("Item")


def batches(
    prepared: Prepared,
    split: str,
    rule: WindowRule,
    *,
    batch_size: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
) -> "Loader[Batch]":
    """Every window of the split, also those that score no landmark.

    A batch holds up to `batch_size` windows of any length or, by default, windows of like length
    in `BATCH_TOKENS` slots. With `shuffle`, each pass has a new order, which follows from `seed`.
    """
    if batch_size is not None and batch_size < 1:
        raise UsageError(f"batch_size: is {batch_size}. Set it to 1 or more.")
    groups = ShardGroups(prepared, split, rule)
    return Loader(groups, ShardGroup.batch, batch_size=batch_size, seed=seed if shuffle else None)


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
        self._batch_tokens = batch_tokens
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
        buckets = length_buckets(lengths, self._batch_tokens, random)
        if random is not None:
            buckets = [buckets[i] for i in random.permutation(len(buckets))]
        return [group.rows[bucket] for bucket in buckets]
