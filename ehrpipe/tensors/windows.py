"""Cuts a shard into the windows that the model is given, and pads them.

Which tokens precede a visit in its window depends on the visits up to it alone. Keeping a record's
most recent visits would break that: where a window starts would tell how long the record goes on.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.vocabulary import CLS, UNK

Indices = NDArray[np.int64]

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
    )


def pad_windows(shard: Shard, windows: Windows, rows: NDArray[np.integer[Any]]) -> PaddedWindows:
    """All the tensors are gathered through one index, so they cannot be cut differently."""
    first_visit = windows.first_visit[rows]
    visit_counts = windows.end_visit[rows] - first_visit
    visits = spans(first_visit, visit_counts)
    tokens, offsets = _token_index(shard, visits, windows.rule)

    codes = shard.codes.take(tokens)
    if windows.rule.cls:
        codes[offsets[:-1]] = CLS
    ends = offsets[np.cumsum(visit_counts)]
    lengths = np.diff(ends, prepend=0)
    visit_ids = shard.visit_ids.take(tokens)
    visit_ids -= np.repeat(visit_ids[ends - lengths], lengths)

    real = _prefix_mask(lengths)
    return PaddedWindows(
        codes=_spread(codes, real),
        ages=_spread(shard.ages.take(tokens), real),
        visit_ids=_spread(visit_ids, real),
        attention_mask=real.view(np.uint8),
        gap_days=_spread(shard.gap_days.take(visits), _prefix_mask(visit_counts)),
        sex=shard.sex[windows.subjects[rows]],
    )


def spans(starts: Indices, counts: Indices) -> Indices:
    """The ranges from starts[i] to starts[i] + counts[i], laid end to end."""
    index = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    index += np.arange(len(index))
    return index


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


def _token_index(shard: Shard, visits: Indices, rule: WindowRule) -> tuple[Indices, Indices]:
    """The shard's token for each slot of these visits, and the offsets of the visits' slots.

    A CLS slot points at its visit's first token, whose age and visit ID it shares.
    """
    starts = shard.visit_offsets[visits]
    counts = shard.visit_offsets[visits + 1] - starts
    room = rule.visit_cap - rule.cls
    sizes = np.minimum(counts, room) + rule.cls
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    tokens = spans(starts - rule.cls, sizes)
    if rule.cls:
        tokens[offsets[:-1]] = starts
    capped = np.flatnonzero(counts > room)
    if len(capped):
        slots = offsets[capped, None] + rule.cls + np.arange(room)
        tokens[slots] = _kept_tokens(shard, starts[capped], counts[capped], room)
    return tokens, offsets


def _kept_tokens(shard: Shard, starts: Indices, counts: Indices, room: int) -> Indices:
    """(visits, room), in sequence order. Later blocks are cut first, then the rarest codes."""
    tokens = spans(starts, counts)
    codes = shard.codes.take(tokens)
    rarity = np.where(codes == UNK, np.iinfo(np.int32).max, codes)
    # Bits of the sort key: 31 of rarity, 8 of block, the rest of visit.
    visit = np.repeat(np.arange(len(starts)), counts)
    key = (visit << 8 | shard.blocks.take(tokens)) << 31 | rarity
    best = (np.cumsum(counts) - counts)[:, None] + np.arange(room)
    return np.sort(tokens[np.argsort(key, kind="stable")[best]], axis=1)


def _prefix_mask(counts: Indices) -> NDArray[np.bool_]:
    return np.arange(counts.max(initial=0), dtype=np.int32) < counts.astype(np.int32)[:, None]


def _spread(values: NDArray[Any], real: NDArray[np.bool_]) -> NDArray[Any]:
    padded = np.zeros(real.shape, dtype=values.dtype)
    padded[real] = values
    return padded
