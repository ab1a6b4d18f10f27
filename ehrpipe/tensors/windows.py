"""Cuts a shard into the windows that the model is given, and pads them.

Which tokens precede a visit in its window depends on the visits up to it alone. Keeping a record's
most recent visits would break that: where a window starts would tell how long the record goes on.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ehrpipe.indices import Indices, spans
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.vocabulary import CLS, UNK

MIN_LENGTH = 4  # half of it holds a CLS token and one code


@dataclass(frozen=True)
class WindowRule:
    max_length: int
    cls: bool = False  # each visit starts with a CLS token
    cut_at_landmark: bool = False  # one window per visit, ending with it: for full attention

    def __post_init__(self) -> None:
        if self.max_length < MIN_LENGTH:
            raise ValueError(f"max_length: must be at least {MIN_LENGTH}")

    @property
    def visit_cap(self) -> int:
        """The most tokens of one visit, its CLS token included."""
        return self.max_length // 2


@dataclass(frozen=True, eq=False)
class Slots:
    """A shard's tokens after the cap and with any CLS tokens, so that each window is one slice.

    Row i of an array is a view of what follows slot i, which makes a batch a gather of rows.
    """

    offsets: Indices  # (V + 1,) each visit's first slot
    codes: NDArray[np.int32]  # (slots + 1, max_length)
    ages: NDArray[np.uint8]
    visit_ids: NDArray[np.int32]
    gap_days: NDArray[np.float32]  # (V + 1, max_length), by visit


@dataclass(frozen=True, eq=False)
class Windows:
    """Window w holds visits first_visit[w] to end_visit[w] - 1 of the shard.

    Those before first_scored[w] are context. Each visit is scored in exactly one window, and
    windows are in the order of the visits they score.
    """

    rule: WindowRule
    first_visit: Indices
    first_scored: Indices
    end_visit: Indices
    subjects: Indices
    lengths: Indices  # real tokens
    cut_tokens: int  # lost to the visit cap, each counted once
    slots: Slots

    def __len__(self) -> int:
        return len(self.lengths)

    def scoring(self, visit_index: NDArray[np.integer[Any]]) -> Indices:
        """The window that scores each of these visits."""
        return np.searchsorted(self.end_visit, visit_index, side="right")


@dataclass(frozen=True, eq=False)
class PaddedWindows:
    """B windows, right-padded with 0 to the longest (L tokens) and to the most visits (V)."""

    codes: NDArray[np.int32]  # (B, L)
    ages: NDArray[np.uint8]  # (B, L)
    visit_ids: NDArray[np.int32]  # (B, L) from 0 in each window
    attention_mask: NDArray[np.uint8]  # (B, L) 1 for a real token
    gap_days: NDArray[np.float32]  # (B, V)
    sex: NDArray[np.uint8]  # (B,)


def plan_windows(shard: Shard, rule: WindowRule) -> Windows:
    uncapped = np.diff(shard.visit_offsets) + rule.cls
    sizes = np.minimum(uncapped, rule.visit_cap)
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    subject = np.repeat(np.arange(len(shard.subject_offsets) - 1), np.diff(shard.subject_offsets))
    record_start = shard.subject_offsets[:-1][subject]

    if rule.cut_at_landmark:
        first_scored = np.arange(len(sizes))
        end = first_scored + 1
        first = np.maximum(np.searchsorted(offsets, offsets[1:] - rule.max_length), record_start)
    else:
        # The window that each visit would open, were it the first not to fit in the one before.
        record_end = shard.subject_offsets[1:][subject]
        first = np.maximum(np.searchsorted(offsets, offsets[:-1] - rule.visit_cap), record_start)
        end = np.searchsorted(offsets, offsets[first] + rule.max_length, side="right") - 1
        end = np.minimum(end, record_end)
        first_scored = _opening_visits(shard.subject_offsets[:-1], end, record_end)
        first, end = first[first_scored], end[first_scored]

    return Windows(
        rule=rule,
        first_visit=first,
        first_scored=first_scored,
        end_visit=end,
        subjects=subject[first_scored],
        lengths=offsets[end] - offsets[first],
        cut_tokens=int((uncapped - sizes).sum()),
        slots=_lay_out(shard, rule),
    )


def pad_windows(shard: Shard, windows: Windows, rows: NDArray[np.integer[Any]]) -> PaddedWindows:
    """All the tensors are gathered through one index, so they cannot be cut differently."""
    slots, first, end = windows.slots, windows.first_visit[rows], windows.end_visit[rows]
    starts = slots.offsets[first]
    real, real_visits = _prefix_mask(slots.offsets[end] - starts), _prefix_mask(end - first)
    index = (starts, slice(real.shape[1]))
    codes, ages, visit_ids = slots.codes[index], slots.ages[index], slots.visit_ids[index]
    visit_ids -= visit_ids[:, :1].copy()
    for array in (codes, ages, visit_ids):
        array *= real
    return PaddedWindows(
        codes=codes,
        ages=ages,
        visit_ids=visit_ids,
        attention_mask=real.view(np.uint8),
        gap_days=np.where(real_visits, slots.gap_days[first, : real_visits.shape[1]], 0),
        sex=shard.sex[windows.subjects[rows]],
    )


def _opening_visits(record_starts: Indices, end: Indices, record_end: Indices) -> Indices:
    """Follows every record at once from window to window."""
    opens = np.zeros(len(end), dtype=bool)
    successor = np.where(end < record_end, end, -1)
    visits = record_starts
    while len(visits):
        opens[visits] = True
        visits = successor[visits]
        visits = visits[visits >= 0]
    return np.flatnonzero(opens)


def _lay_out(shard: Shard, rule: WindowRule) -> Slots:
    cut = _cut_tokens(shard, rule.visit_cap - rule.cls)
    offsets = shard.visit_offsets - np.searchsorted(cut, shard.visit_offsets)
    codes, ages, visit_ids = (np.delete(a, cut) for a in (shard.codes, shard.ages, shard.visit_ids))
    if rule.cls:
        firsts = offsets[:-1]
        codes = np.insert(codes, firsts, CLS)
        ages, visit_ids = (np.insert(array, firsts, array[firsts]) for array in (ages, visit_ids))
        offsets = offsets + np.arange(len(offsets))

    def onward(array: NDArray[Any]) -> NDArray[Any]:
        return sliding_window_view(np.pad(array, (0, rule.max_length)), rule.max_length)

    return Slots(offsets, *map(onward, (codes, ages, visit_ids, shard.gap_days)))


def _cut_tokens(shard: Shard, room: int) -> Indices:
    """In sequence order. A visit loses its later blocks first, then its rarest codes."""
    counts = np.diff(shard.visit_offsets)
    starts, counts = shard.visit_offsets[:-1][counts > room], counts[counts > room]
    tokens = spans(starts, counts)
    codes = shard.codes.take(tokens)
    rarity = np.where(codes == UNK, np.iinfo(np.int32).max, codes)
    # Bits of the sort key: 31 of rarity, 8 of block, the rest of visit.
    visit = np.repeat(np.arange(len(starts)), counts)
    key = (visit << 8 | shard.blocks.take(tokens)) << 31 | rarity
    worst = spans(np.cumsum(counts) - counts + room, counts - room)
    return np.sort(tokens[np.argsort(key, kind="stable")[worst]])


def _prefix_mask(counts: Indices) -> NDArray[np.bool_]:
    return np.arange(counts.max(initial=0), dtype=np.int32) < counts.astype(np.int32)[:, None]
