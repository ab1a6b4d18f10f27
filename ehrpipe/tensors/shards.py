"""A shard: the tokens of some subjects as flat, unpadded arrays. It does not depend on the task."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ehrpipe.errors import DamagedOutputError

SPLITS = ("train", "tuning", "held_out")
SEXES = ("unknown", "female", "male")
TOP_AGE = 90  # also stands for every age above it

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
}


@dataclass(frozen=True, eq=False)
class Shard:
    """T tokens in V visits of S subjects. No subject or visit is empty, though a shard may be."""

    codes: NDArray[np.int32]  # (T,)
    ages: NDArray[np.uint8]  # (T,) whole years at the visit's end
    visit_ids: NDArray[np.int32]  # (T,) from 0 within a subject
    blocks: NDArray[np.uint8]  # (T,) rank of the event block; a capped visit loses the last first
    visit_offsets: NDArray[np.int64]  # (V + 1,) into the tokens
    subject_offsets: NDArray[np.int64]  # (S + 1,) into the visits
    gap_days: NDArray[np.float32]  # (V,) since the previous visit's end; NaN for a first visit
    sex: NDArray[np.uint8]  # (S,) into SEXES
    split: NDArray[np.uint8]  # (S,) into SPLITS


def write_shard(shard: Shard, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, dtype in _DTYPES.items():
        array = np.ascontiguousarray(getattr(shard, name), dtype=dtype)
        with (folder / f"{name}.npy").open("wb") as file:
            header = np.lib.format.header_data_from_array_1_0(array)
            np.lib.format.write_array_header_1_0(file, header)
            # np.save would report a full disk without its errno.
            file.write(array.data)


def open_shard(folder: Path) -> Shard:
    """Memory-mapped and read-only. It holds one file open per array for as long as it lives."""
    return Shard(**{name: _load(folder, name, mapped=True) for name in _DTYPES})


def read_shard(folder: Path) -> Shard:
    """A copy in memory, which holds no file open."""
    return Shard(**{name: _load(folder, name, mapped=False) for name in _DTYPES})


def count_tokens(folder: Path) -> int:
    return len(_load(folder, "codes", mapped=True))


def join_shards(shards: Sequence[Shard]) -> Shard:
    """One shard with the subjects of all, in order."""
    if len(shards) == 1:
        return shards[0]
    arrays = {}
    for name in _DTYPES:
        parts = [getattr(shard, name) for shard in shards]
        if name.endswith("_offsets"):
            bases = np.cumsum([0, *(part[-1] for part in parts)])
            parts = [part[:-1] + base for part, base in zip(parts, bases, strict=False)]
            parts.append(bases[-1:])
        arrays[name] = np.concatenate(parts)
    return Shard(**arrays)


def _load(folder: Path, name: str, *, mapped: bool) -> NDArray[Any]:
    path = folder / f"{name}.npy"
    try:
        array = np.load(path, mmap_mode="r" if mapped else None, allow_pickle=False)
    except (FileNotFoundError, ValueError, EOFError):
        array = None
    if array is None or array.ndim != 1 or array.dtype != _DTYPES[name]:
        raise DamagedOutputError(
            f"{path}: is missing or is not a shard array. Run `ehrpipe prepare` again to repair it."
        )
    # A plain view: every slice of np.memmap runs Python code.
    return np.asarray(array)
