"""A shard: the tokens of some subjects as flat, unpadded arrays. It does not depend on the task."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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

_DTYPES = {
    "codes": "<i4",
    "ages": "u1",
    "visit_ids": "<i4",
    "blocks": "u1",
    "visit_offsets": "<i8",
    "subject_offsets": "<i8",
    "gap_days": "<f4",
    "sex": "u1",
    "split": "u1",
    "values": "<f2",
    "counts": "<u2",
    "elapsed_days": "<f2",
    "stay_days": "<f4",
    "visit_kinds": "<u2",
    "trait_offsets": "<i8",
    "trait_codes": "<i4",
    "trait_values": "<f4",
}
# The arrays that a shard may lack, as every format 1 shard does, and what they then hold.
_DEFAULTS = {
    "values": np.nan,
    "counts": 1,
    "elapsed_days": 0,
    "stay_days": 0,
    "visit_kinds": 0,
    "trait_offsets": 0,
    "trait_codes": 0,
    "trait_values": np.nan,
}
TOKEN_ARRAYS = ("codes", "ages", "visit_ids", "blocks", "values", "counts", "elapsed_days")
VISIT_ARRAYS = ("gap_days", "stay_days", "visit_kinds")
TRAIT_ARRAYS = ("trait_codes", "trait_values")


def _absent() -> NDArray[Any]:
    return np.empty(0)


@dataclass(frozen=True, eq=False)
class Shard:
    """T tokens in V visits of S subjects, who have R traits.

    No subject or visit is empty, though a shard may be. An array that is left out reads as its
    default, and takes no memory or disk.
    """

    codes: NDArray[np.int32]  # (T,)
    ages: NDArray[np.uint8]  # (T,) whole years at the visit's end
    visit_ids: NDArray[np.int32]  # (T,) from 0 within a subject
    blocks: NDArray[np.uint8]  # (T,) rank of the event block; a capped visit loses the last first
    visit_offsets: NDArray[np.int64]  # (V + 1,) into the tokens
    subject_offsets: NDArray[np.int64]  # (S + 1,) into the visits
    gap_days: NDArray[np.float32]  # (V,) since the previous visit's end; NaN for a first visit
    sex: NDArray[np.uint8]  # (S,) into SEXES
    split: NDArray[np.uint8]  # (S,) into SPLITS
    # (T, SUMMARIES); NaN where the code has no value
    values: NDArray[np.float16] = field(default_factory=_absent)
    # (T,) the rows of the code in its visit
    counts: NDArray[np.uint16] = field(default_factory=_absent)
    # (T,) from the code's last row to the visit's end
    elapsed_days: NDArray[np.float16] = field(default_factory=_absent)
    # (V,) the visit's length; of a stay in progress, its length so far
    stay_days: NDArray[np.float32] = field(default_factory=_absent)
    # (V,) into Vocabulary.visit_kinds
    visit_kinds: NDArray[np.uint16] = field(default_factory=_absent)
    # (S + 1,) into the traits
    trait_offsets: NDArray[np.int64] = field(default_factory=_absent)
    # (R,) into Vocabulary.traits
    trait_codes: NDArray[np.int32] = field(default_factory=_absent)
    # (R,) normal scores; NaN where the trait has no value
    trait_values: NDArray[np.float32] = field(default_factory=_absent)

    def __post_init__(self) -> None:
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(TOKEN_ARRAYS, (len(self.codes),)),
            **dict.fromkeys(VISIT_ARRAYS, (len(self.gap_days),)),
            **dict.fromkeys(TRAIT_ARRAYS, (len(self.trait_codes),)),
            "values": (len(self.codes), len(SUMMARIES)),
            "trait_offsets": (len(self.sex) + 1,),
        }
        for name, default in _DEFAULTS.items():
            if not self.holds(name):
                filled = np.broadcast_to(np.array(default, _DTYPES[name]), shapes[name])
                object.__setattr__(self, name, filled)
            elif getattr(self, name).shape != shapes[name]:
                raise ValueError(f"{name}: must have the shape {shapes[name]}")

    def holds(self, name: str) -> bool:
        """False for an array that was left out."""
        array = getattr(self, name)
        if name not in _DEFAULTS or (array.size and any(array.strides)):
            return True
        return bool(array.size) and not np.array_equal(array.flat[0], _DEFAULTS[name], True)


def write_shard(shard: Shard, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, dtype in _DTYPES.items():
        path = folder / f"{name}.npy"
        if not shard.holds(name):
            path.unlink(missing_ok=True)
            continue
        array = np.ascontiguousarray(getattr(shard, name), dtype=dtype)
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
    for name in _DTYPES:
        if not any(shard.holds(name) for shard in shards):
            continue
        parts = [getattr(shard, name) for shard in shards]
        if name.endswith("_offsets"):
            bases = np.cumsum([0, *(part[-1] for part in parts)])
            parts = [part[:-1] + base for part, base in zip(parts, bases, strict=False)]
            parts.append(bases[-1:])
        arrays[name] = np.concatenate(parts)
    return Shard(**arrays)


def take_records(shard: Shard, first_visit: Indices, end_visit: Indices) -> Shard:
    """A subject for each range of visits. A range lies within one subject, and is not empty."""
    subjects = np.searchsorted(shard.subject_offsets, first_visit, side="right") - 1
    visits = spans(first_visit, end_visit - first_visit)
    sizes = np.diff(shard.visit_offsets)[visits]
    trait_counts = np.diff(shard.trait_offsets)[subjects]
    places = {
        **dict.fromkeys(TOKEN_ARRAYS, spans(shard.visit_offsets[visits], sizes)),
        **dict.fromkeys(VISIT_ARRAYS, visits),
        **dict.fromkeys(("sex", "split"), subjects),
        **dict.fromkeys(TRAIT_ARRAYS, spans(shard.trait_offsets[subjects], trait_counts)),
    }
    arrays = {name: getattr(shard, name)[at] for name, at in places.items() if shard.holds(name)}
    visit_ids = visits - np.repeat(first_visit, end_visit - first_visit)
    arrays["visit_ids"] = np.repeat(visit_ids.astype(np.int32), sizes)
    if shard.holds("trait_offsets"):
        arrays["trait_offsets"] = offsets_of(trait_counts)
    return Shard(
        visit_offsets=offsets_of(sizes),
        subject_offsets=offsets_of(end_visit - first_visit),
        **arrays,
    )


def _load_shard(folder: Path, *, mapped: bool) -> Shard:
    names = [n for n in _DTYPES if n not in _DEFAULTS or (folder / f"{n}.npy").exists()]
    try:
        return Shard(**{name: _load(folder, name, mapped=mapped) for name in names})
    except ValueError:
        raise DamagedOutputError(
            f"{folder}: its arrays do not match. Run `ehrpipe prepare` again to repair it."
        ) from None


def _load(folder: Path, name: str, *, mapped: bool) -> NDArray[Any]:
    path = folder / f"{name}.npy"
    try:
        array = np.load(path, mmap_mode="r" if mapped else None, allow_pickle=False)
    except (FileNotFoundError, ValueError, EOFError):
        array = None
    if array is None or array.ndim != 1 + (name == "values") or array.dtype != _DTYPES[name]:
        raise DamagedOutputError(
            f"{path}: is missing or is not a shard array. Run `ehrpipe prepare` again to repair it."
        )
    # A plain view: every slice of np.memmap runs Python code.
    return np.asarray(array)
