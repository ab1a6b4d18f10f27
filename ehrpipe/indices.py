"""Positions in flat arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def spans(starts: Indices, counts: Indices) -> Indices:
    """The ranges from starts[i] to starts[i] + counts[i], laid end to end."""
    index = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    index += np.arange(len(index))
    return index


def offsets_of(counts: NDArray[np.integer[Any] | np.bool_]) -> Indices:
    """Where each of some runs starts when they are laid end to end, and where the last ends."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def opens_run(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether each value differs from the one before it. The first one does."""
    opens = np.ones(len(values), dtype=bool)
    np.not_equal(values[1:], values[:-1], out=opens[1:])
    return opens


def run_offsets(values: NDArray[Any]) -> Indices:
    """Where each run of equal values starts, and where the last one ends."""
    return np.append(np.flatnonzero(opens_run(values)), len(values))


def sorted_pairs(
    first: NDArray[np.integer[Any]], second: NDArray[np.integer[Any]]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Pairs of numbers from 0 to 2**32 - 1, in order. Packed into one word they sort quickly."""
    shift = int(second.max(initial=0)).bit_length()
    is_small = int(first.max(initial=0)).bit_length() + shift <= 32
    packed: NDArray[Any] = first.astype(np.uint32 if is_small else np.uint64)
    packed <<= shift
    packed |= second.astype(packed.dtype, copy=False)
    packed.sort()
    return packed >> shift, np.bitwise_and(packed, (1 << shift) - 1, out=packed)


def is_sorted(key: Indices) -> bool:
    return bool((key[1:] >= key[:-1]).all())


def stable_order(key: Indices) -> Indices:
    """For keys of 0 or more. Sorting with the index packed in is four times as quick as argsort."""
    if is_sorted(key):
        return np.arange(len(key))
    index_bits = len(key).bit_length()
    if int(key.max(initial=0)).bit_length() + index_bits > 63:
        return np.argsort(key, kind="stable")
    packed = key << index_bits
    packed |= np.arange(len(key))
    packed.sort()
    packed &= (1 << index_bits) - 1
    return packed


def places_in_runs(values: NDArray[Any]) -> Indices:
    """Each value's place in its run of equal values, from 0."""
    sizes = np.diff(run_offsets(values))
    return spans(np.zeros_like(sizes), sizes)


def running(combine: np.ufunc, values: NDArray[Any], places: Indices) -> NDArray[Any]:
    """Each value combined with those before it in its run, given their places in their runs.

    The reach doubles in each pass. Unlike a cumulative sum over all runs, the result does not
    depend on other runs, not even in its rounding.
    """
    values, reach = values.copy(), 1
    while len(later := np.flatnonzero(places >= reach)):
        values[later] = combine(values[later], values[later - reach])
        reach *= 2
    return values
