"""The tables inside entries: Arrow files, which are several times as quick to write as Parquet."""

from pathlib import Path

import polars as pl

from ehrpipe.store.entries import Entry

_PARQUET = ("labels", "predictions")  # these are also read by others' tools


def frame_file(name: str) -> str:
    return f"{name}.parquet" if name in _PARQUET else f"{name}.arrow"


def write_frame(frame: pl.DataFrame, folder: Path, name: str) -> None:
    # One chunk and plain strings: the bytes then follow from the rows alone.
    frame, path = frame.rechunk(), folder / frame_file(name)
    if name in _PARQUET:
        frame.write_parquet(path, row_group_size=2**18)
    else:
        frame.write_ipc(path, compression="lz4", compat_level=pl.CompatLevel.oldest())


def scan_frame(entry: Entry, name: str) -> pl.LazyFrame:
    scan = pl.scan_parquet if name in _PARQUET else pl.scan_ipc
    return scan(entry.folder / frame_file(name), glob=False, hive_partitioning=False)


def read_frame(entry: Entry, name: str, *columns: str) -> pl.DataFrame:
    return scan_frame(entry, name).select(columns or pl.all()).collect().rechunk()


def verified_frame(entry: Entry, name: str) -> pl.DataFrame:
    """For readers outside a run, which has not just hashed the entry."""
    entry.verified(frame_file(name))
    return read_frame(entry, name)


def frames_digest(entry: Entry, *names: str) -> str:
    return entry.digest(*map(frame_file, names))


# Within a partition a code is an Enum of that partition's own codes, so rows of several
# partitions meet only as text.
CODE_AS_TEXT = pl.col("^code$").cast(pl.String)
