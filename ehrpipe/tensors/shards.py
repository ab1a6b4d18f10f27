"""A shard: the tokens of some subjects as flat, unpadded arrays. A step is a visit here.

The fields of `Shard` are the one declaration of the model's inputs. The shard's files, the padded
windows, the batches and the lists of tensors that the checks go through all follow from them.
"""

# ruff: noqa: RUF009  (`_declared` and `_offsets` return dataclass fields)

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ehrpipe.errors import DamagedOutputError
from ehrpipe.indices import Indices, offsets_of, spans

SPLITS = ("train", "tuning", "held_out")
SEXES = ("unknown", "female", "male")
TOP_AGE = 90  # also stands for every age above it

# The columns of `Shard.values`: what a code's results within one visit come to, as normal scores.
# `recent` is their mean with the later ones weighing more, and `spread` their standard deviation.
SUMMARIES = ("last", "first", "mean", "lowest", "highest", "recent", "spread")

Axis = Literal["token", "visit", "subject", "trait"]


@dataclass(frozen=True)
class Array:
    """How one of a shard's arrays is stored, and how it reaches the model."""

    axis: Axis  # it has a row for each of these
    dtype: str
    # What it holds where a shard leaves it out; None if it must be there. A default of NaN stands
    # for no value, which a window gives as 0.
    default: float | None = None
    columns: int | None = None  # None for one number a row
    value_mask: str | None = None  # the name of a window's tensor that says which rows have a value
    is_input: bool = True  # False for what only arranges the others
    offsets_into: Axis | None = None  # then it has one row more, for the last one's end

    @property
    def may_lack_value(self) -> bool:
        return self.default is not None and math.isnan(self.default)


def _declared(axis: Axis, dtype: str, **options: Any) -> Any:
    array = Array(axis, dtype, **options)
    if array.default is None:
        return field(metadata={"array": array})
    return field(default_factory=lambda: np.empty(0), metadata={"array": array})


def _offsets(axis: Axis, into: Axis, default: int | None = None) -> Any:
    return _declared(axis, "<i8", default=default, is_input=False, offsets_into=into)


@dataclass(frozen=True, eq=False, kw_only=True)
class Shard:
    """The tokens, visits and traits of some subjects.

    No subject or visit is empty, though a shard may be. An array that is left out reads as its
    default, and takes no memory or disk.
    """

    codes: NDArray[np.int32] = _declared("token", "<i4")
    ages: NDArray[np.uint8] = _declared("token", "u1")  # whole years at the visit's end
    visit_ids: NDArray[np.int32] = _declared("token", "<i4")  # from 0 within a subject
    # Normal scores of the code's results in its visit, by SUMMARIES.
    values: NDArray[np.float16] = _declared(
        "token", "<f2", default=np.nan, columns=len(SUMMARIES), value_mask="value_mask"
    )
    counts: NDArray[np.uint16] = _declared("token", "<u2", default=1)  # of the code's rows
    # From the code's last row to the visit's end.
    elapsed_days: NDArray[np.float16] = _declared("token", "<f2", default=0)

    # Since the previous visit's end; NaN for a first visit.
    gap_days: NDArray[np.float32] = _declared("visit", "<f4")
    # The visit's length; of a stay in progress, its length so far.
    stay_days: NDArray[np.float32] = _declared("visit", "<f4", default=0)
    visit_kinds: NDArray[np.uint16] = _declared("visit", "<u2", default=0)  # into the vocabulary's

    sex: NDArray[np.uint8] = _declared("subject", "u1")  # into SEXES

    trait_codes: NDArray[np.int32] = _declared("trait", "<i4", default=0)  # into Vocabulary.traits
    trait_values: NDArray[np.float32] = _declared("trait", "<f4", default=np.nan)  # normal scores

    # The rank of the token's event block. A capped visit loses the last first.
    blocks: NDArray[np.uint8] = _declared("token", "u1", is_input=False)
    # A partial step is what one landmark knows beyond the finished visits before it. It follows the
    # last of those, its gap counts from there, and no other visit may read it.
    is_partial: NDArray[np.bool_] = _declared("visit", "?", default=0, is_input=False)
    split: NDArray[np.uint8] = _declared("subject", "u1", is_input=False)  # into SPLITS
    visit_offsets: NDArray[np.int64] = _offsets("visit", into="token")
    subject_offsets: NDArray[np.int64] = _offsets("subject", into="visit")
    trait_offsets: NDArray[np.int64] = _offsets("subject", into="trait", default=0)

    def __post_init__(self) -> None:
        rows = {
            "token": len(self.codes),
            "visit": len(self.gap_days),
            "subject": len(self.sex),
            "trait": len(self.trait_codes),
        }
        for name, default in DEFAULTS.items():
            array = ARRAYS[name]
            length = rows[array.axis] + (1 if array.offsets_into else 0)
            shape = (length,) if array.columns is None else (length, array.columns)
            if not self.holds(name):
                filled = np.broadcast_to(np.array(default, array.dtype), shape)
                object.__setattr__(self, name, filled)
            elif getattr(self, name).shape != shape:
                raise ValueError(f"{name}: must have the shape {shape}")

    def holds(self, name: str) -> bool:
        """False for an array that was left out."""
        array = getattr(self, name)
        if name not in DEFAULTS or (array.size and any(array.strides)):
            return True
        return bool(array.size) and not np.array_equal(array.flat[0], DEFAULTS[name], True)


ARRAYS: dict[str, Array] = {each.name: each.metadata["array"] for each in fields(Shard)}
INPUTS = {name: array for name, array in ARRAYS.items() if array.is_input}
DEFAULTS = {name: array.default for name, array in ARRAYS.items() if array.default is not None}


def arrays_along(axis: Axis) -> tuple[str, ...]:
    """Those with exactly one row for each, so not the offsets."""
    return tuple(name for name, a in ARRAYS.items() if a.axis == axis and not a.offsets_into)


TOKEN_ARRAYS, TRAIT_ARRAYS = arrays_along("token"), arrays_along("trait")


def write_shard(shard: Shard, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, declared in ARRAYS.items():
        path = folder / f"{name}.npy"
        if not shard.holds(name):
            path.unlink(missing_ok=True)
            continue
        array = np.ascontiguousarray(getattr(shard, name), dtype=declared.dtype)
        with path.open("wb") as file:
            header = np.lib.format.header_data_from_array_1_0(array)
            np.lib.format.write_array_header_1_0(file, header)
            # np.save would report a full disk without its errno.
            file.write(array.data)


def open_shard(folder: Path) -> Shard:
    """Memory-mapped and read-only. It holds one file open per array for as long as it lives."""
    return _load_shard(folder, mapped=True)


def read_shard(folder: Path) -> Shard:
    """A copy in memory, which holds no file open."""
    return _load_shard(folder, mapped=False)


def count_tokens(folder: Path) -> int:
    return len(_load(folder, "codes", mapped=True))


def join_shards(shards: Sequence[Shard]) -> Shard:
    """One shard with the subjects of all, in order."""
    if len(shards) == 1:
        return shards[0]
    arrays = {}
    for name, declared in ARRAYS.items():
        if not any(shard.holds(name) for shard in shards):
            continue
        parts = [getattr(shard, name) for shard in shards]
        if declared.offsets_into:
            bases = np.cumsum([0, *(part[-1] for part in parts)])
            parts = [part[:-1] + base for part, base in zip(parts, bases, strict=False)]
            parts.append(bases[-1:])
        arrays[name] = np.concatenate(parts)
    return Shard(**arrays)


def take_records(shard: Shard, first_visit: Indices, end_visit: Indices) -> Shard:
    """A subject for each range of visits. A range lies within one subject, and is not empty."""
    counts = end_visit - first_visit
    return take_visits(shard, spans(first_visit, counts), counts)


def subjects_of(shard: Shard, visit_index: Indices) -> Indices:
    return np.searchsorted(shard.subject_offsets, visit_index, side="right") - 1


def visits_read(
    first: Indices, own: Indices, is_partial: NDArray[np.bool_]
) -> tuple[Indices, Indices]:
    """For each of some visits, the finished ones from `first` on and then itself, and how many."""
    finished = np.flatnonzero(~is_partial)
    low, high = np.searchsorted(finished, first), np.searchsorted(finished, own)
    before = finished[spans(low, high - low)]
    return np.insert(before, np.cumsum(high - low), own), high - low + 1


def record_at(shard: Shard, visit_index: Indices) -> Shard:
    """A subject for each of these visits, with just what a landmark there reads."""
    first = shard.subject_offsets[subjects_of(shard, visit_index)]
    records = take_visits(shard, *visits_read(first, visit_index, shard.is_partial))
    return replace(records, is_partial=np.empty(0, bool))


def records_until(shard: Shard, visit_index: Indices) -> tuple[Shard, Indices]:
    """The records of these visits, each up to the last of them, and where the visits then lie."""
    subjects, record = np.unique(subjects_of(shard, visit_index), return_inverse=True)
    first, end = shard.subject_offsets[subjects], np.zeros(len(subjects), np.int64)
    np.maximum.at(end, record, visit_index + 1)
    places = offsets_of(end - first)[record] + visit_index - first[record]
    return take_records(shard, first, end), places


def take_visits(shard: Shard, visits: Indices, counts: Indices) -> Shard:
    """A subject for each count, which is above 0, with so many of these visits of one subject."""
    subjects = subjects_of(shard, visits[offsets_of(counts)[:-1]])
    sizes = np.diff(shard.visit_offsets)[visits]
    trait_counts = np.diff(shard.trait_offsets)[subjects]
    rows: dict[Axis, NDArray[Any]] = {
        "token": spans(shard.visit_offsets[visits], sizes),
        "visit": visits,
        "subject": subjects,
        "trait": spans(shard.trait_offsets[subjects], trait_counts),
    }
    arrays = {
        name: getattr(shard, name)[at]
        for axis, at in rows.items()
        for name in filter(shard.holds, arrays_along(axis))
    }
    visit_ids = spans(np.zeros_like(counts), counts)
    arrays["visit_ids"] = np.repeat(visit_ids.astype(np.int32), sizes)
    if shard.holds("trait_offsets"):
        arrays["trait_offsets"] = offsets_of(trait_counts)
    return Shard(visit_offsets=offsets_of(sizes), subject_offsets=offsets_of(counts), **arrays)


def _load_shard(folder: Path, *, mapped: bool) -> Shard:
    names = [n for n in ARRAYS if n not in DEFAULTS or (folder / f"{n}.npy").exists()]
    try:
        return Shard(**{name: _load(folder, name, mapped=mapped) for name in names})
    except ValueError:
        raise DamagedOutputError(
            f"{folder}: its arrays do not match. Run `ehrpipe prepare` again to repair it."
        ) from None


def _load(folder: Path, name: str, *, mapped: bool) -> NDArray[Any]:
    path, declared = folder / f"{name}.npy", ARRAYS[name]
    try:
        array = np.load(path, mmap_mode="r" if mapped else None, allow_pickle=False)
    except (FileNotFoundError, ValueError, EOFError):
        array = None
    dimensions = 1 if declared.columns is None else 2
    if array is None or array.ndim != dimensions or array.dtype != declared.dtype:
        raise DamagedOutputError(
            f"{path}: is missing or is not a shard array. Run `ehrpipe prepare` again to repair it."
        )
    # A plain view: every slice of np.memmap runs Python code.
    return np.asarray(array)
