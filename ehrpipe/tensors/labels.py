"""A shard's label file: Parquet, with a row per landmark in the order of `visit_index`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.errors import DamagedOutputError

CENSORED, OCCURRED, COMPETING = range(3)  # the values of `event`


def count_labels(path: Path) -> int:
    with _opened(path) as file:
        return int(file.metadata.num_rows)


def read_labels(path: Path, columns: Sequence[str]) -> pa.Table:
    with _opened(path) as file:
        return file.read(columns, use_threads=False).select(columns)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (OSError, KeyError, pa.ArrowException):
        raise DamagedOutputError(
            f"{path}: is missing or is not a label file. Run `ehrpipe prepare` again to repair it."
        ) from None
