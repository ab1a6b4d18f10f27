"""Copies of one visit's window, each without one code, to see what that code adds to the risk."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ehrpipe.tensors.shards import Shard, join_shards
from ehrpipe.tensors.vocabulary import CLS, EMPTY
from ehrpipe.tensors.windows import WindowRule, pad_windows, plan_windows


def seen_at(shard: Shard, visit_index: int, rule: WindowRule) -> Shard:
    """What the model sees when it scores that visit, as a subject who fits in one window."""
    windows = plan_windows(shard, rule)
    row = windows.scoring(np.array([visit_index]))
    padded = pad_windows(shard, windows, row)
    visits = visit_index - int(windows.first_visit[row[0]]) + 1
    seen = (padded.visit_ids[0] < visits) & (padded.codes[0] != CLS)
    visit_ids = padded.visit_ids[0, seen]
    return Shard(
        codes=padded.codes[0, seen],
        ages=padded.ages[0, seen],
        visit_ids=visit_ids,
        blocks=np.zeros(len(visit_ids), dtype=np.uint8),
        visit_offsets=np.searchsorted(visit_ids, np.arange(visits + 1)),
        subject_offsets=np.array([0, visits]),
        gap_days=padded.gap_days[0, :visits],
        sex=padded.sex,
        split=np.zeros(1, dtype=np.uint8),
    )


def with_each_removed(record: Shard, codes: NDArray[np.int32]) -> Shard:
    """The record as it is, and then a subject for each code, who lacks that code."""
    return join_shards([record, *(_without(record, code) for code in codes)])


def _without(record: Shard, code: int) -> Shard:
    kept = record.codes != code
    starts = record.visit_offsets[:-1]
    emptied = starts[~np.logical_or.reduceat(kept, starts)]
    codes = record.codes.copy()
    codes[emptied], kept[emptied] = EMPTY, True
    return replace(
        record,
        codes=codes[kept],
        ages=record.ages[kept],
        visit_ids=record.visit_ids[kept],
        blocks=record.blocks[kept],
        visit_offsets=np.append(0, np.cumsum(kept))[record.visit_offsets],
    )
