"""A landmark's record without some of its codes, to see what they add to its risk."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ehrpipe.indices import offsets_of
from ehrpipe.tensors.shards import TOKEN_ARRAYS, TRAIT_ARRAYS, Shard, take_records
from ehrpipe.tensors.vocabulary import EMPTY

_IN_AN_EMPTY_VISIT = {"codes": EMPTY, "values": np.nan, "counts": 1, "elapsed_days": 0}


def history_at(shard: Shard, visit_index: int) -> Shard:
    """One subject, with the visits up to that one."""
    if not 0 <= visit_index < len(shard.gap_days):
        raise IndexError(f"visit_index must lie among the shard's {len(shard.gap_days)} visits")
    subject = np.searchsorted(shard.subject_offsets, [visit_index], side="right") - 1
    return take_records(shard, shard.subject_offsets[subject], np.array([visit_index + 1]))


def without_tokens(record: Shard, removed: NDArray[np.bool_]) -> Shard:
    """A visit that loses all its tokens holds [EMPTY]."""
    kept, starts = ~removed, record.visit_offsets[:-1]
    emptied = starts[~np.logical_or.reduceat(kept, starts)]
    kept[emptied] = True
    arrays = {name: getattr(record, name).copy() for name in TOKEN_ARRAYS if record.holds(name)}
    for name in arrays.keys() & _IN_AN_EMPTY_VISIT.keys():
        arrays[name][emptied] = _IN_AN_EMPTY_VISIT[name]
    arrays = {name: array[kept] for name, array in arrays.items()}
    return replace(record, visit_offsets=offsets_of(kept)[record.visit_offsets], **arrays)


def without_traits(record: Shard, removed: NDArray[np.bool_]) -> Shard:
    arrays = {name: getattr(record, name)[~removed] for name in TRAIT_ARRAYS}
    return replace(record, trait_offsets=offsets_of(~removed)[record.trait_offsets], **arrays)
