"""Streams a table into one Arrow file per partition, by a stable hash of the subject."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa

from ehrpipe.sources.files import SourceFile

_ROWS_PER_WRITE = 250_000
_TEXT_BYTES_PER_PARTITION = 128 * 2**20
_TYPICAL_COMPRESSION = 5


def part_name(partition: int) -> str:
    return f"part-{partition:03d}.arrow"


def partition_of(subject_id: str, partitions: int) -> int:
    return zlib.crc32(subject_id.encode()) % partitions


def enough_partitions(files: Iterable[SourceFile]) -> int:
    """A power of two, so that the number stays put as deliveries grow a little."""
    text_bytes = sum(
        file.size * (_TYPICAL_COMPRESSION if file.is_parquet or file.name.endswith("gz") else 1)
        for file in set(files)
    )
    return min(512, 1 << (text_bytes // _TEXT_BYTES_PER_PARTITION).bit_length())


def _gathered(blocks: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    waiting: list[pl.DataFrame] = []
    for block in blocks:
        waiting.append(block)
        if sum(map(len, waiting)) >= _ROWS_PER_WRITE:
            yield pl.concat(waiting)
            waiting = []
    if waiting:
        yield pl.concat(waiting)


def _partitions(subject_ids: pl.Series, partitions: int) -> np.ndarray:
    runs = subject_ids.fill_null("").rle().struct.unnest()  # tables mostly come in subject order
    hashes = np.fromiter(map(zlib.crc32, runs["value"].cast(pl.Binary).to_list()), np.uint32)
    return np.repeat((hashes % partitions).astype(np.uint16), runs["len"].to_numpy())


def write_buckets(blocks: Iterable[pl.DataFrame], partitions: int, folder: Path) -> None:
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with ExitStack() as stack:
        writers: Sequence[pa.ipc.RecordBatchFileWriter] = ()
        for rows in _gathered(blocks):
            owner = _partitions(rows["subject_id"], partitions)
            table = rows[np.argsort(owner, kind="stable")].rechunk().to_arrow()
            writers = writers or [
                stack.enter_context(
                    pa.ipc.new_file(str(folder / part_name(index)), table.schema, options=options)
                )
                for index in range(partitions)
            ]
            counts = np.bincount(owner, minlength=partitions)
            for writer, end, count in zip(writers, counts.cumsum(), counts, strict=True):
                if count:
                    writer.write_table(table.slice(end - count, count))
