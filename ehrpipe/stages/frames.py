"""The Parquet tables inside entries."""

from pathlib import Path

import polars as pl

from ehrpipe.store.entries import Entry


def write_frame(frame: pl.DataFrame, folder: Path, name: str) -> None:
    # One chunk and a fixed group size: the bytes then follow from the rows alone.
    frame.rechunk().write_parquet(
        folder / f"{name}.parquet", compression="lz4", statistics=False, row_group_size=2**18
    )


def scan_frame(entry: Entry, name: str) -> pl.LazyFrame:
    return pl.scan_parquet(entry.folder / f"{name}.parquet", glob=False, hive_partitioning=False)


def read_frame(entry: Entry, name: str, *columns: str) -> pl.DataFrame:
    return scan_frame(entry, name).select(columns or pl.all()).collect().rechunk()


def verified_frame(entry: Entry, name: str) -> pl.DataFrame:
    """For readers outside a run, which has not just hashed the entry."""
    entry.verified(f"{name}.parquet")
    return read_frame(entry, name)
