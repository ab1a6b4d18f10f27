"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.errors import DataError
from ehrpipe.sources.connectors.packing import PackedFile
from ehrpipe.sources.connectors.parts import ROWS_PER_BLOCK, Header, typed_cells


@contextmanager
def _opened(file: PackedFile) -> Iterator[pq.ParquetFile]:
    with file.open() as stream:
        try:
            # Spark's INT96 times would overflow as nanoseconds.
            yield pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
        except (pa.ArrowException, OSError):
            raise DataError(
                f"{file.name}: the Parquet file is truncated or damaged. Copy it again."
            ) from None


def read_header(file: PackedFile) -> Header:
    with _opened(file) as parquet:
        return Header(tuple(parquet.schema_arrow.names), parquet.metadata.num_rows)


def read_cells(
    file: PackedFile, header: Header, keys: Sequence[str], missing_values: Sequence[str]
) -> Iterator[pl.DataFrame]:
    names = [header.names[position] for position in header.positions(keys).values()]
    with _opened(file) as parquet:
        batches = parquet.iter_batches(ROWS_PER_BLOCK, columns=names)
        yield from typed_cells(file.name, batches, missing_values)
