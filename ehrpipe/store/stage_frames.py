"""The tables that a stage gives: compressed Arrow files in its entry, or frames in memory.

Within a partition a code is an Enum of that partition's own codes. It is stored as integers, with
the names in a file beside them, and rows of several partitions meet only as text.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import polars as pl

from ehrpipe.store.arrow import column_names, read_table, write_table
from ehrpipe.store.entries import Entry, Facts
from ehrpipe.store.upgrade.old_frames import LATER_FRAMES, upgraded_frame

CODE_AS_TEXT = pl.col("^code$").cast(pl.String)

STEPS = "record_visits"  # stored with the tokens, where their steps are not just the visits

_PARQUET = ("labels", "predictions")  # these are also read by others' tools


@dataclass(frozen=True)
class InMemory(Generic[Facts]):
    """What a stage stores, before it is stored. The functions below read it as they do an entry."""

    frames: dict[str, pl.DataFrame]
    facts: Facts
    texts: dict[str, str] = field(default_factory=dict)  # other files, by their paths in the entry

    def store(self, folder: Path) -> Facts:
        for name, frame in self.frames.items():
            write_frame(frame, folder, name)
        for name, text in self.texts.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        return self.facts


Frames = Entry[Facts] | InMemory[Facts]
Either = TypeVar("Either", bound=Frames[Any])


def _file(name: str) -> str:
    return f"{name}.parquet" if name in _PARQUET else f"{name}.arrow"


def _files(entry: Entry[Any], name: str) -> list[str]:
    return [_file(name), *({_file(f"{name}-codes")} & entry.files.keys())]


def enum_at(names: pl.Series, positions: pl.Series) -> pl.Series:
    """`names[positions]`, as an Enum of all the names. No text is looked up."""
    numbers = pl.int_range(len(names), dtype=pl.UInt32, eager=True)
    return numbers.cat.to(pl.Enum(names)).gather(positions).alias(names.name)


def write_frame(frame: pl.DataFrame, folder: Path, name: str) -> None:
    if isinstance(kind := frame.schema.get("code"), pl.Enum):
        write_frame(kind.categories.alias("code").to_frame(), folder, f"{name}-codes")
        frame = frame.with_columns(pl.col("code").to_physical())
    # One chunk and plain strings: the bytes then follow from the rows alone.
    frame, path = frame.rechunk(), folder / _file(name)
    if name in _PARQUET:
        frame.write_parquet(path, row_group_size=2**18)
    else:
        write_table(frame.to_arrow(), path)


def _scan(entry: Entry[Any], name: str, *columns: str) -> pl.LazyFrame:
    scan = pl.scan_parquet if name in _PARQUET else pl.scan_ipc
    rows = scan(entry.file(_file(name)), glob=False, hive_partitioning=False)
    return rows.select(columns or pl.all())


def _read(entry: Entry[Any], name: str, *columns: str) -> pl.DataFrame:
    if name in _PARQUET:
        return _scan(entry, name, *columns).collect().rechunk()
    return pl.DataFrame(read_table(entry.file(_file(name)), columns))


@lru_cache(maxsize=32)
def _stored_codes(path: Path, digest: str) -> pl.Series:
    """Several stages read a partition's events, and building a large Enum takes time."""
    names = pl.DataFrame(read_table(path)).to_series()
    return enum_at(names, pl.int_range(len(names), eager=True))


def _codes(entry: Entry[Any], name: str, columns: tuple[str, ...]) -> pl.Series | None:
    """Each of a frame's codes once, as an Enum."""
    file = _file(f"{name}-codes")
    if file not in entry.files or (columns and "code" not in columns):
        return None
    return _stored_codes(entry.file(file), entry.files[file])


def scan_frame(entry: Frames[Any], name: str, *columns: str) -> pl.LazyFrame:
    if isinstance(entry, InMemory):
        return read_frame(entry, name, *columns).lazy()
    rows, codes = _scan(entry, name, *columns), _codes(entry, name, columns)
    return rows if codes is None else rows.with_columns(pl.col("code").cat.to(codes.dtype))


def read_frame(
    entry: Frames[Any], name: str, *columns: str, without: Collection[str] = ()
) -> pl.DataFrame:
    """Unpacking takes time, above all that of times, so leave out the columns that are not used."""
    if isinstance(entry, InMemory):
        rows = entry.frames[name]  # indexing runs no query, which counts for one patient
        return rows[[column for column in columns or rows.columns if column not in without]]
    if without:
        columns = tuple(c for c in column_names(entry.file(_file(name))) if c not in without)
    rows, codes = _read(entry, name, *columns), _codes(entry, name, columns)
    return rows if codes is None else rows.with_columns(codes.gather(rows["code"]))


def _frame_names(entry: Frames[Any]) -> list[str]:
    if isinstance(entry, InMemory):
        return list(entry.frames)
    names = (Path(file).stem for file in entry.files if file == _file(Path(file).stem))
    return [name for name in names if not name.endswith("-codes")]


def read_all_frames(entry: Frames[Any]) -> dict[str, pl.DataFrame]:
    return {name: read_frame(entry, name) for name in _frame_names(entry)}


def verified_frame(entry: Entry[Any], name: str) -> pl.DataFrame:
    """For readers outside a run, which has not just hashed the entry, and may be an old one."""
    if name in LATER_FRAMES and name not in _frame_names(entry):
        return LATER_FRAMES[name]
    entry.verified(*_files(entry, name))
    return upgraded_frame(name, read_frame(entry, name))


def visits_of_tokens(kept: Either, tokens: Either) -> tuple[Either, str]:
    """The entry and the name of the frame that the tokens' `visit_index` points into."""
    return (tokens, STEPS) if STEPS in _frame_names(tokens) else (kept, "visits")


def only_frames(entry: Entry[Any], *names: str) -> Entry[None]:
    return entry.only(*(file for name in names for file in _files(entry, name)))


def for_spreadsheets(column: str) -> pl.Expr:
    """Text that starts like a formula gets a leading apostrophe. A negative number is safe."""
    text = pl.col(column)
    guarded = text.str.replace(r"^([=+\-@\t\r])", "'$1")
    return pl.when(text.str.contains(r"^-\d+$")).then(text).otherwise(guarded)
