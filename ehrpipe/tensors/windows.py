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
from ehrpipe.tensors.shards import INPUTS, Axis, Shard, subjects_of
from ehrpipe.tensors.vocabulary import CLS, UNK

MIN_LENGTH = 4  # half of it holds a CLS token and one code
# The most that a user may set. Attention over one full window of this length takes gigabytes.
MAX_LENGTH = 16_384
MAX_STORED_LENGTH = 1_000_000  # the most that a stored model or run may state
_FEWEST_STEPS = 8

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
    # The tokens that one of `max_length` places holds. A visit takes at least one place, so above 1
    # that length is nearly one of visits, which suits an encoder that pools before it attends.
    tokens_a_place: int = 1

    def __post_init__(self) -> None:
        if not MIN_LENGTH <= self.max_length <= MAX_STORED_LENGTH:
            raise ValueError(
                f"max_length: is {self.max_length:,}. Set it between {MIN_LENGTH} and "
                f"{MAX_LENGTH:,}. A record that is longer is read in several windows."
            )

    @property
    def most_tokens(self) -> int:
        return self.max_length * self.tokens_a_place

    @property
    def visit_cap(self) -> int:
        """The most tokens of one visit, its CLS token included."""
        return self.max_length // 2 * self.tokens_a_place

    @property
    def is_fixed(self) -> bool:
        """Then a batch's length alone decides the shape of every tensor, as compiling wants."""
        return self.few_shapes and self.tokens_a_place > 1

    def padded(self, counts: Indices) -> Indices:
        """The columns that a batch needs for so many places, or visits.

        With `few_shapes`, that is the next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... `max_length`.
        """
        if not self.few_shapes:
            return counts
        counts = np.maximum(counts, _FEWEST_STEPS) if self.is_fixed else counts
        step = 2 ** np.maximum(np.frexp(counts)[1] - 2, 0)
        return np.asarray(np.minimum(-(-counts // step) * step, self.max_length))


@dataclass(frozen=True, eq=False)
class Windows:
    """Window w holds `visits[first_visit[w] : end_visit[w]]`, and then perhaps one partial step.

    Those before first_scored[w] are context. Each visit is scored in exactly one window. A partial
    step has the window that it would have if it were a finished one, so it changes no other.
    """

    rule: WindowRule
    visits: Indices  # the shard's finished visits, and then its partial steps
    first_visit: Indices
    first_scored: Indices
    end_visit: Indices
    partial: Indices  # into `visits`; -1 for none
    subjects: Indices
    lengths: Indices  # real tokens
    costs: Indices  # places, of the rule's `max_length`
    most_traits: int  # of any subject
    cut_tokens: int  # lost to the visit cap, each counted once
    # Slots are the tokens of `visits` after the cap and with any CLS tokens.
    slot_offsets: Indices  # (V + 1,) each visit's first slot
    slot_tokens: NDArray[np.int32]  # each slot's token in the shard; for CLS, the token after it

    def __len__(self) -> int:
        return len(self.lengths)

    def scoring(self, visit_index: NDArray[np.integer[Any]]) -> tuple[Indices, Indices]:
        """The window that scores each of these visits of the shard, and its ID in that window."""
        position = np.argsort(self.visits, kind="stable")[visit_index]
        ends = np.where(self.partial < 0, self.end_visit, self.partial + 1)
        window = np.searchsorted(ends, position, side="right")
        return window, np.minimum(position, self.end_visit[window]) - self.first_visit[window]


def plan_windows(shard: Shard, rule: WindowRule) -> Windows:
    visits = np.argsort(shard.is_partial, kind="stable")
    finished = len(visits) - int(shard.is_partial.sum())
    sizes = np.minimum(np.diff(shard.visit_offsets) + rule.cls, rule.visit_cap)
    places = -(-sizes[visits] // rule.tokens_a_place)
    offsets, room = offsets_of(places[:finished]), rule.max_length
    subject = subjects_of(shard, visits)
    # From here on, visits are counted among the finished ones.
    bounds = np.searchsorted(visits[:finished], shard.subject_offsets)
    before = np.searchsorted(visits[:finished], visits)
    context = room - places if rule.cut_at_landmark else room // 2
    # The window that each visit would open, were it the first not to fit in the one before.
    first = np.maximum(np.searchsorted(offsets, offsets[before] - context), bounds[subject])
    end, partial = before + 1, np.arange(finished, len(visits))
    opening = np.arange(finished)
    if not rule.cut_at_landmark:
        record_end = bounds[1:][subject[:finished]]
        end = np.searchsorted(offsets, offsets[first[:finished]] + room, side="right") - 1
        end = np.minimum(end, record_end)
        opening = _opening_visits(bounds[:-1][np.diff(bounds) > 0], end, record_end)
        later = partial[before[partial] > bounds[subject[partial]]]
        under_way = first[opening[np.searchsorted(opening, before[later]) - 1]]
        fits = offsets[before[later]] - offsets[under_way] + places[later] <= room
        first[later[fits]] = under_way[fits]
    scored = np.concatenate([opening, partial])
    first, end = first[scored], np.concatenate([end[opening], before[partial]])
    is_partial = scored >= finished

    cut = _cut_tokens(shard, rule.visit_cap - rule.cls)
    tokens = np.delete(np.arange(len(shard.codes), dtype=np.int32), cut)
    if rule.cls:
        starts = offsets_of(sizes - 1)[:-1]
        tokens = np.insert(tokens, starts, tokens[starts])
    if len(partial):
        tokens = tokens[spans(offsets_of(sizes)[visits], sizes[visits])]
    slots = offsets_of(sizes[visits])
    return Windows(
        rule=rule,
        visits=visits,
        first_visit=first,
        first_scored=before[scored],
        end_visit=end,
        partial=np.where(is_partial, scored, -1),
        subjects=subject[scored],
        lengths=slots[end] - slots[first] + np.where(is_partial, sizes[visits[scored]], 0),
        costs=offsets[end] - offsets[first] + np.where(is_partial, places[scored], 0),
        most_traits=int(np.diff(shard.trait_offsets).max(initial=0)),
        cut_tokens=len(cut),
        slot_offsets=slots,
        slot_tokens=tokens,
    )


def pad_windows(shard: Shard, windows: Windows, rows: NDArray[np.integer[Any]]) -> PaddedWindows:
    """The tensors of one axis are gathered through one index, so they cannot be cut differently."""
    rule, offsets, subjects = windows.rule, windows.slot_offsets, windows.subjects[rows]
    first, end, partial = windows.first_visit[rows], windows.end_visit[rows], windows.partial[rows]
    counts, lengths = end - first + (partial >= 0), windows.lengths[rows]
    trait_counts = shard.trait_offsets[subjects + 1] - shard.trait_offsets[subjects]
    widths = [int(own.max(initial=0)) for own in (lengths, rule.padded(counts), trait_counts)]
    if rule.few_shapes:
        widths[0] = int(rule.padded(windows.costs[rows]).max(initial=0)) * rule.tokens_a_place
        if rule.is_fixed:
            widths[1:] = widths[0] // rule.tokens_a_place, windows.most_traits
    slots, is_token = _ranges(offsets[first], lengths, widths[0], offsets[end], offsets[partial])
    visits, is_visit = _ranges(first, counts, widths[1], end, partial)
    tokens = windows.slot_tokens.take(slots, mode="clip").astype(np.int64)
    places: dict[Axis, tuple[Indices, NDArray[np.bool_]]] = {
        "token": (tokens, is_token),
        "visit": (windows.visits.take(visits, mode="clip"), is_visit),
        "subject": (subjects, np.ones(len(subjects), dtype=bool)),
        "trait": _ranges(shard.trait_offsets[subjects], trait_counts, widths[2]),
    }
    padded: dict[str, NDArray[Any]] = {
        mask: places[axis][1].view(np.uint8) for axis, mask in MASKS.items()
    }
    for name, declared in INPUTS.items():
        padded |= _gathered(shard, name, *places[declared.axis])
    ids = padded["visit_ids"] - padded["visit_ids"][:, :1]
    if shard.holds("is_partial"):  # the IDs of other landmarks' steps leave no gap
        ids = np.cumsum(np.diff(ids, prepend=0) != 0, axis=1, dtype=ids.dtype)
    padded["visit_ids"] = ids * is_token
    if rule.cls:
        _put_cls(padded, is_token)
    return PaddedWindows(**padded)


def _ranges(
    starts: Indices,
    counts: Indices,
    width: int,
    jump_at: Indices | None = None,
    jump_to: Indices | None = None,
) -> tuple[Indices, NDArray[np.bool_]]:
    """A row of positions from each start on, which may jump once, and which of them are real."""
    steps = np.arange(width)
    positions = starts[:, None] + steps
    if jump_at is not None and jump_to is not None:
        positions += np.where(positions >= jump_at[:, None], (jump_to - jump_at)[:, None], 0)
    return positions, steps < counts[:, None]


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
