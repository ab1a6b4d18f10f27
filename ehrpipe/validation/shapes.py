"""Counts that describe a partition's sequences. They add up over partitions."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.windows import Windows, length_buckets
from ehrpipe.validation.checks import Measure

_TYPICAL_BATCH_TOKENS = 1024

# Each is a list of (value, how often it occurs).
Histograms = dict[str, list[tuple[int, int]]]


def _histogram(values: NDArray[Any]) -> list[tuple[int, int]]:
    levels, counts = np.unique(values, return_counts=True)
    return list(zip(levels.tolist(), counts.tolist(), strict=True))


def histograms(shard: Shard, visits: pl.DataFrame) -> Histograms:
    return {
        "visits_per_subject": _histogram(np.diff(shard.subject_offsets)),
        "tokens_per_visit": _histogram(np.diff(shard.visit_offsets)),
        "tokens_per_subject": _histogram(np.diff(shard.visit_offsets[shard.subject_offsets])),
        # Months are counted from January of the year 0.
        "visits_per_month": _histogram(
            visits.select(pl.col("end").dt.year() * 12 + pl.col("end").dt.month() - 1).to_numpy()
        ),
    }


def sum_histograms(partitions: Iterable[Histograms]) -> dict[str, list[tuple[int, int]]]:
    totals: dict[str, Counter[int]] = {}
    for partition in partitions:
        for name, pairs in partition.items():
            totals.setdefault(name, Counter()).update(dict(pairs))
    return {name: sorted(counts.items()) for name, counts in totals.items()}


def window_rates(shard: Shard, windows: Windows) -> list[Measure]:
    lengths = windows.lengths
    buckets = length_buckets(lengths, _TYPICAL_BATCH_TOKENS)
    slots = sum(len(rows) * int(lengths[rows[0]]) for rows in buckets)
    padding = (slots - int(lengths.sum()), slots) if len(buckets) > 1 else (0, 0)
    return [
        Measure("truncation", windows.cut_tokens, len(shard.codes)),
        Measure("padding", *padding),  # a lone batch says nothing about bucketing
    ]
