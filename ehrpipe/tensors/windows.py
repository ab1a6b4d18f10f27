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
from ehrpipe.tensors.shards import SUMMARIES, VISIT_ARRAYS, Shard
from ehrpipe.tensors.vocabulary import CLS, UNK

MIN_LENGTH = 4  # half of it holds a CLS token and one code
# Attention over one full window of this length already takes gigabytes.
MAX_LENGTH = 16_384
MAX_STORED_LENGTH = 1_000_000  # format 1 had no limit, and its folders must still open


@dataclass(frozen=True)
class WindowRule:
    max_length: int
    cls: bool = False  # each visit starts with a CLS token
    cut_at_landmark: bool = False  # one window per visit, ending with it: for full attention
    few_shapes: bool = False  # batches are padded to a few sizes: for a GPU

    def __post_init__(self) -> None:
        if not MIN_LENGTH <= self.max_length <= MAX_STORED_LENGTH:
            raise ValueError(
                f"max_length: is {self.max_length:,}. Set it between {MIN_LENGTH} and "
                f"{MAX_LENGTH:,}. A record that is longer is read in several windows."
            )

    @property
    def visit_cap(self) -> int:
        """The most tokens of one visit, its CLS token included."""
        return self.max_length // 2

    def padded(self, counts: Indices) -> Indices:
        """The columns that a batch needs for so many tokens, or visits.

        With `few_shapes`, that is the next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... `max_length`.
        """
        if not self.few_shapes:
            return counts
        step = 2 ** np.maximum(np.frexp(counts)[1] - 2, 0)
        return np.asarray(np.minimum(-(-counts // step) * step, self.max_length))


@dataclass(frozen=True, eq=False)
class Slots:
    """A shard's tokens after the cap and with any CLS tokens, so that each window is one slice.

    Row i of an array is a view of what follows slot i, which makes a batch a gather of rows.
    """

    offsets: Indices  # (V + 1,) each visit's first slot
    codes: NDArray[np.int32]  # (slots + 1, max_length)
    ages: NDArray[np.uint8]
    visit_ids: NDArray[np.int32]
    # The slot's token in the shard, or -1 for a CLS token. None if no other array needs it.
    tokens: NDArray[np.int32] | None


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
    """B windows, right-padded with 0 to the longest (L tokens) and to the most visits (V)
    and traits (R). `Batch` says what each array holds."""

    codes: NDArray[np.int32]  # (B, L)
    ages: NDArray[np.uint8]  # (B, L)
    visit_ids: NDArray[np.int32]  # (B, L) from 0 in each window
    attention_mask: NDArray[np.uint8]  # (B, L) 1 for a real token
    gap_days: NDArray[np.float32]  # (B, V)
    sex: NDArray[np.uint8]  # (B,)
    values: NDArray[np.float32]  # (B, L, SUMMARIES)
    value_mask: NDArray[np.uint8]  # (B, L)
    counts: NDArray[np.uint16]  # (B, L)
    elapsed_days: NDArray[np.float32]  # (B, L)
    stay_days: NDArray[np.float32]  # (B, V)
    visit_kinds: NDArray[np.uint16]  # (B, V)
    trait_codes: NDArray[np.int32]  # (B, R)
    trait_values: NDArray[np.float32]  # (B, R)
    trait_mask: NDArray[np.uint8]  # (B, R)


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
    lengths = slots.offsets[end] - starts
    length, visits = (int(windows.rule.padded(n).max(initial=0)) for n in (lengths, end - first))
    real = _prefix_mask(lengths, length)
    index = (starts, slice(real.shape[1]))
    codes, ages, visit_ids = slots.codes[index], slots.ages[index], slots.visit_ids[index]
    visit_ids -= visit_ids[:, :1].copy()
    for array in (codes, ages, visit_ids):
        array *= real
    subjects = windows.subjects[rows]
    traits = shard.trait_offsets[subjects], shard.trait_offsets[subjects + 1]
    return PaddedWindows(
        codes=codes,
        ages=ages,
        visit_ids=visit_ids,
        attention_mask=real.view(np.uint8),
        sex=shard.sex[subjects],
        **_results(shard, None if slots.tokens is None else slots.tokens[index], real),
        **{name: _padded_ranges(getattr(shard, name), first, end, visits) for name in VISIT_ARRAYS},
        trait_codes=_padded_ranges(shard.trait_codes, *traits),
        trait_values=np.nan_to_num(_padded_ranges(shard.trait_values, *traits)),
        trait_mask=_prefix_mask(traits[1] - traits[0]).view(np.uint8),
    )


def _results(
    shard: Shard, tokens: NDArray[np.int32] | None, real: NDArray[np.bool_]
) -> dict[str, NDArray[Any]]:
    """What each slot's rows came to. A CLS token counts as one row with no value."""
    arrays: dict[str, NDArray[Any]] = {
        "values": np.zeros((*real.shape, len(SUMMARIES)), np.float32),
        "value_mask": np.zeros(real.shape, np.uint8),
        "counts": real.astype(np.uint16),
        "elapsed_days": np.zeros(real.shape, np.float32),
    }
    if tokens is not None:
        coded = real & (tokens >= 0)
        for name in filter(shard.holds, ("counts", "elapsed_days")):
            np.copyto(arrays[name], getattr(shard, name).take(tokens), where=coded)
        if shard.holds("values"):
            values = shard.values.take(tokens, axis=0)
            valued = coded & ~np.isnan(values[..., 0])
            values[~valued] = 0
            arrays["values"][:] = values
            arrays["value_mask"] = valued.view(np.uint8)
    return arrays


def _padded_ranges(
    array: NDArray[Any], starts: Indices, ends: Indices, columns: int = 0
) -> NDArray[Any]:
    real = _prefix_mask(ends - starts, columns)
    padded = np.zeros(real.shape, array.dtype)
    padded[real] = array[spans(starts, ends - starts)]
    return padded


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
    tokens = None
    if any(map(shard.holds, ("values", "counts", "elapsed_days"))):
        tokens = np.delete(np.arange(len(shard.codes), dtype=np.int32), cut)
    if rule.cls:
        firsts = offsets[:-1]
        tokens = None if tokens is None else np.insert(tokens, firsts, -1)
        codes = np.insert(codes, firsts, CLS)
        ages, visit_ids = (np.insert(array, firsts, array[firsts]) for array in (ages, visit_ids))
        offsets = offsets + np.arange(len(offsets))

    def onward(array: NDArray[Any]) -> NDArray[Any]:
        return sliding_window_view(np.pad(array, (0, rule.max_length)), rule.max_length)

    token_slots = None if tokens is None else onward(tokens)
    return Slots(offsets, onward(codes), onward(ages), onward(visit_ids), token_slots)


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


def _prefix_mask(counts: Indices, columns: int = 0) -> NDArray[np.bool_]:
    """At least `columns` wide."""
    return np.arange(counts.max(initial=columns), dtype=np.int32) < counts.astype(np.int32)[:, None]


def length_buckets(
    lengths: Indices, batch_tokens: int, random: np.random.Generator | None = None
) -> list[Indices]:
    """Positions in `lengths`, by batch. A window longer than the budget is a batch by itself.

    `random` only breaks ties, so the number of batches is the same in every epoch.
    """
    order = np.arange(len(lengths)) if random is None else random.permutation(len(lengths))
    order = order[np.argsort(-lengths[order], kind="stable")]
    buckets = []
    start = 0
    while start < len(order):
        size = max(batch_tokens // int(lengths[order[start]]), 1)
        buckets.append(order[start : start + size])
        start += size
    return buckets
