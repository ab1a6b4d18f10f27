"""Streams a table into one Arrow file per partition, by a stable hash of the subject."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ehrpipe.sources.binding import BoundFile
from ehrpipe.sources.parts import Part, gathered
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.store.arrow import STREAM, read_table, table_writer
from ehrpipe.store.entries import Entry
from ehrpipe.store.upgrade import old_rows

_ROWS_PER_WRITE = 500_000  # each write gives every partition a dictionary of its codes
_CELLS_PER_PARTITION = 7_000_000  # of mapped columns; a worker then needs up to 0.6 GB
_CELLS_PER_LANDMARK = 50  # a million landmarks take 4.2 GB


def part_name(partition: int) -> str:
    return f"part-{partition:03d}{STREAM}"


def partition_of(subject_id: str, partitions: int) -> int:
    return zlib.crc32(subject_id.encode()) % partitions


def enough_partitions(files: Iterable[BoundFile]) -> int:
    """A power of two, so that the number stays put as deliveries grow a little."""
    cells: dict[Part, int] = {}  # a file that holds several tables, as in MEDS, counts once
    for bound in files:
        width = _CELLS_PER_LANDMARK if bound.lists_landmarks else len(bound.keys)
        cells[bound.file] = max(cells.get(bound.file, 0), bound.header.rows * width)
    return min(512, 1 << (sum(cells.values()) // _CELLS_PER_PARTITION).bit_length())


def _partitions(subject_ids: pl.Series, partitions: int) -> np.ndarray:
    runs = subject_ids.fill_null("").rle().struct.unnest()
    hashes = np.fromiter(map(zlib.crc32, runs["value"].cast(pl.Binary).to_list()), np.uint32)
    return np.repeat((hashes % partitions).astype(np.uint16), runs["len"].to_numpy())


def write_buckets(blocks: Iterable[pl.DataFrame], partitions: int, folder: Path) -> None:
    with ExitStack() as stack:
        writers: Sequence[pa.ipc.RecordBatchStreamWriter] = ()
        for rows in gathered(blocks, _ROWS_PER_WRITE):
            groups = RowGroups.of(rows)
            owner = _partitions(groups.heads["subject_id"], partitions)
            counts = np.bincount(owner, minlength=partitions)
            tables = list(groups.take(np.argsort(owner, kind="stable")).to_arrow(counts))
            writers = writers or [
                stack.enter_context(table_writer(folder / part_name(index), table.schema))
                for index, table in enumerate(tables)
            ]
            for writer, table in zip(writers, tables, strict=True):
                if len(table):
                    writer.write_table(table)


def read_ids(entry: Entry[Any], *columns: str) -> Iterator[pl.DataFrame]:
    """Of each partition in turn. An ID comes once for each group of rows that has it."""
    names = (name for name in entry.files if name.startswith("part-"))
    return (pl.DataFrame(read_table(entry.file(name), columns)) for name in names)


def stored_part(entry: Entry[Any], partition: int) -> str:
    return old_rows.file_name(part_name(partition), entry.files)


def read_bucket(path: Path) -> RowGroups:
    return RowGroups.from_arrow(old_rows.with_first_lines(read_table(path)))
