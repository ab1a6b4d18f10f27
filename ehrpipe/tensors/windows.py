"""Cuts a shard into the windows that the model is given, and pads them.

Which tokens precede a visit in its window depends on the visits up to it alone. Keeping a record's
most recent visits would break that: where a window starts would tell how long the record goes on.
"""

from collections.abc import KeysView
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ehrpipe.indices import Indices, offsets_of, spans
from ehrpipe.tensors.shards import INPUTS, Axis, Shard
from ehrpipe.tensors.vocabulary import CLS, UNK

MIN_LENGTH = 4  # half of it holds a CLS token and one code
# The most that a user may set. Attention over one full window of this length takes gigabytes.
MAX_LENGTH = 16_384
MAX_STORED_LENGTH = 1_000_000  # the most that a stored model or run may state

# Each is 1 for a real row, and 0 for padding. A window's visits are those that its tokens name.
MASKS: dict[Axis, str] = {"token": "attention_mask", "trait": "trait_mask"}


def _tensors_along(axis: Axis) -> tuple[str, ...]:
    own = [(name, array.value_mask) for name, array in INPUTS.items() if array.axis == axis]
    return tuple(filter(None, [MASKS.get(axis), *(name for pair in own for name in pair)]))


# The names of a window's tensors, by what their second dimension counts. Any mask comes first.
TENSORS = {array.axis: _tensors_along(array.axis) for array in INPUTS.values()}

Values = TypeVar("Values")


class Named(Generic[Values]):
    """Arrays or tensors, each reached as an attribute or by its name."""

    def __init__(self, **values: Values) -> None:
        vars(self).update(values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Values: ...

    def __getitem__(self, name: str) -> Values:
        values: Values = vars(self)[name]
        return values

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def keys(self) -> KeysView[str]:
        return vars(self).keys()

    def replace(self, **values: Values) -> Self:
        return type(self)(**vars(self) | values)


class PaddedWindows(Named[NDArray[Any]]):
    """The `TENSORS` of B windows, right-padded with 0.

    Those by token are (B, L), by visit (B, V), by trait (B, R) and by subject (B,). An input with
    columns has one dimension more. Visit IDs count from 0 in each window.
    """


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
    # Slots are the shard's tokens after the cap and with any CLS tokens, so a window is one slice.
    slot_offsets: Indices  # (V + 1,) each visit's first slot
    slot_tokens: NDArray[np.int32]  # each slot's token in the shard; for CLS, the token after it

    def __len__(self) -> int:
        return len(self.lengths)

    def scoring(self, visit_index: NDArray[np.integer[Any]]) -> Indices:
        """The window that scores each of these visits."""
        return np.searchsorted(self.end_visit, visit_index, side="right")


def plan_windows(shard: Shard, rule: WindowRule) -> Windows:
    sizes = np.minimum(np.diff(shard.visit_offsets) + rule.cls, rule.visit_cap)
    offsets = offsets_of(sizes)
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

    cut = _cut_tokens(shard, rule.visit_cap - rule.cls)
    tokens = np.delete(np.arange(len(shard.codes), dtype=np.int32), cut)
    if rule.cls:
        starts = offsets_of(sizes - 1)[:-1]
        tokens = np.insert(tokens, starts, tokens[starts])
    return Windows(
        rule=rule,
        first_visit=first,
        first_scored=first_scored,
        end_visit=end,
        subjects=subject[first_scored],
        lengths=offsets[end] - offsets[first],
        cut_tokens=len(cut),
        slot_offsets=offsets,
        slot_tokens=tokens,
    )


def pad_windows(shard: Shard, windows: Windows, rows: NDArray[np.integer[Any]]) -> PaddedWindows:
    """The tensors of one axis are gathered through one index, so they cannot be cut differently."""
    rule, offsets = windows.rule, windows.slot_offsets
    first, end, subjects = (
        windows.first_visit[rows],
        windows.end_visit[rows],
        windows.subjects[rows],
    )
    slots, is_token = _padded_ranges(offsets[first], offsets[end], rule)
    places: dict[Axis, tuple[Indices, NDArray[np.bool_]]] = {
        "token": (windows.slot_tokens.take(slots, mode="clip").astype(np.int64), is_token),
        "visit": _padded_ranges(first, end, rule),
        "subject": (subjects, np.ones(len(subjects), dtype=bool)),
        "trait": _padded_ranges(shard.trait_offsets[subjects], shard.trait_offsets[subjects + 1]),
    }
    padded: dict[str, NDArray[Any]] = {
        mask: places[axis][1].view(np.uint8) for axis, mask in MASKS.items()
    }
    for name, declared in INPUTS.items():
        padded |= _gathered(shard, name, *places[declared.axis])
    padded["visit_ids"] = (padded["visit_ids"] - padded["visit_ids"][:, :1]) * is_token
    if rule.cls:
        _put_cls(padded, is_token)
    return PaddedWindows(**padded)


def _padded_ranges(
    starts: Indices, ends: Indices, rule: WindowRule | None = None
) -> tuple[Indices, NDArray[np.bool_]]:
    """A row of positions from each start on, and which of them lie before its end."""
    counts = ends - starts
    steps = np.arange((rule.padded(counts) if rule else counts).max(initial=0))
    return starts[:, None] + steps, steps < counts[:, None]


def _gathered(
    shard: Shard, name: str, index: Indices, real: NDArray[np.bool_]
) -> dict[str, NDArray[Any]]:
    """One input's tensor, and its mask of values if it has one."""
    declared, stored = INPUTS[name], getattr(shard, name)
    dtype = np.float32 if stored.dtype.kind == "f" else stored.dtype
    if shard.holds(name):
        tensor, is_filled = stored.take(index, axis=0, mode="clip"), real
        if declared.may_lack_value:
            is_filled = real & ~np.isnan(tensor[..., 0] if declared.columns else tensor)
        tensor[~is_filled] = 0
    else:
        tensor = np.zeros(index.shape + stored.shape[1:], dtype)
        is_filled = np.zeros_like(real) if declared.may_lack_value else real
        if declared.default:
            tensor[is_filled] = declared.default
    mask = {declared.value_mask: is_filled.astype(np.uint8)} if declared.value_mask else {}
    return {name: tensor.astype(dtype, copy=False)} | mask


def _put_cls(padded: dict[str, NDArray[Any]], is_token: NDArray[np.bool_]) -> None:
    """Each visit's first slot is so far a copy of its second. Its optional inputs are reset."""
    is_cls = is_token & (np.diff(padded["visit_ids"], prepend=-1) != 0)
    padded["codes"][is_cls] = CLS
    for name, declared in INPUTS.items():
        if declared.axis == "token" and declared.default is not None:
            padded[name][is_cls] = np.nan_to_num(declared.default)
            if declared.value_mask:
                padded[declared.value_mask][is_cls] = 0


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


def _cut_tokens(shard: Shard, room: int) -> Indices:
    """A visit loses its later blocks first, then its rarest codes."""
    counts = np.diff(shard.visit_offsets)
    starts, counts = shard.visit_offsets[:-1][counts > room], counts[counts > room]
    tokens = spans(starts, counts)
    codes = shard.codes.take(tokens)
    rarity = np.where(codes == UNK, np.iinfo(np.int32).max, codes)
    visit = np.repeat(np.arange(len(starts)), counts)
    order = np.lexsort((rarity, shard.blocks.take(tokens), visit))
    return tokens[order[spans(np.cumsum(counts) - counts + room, counts - room)]]


def length_buckets(
    lengths: Indices, batch_tokens: int, random: np.random.Generator | None = None
) -> list[Indices]:
    """Positions in `lengths`, by batch: windows of like length, so that little is padding.

    A window longer than the budget of slots is a batch by itself. `random` only breaks ties, so
    the number of batches is the same in every epoch.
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
