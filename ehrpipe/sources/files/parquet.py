"""Parquet files. A few bytes of one can stand for any amount of data, so it is measured first."""

import io
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import IO

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ehrpipe.errors import DataError
from ehrpipe.sources.cells.typed_columns import nested_column, typed_cells
from ehrpipe.sources.files.compression import PackedFile, refuse_expansion
from ehrpipe.sources.parts import ROWS_PER_BLOCK, Header

# Real tables take a byte or more for a row, and their text expands less than 100 times.
MAX_ROWS_PER_BYTE = 300
ROWS_FLOOR = 2_000_000
MAX_EXPANSION = 10_000
MAX_BLOCK_BYTES = 2**28


def _expands(file: PackedFile, limit: str) -> DataError:
    return DataError(
        f"{file.name}: the Parquet file expands past the limit of {limit}. "
        "If it is a real table, export it as CSV."
    )


@contextmanager
def _stream(file: PackedFile) -> Iterator[IO[bytes]]:
    with file.open() as stream:
        try:
            if file.is_compressed():  # Parquet is read from its end, so it needs to seek
                whole = io.BytesIO()
                while chunk := stream.read(2**22):
                    whole.write(chunk)
                    refuse_expansion(file.name, whole.tell(), file.size)
                stream = whole
            yield stream
        except (pa.ArrowException, OSError, UnicodeError):
            raise DataError(
                f"{file.name}: the Parquet file is truncated or damaged. Copy it again."
            ) from None


def read_header(file: PackedFile) -> Header:
    with _stream(file) as stream:
        parquet = pq.ParquetFile(stream)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        header = Header(tuple(parquet.schema_arrow.names), sum(group.num_rows for group in groups))
    if header.rows > max(ROWS_FLOOR, MAX_ROWS_PER_BYTE * file.size):
        raise _expands(file, f"{MAX_ROWS_PER_BYTE} rows for each of its bytes")
    return header


def read_cells(
    file: PackedFile, header: Header, keys: Sequence[str], missing_values: Sequence[str]
) -> Iterator[pl.DataFrame]:
    names = header.names_of(keys)
    with _stream(file) as stream:
        for groups, first_line in _row_groups(stream, header.only_lines):
            batches = _batches(file, stream, names, groups, with_lists=header.spreads_lists)
            yield from typed_cells(file.name, map(_spread, batches), missing_values, first_line)


def _row_groups(stream: IO[bytes], lines: Sequence[int] | None) -> list[tuple[range, int]]:
    """Runs of the groups that hold these lines, each with its own first line."""
    metadata = pq.read_metadata(stream)
    every = range(metadata.num_row_groups)
    if lines is None:
        return [(every, 1)]
    firsts = list(accumulate((metadata.row_group(group).num_rows for group in every), initial=1))
    wanted = sorted({bisect_right(firsts, line) - 1 for line in lines})
    return [(range(group, group + 1), firsts[group]) for group in wanted]


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _spread(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A row for each item of the first column of lists. A second one is refused later."""
    for place, column in enumerate(batch.columns):
        if _is_list(column.type):
            rows = batch.remove_column(place).take(pc.list_parent_indices(column))
            return rows.add_column(place, batch.schema.names[place], pc.list_flatten(column))
    return batch


def _batches(
    file: PackedFile, stream: IO[bytes], names: list[str], groups: range, *, with_lists: bool
) -> Iterator[pa.RecordBatch]:
    plain = pq.ParquetFile(stream)
    metadata = plain.metadata
    for field in map(plain.schema_arrow.field, names):
        if pa.types.is_nested(field.type) and not (with_lists and _is_list(field.type)):
            raise nested_column(file.name, field.name)
    columns = {n: plain.schema.column(n) for n in range(metadata.num_columns)}
    # The items of a list `x` are stored as `x.list.element`, or with other words.
    lists = tuple(f"{name}." for name in names if _is_list(plain.schema_arrow.field(name).type))
    columns = {n: c for n, c in columns.items() if c.path in names or c.path.startswith(lists)}
    chunks = [metadata.row_group(g).column(n) for g in groups for n in columns]
    if any(chunk.total_uncompressed_size > _allowance(file) for chunk in chunks):
        raise _expands(file, f"{MAX_EXPANSION:,} times its size")
    # Cells that repeat the start of the one before are as long as their chunk at most. Their size
    # shows only once they are read, so a small file is read a few rows at a time.
    shared = {c.path_in_schema: c for c in chunks if "DELTA_BYTE_ARRAY" in c.encodings}
    widest = max(1, *(column.length for column in columns.values()))
    longest = max([1, *(c.total_uncompressed_size for c in chunks if c.path_in_schema in shared)])
    rows = min(ROWS_PER_BLOCK, max(MAX_BLOCK_BYTES // longest, file.size // 1024))
    texts = {c.path_in_schema for c in chunks if c.physical_type == "BYTE_ARRAY"}
    repeating = {c.path_in_schema for c in chunks if c.has_dictionary_page}
    parquet = pq.ParquetFile(
        stream,
        metadata=metadata,
        pre_buffer=False,  # or all that was read stays in memory until the file ends
        read_dictionary=sorted((texts & repeating) - set(shared)),
        coerce_int96_timestamp_unit="us",  # Spark's INT96 times would overflow as nanoseconds
    )
    total = count = 0
    for batch in parquet.iter_batches(max(1, min(rows, MAX_BLOCK_BYTES // widest)), groups, names):
        size = sum(map(_expanded_bytes, batch.columns))
        total, count = total + size, count + len(batch)
        if total > _allowance(file):
            raise _expands(file, f"{MAX_EXPANSION:,} times its size")
        if size > MAX_BLOCK_BYTES:
            raise _expands(file, f"{MAX_BLOCK_BYTES // 2**20} MiB for {ROWS_PER_BLOCK:,} rows")
        batch.validate(full=True)
        yield batch
    if count != sum(metadata.row_group(g).num_rows for g in groups):
        raise pa.ArrowInvalid


def _allowance(file: PackedFile) -> int:
    return max(MAX_BLOCK_BYTES, MAX_EXPANSION * file.size)


def _expanded_bytes(column: pa.Array) -> int:
    if _is_list(column.type):
        return _expanded_bytes(column.flatten())
    if not pa.types.is_dictionary(column.type):
        return int(column.nbytes)
    if column.type.value_type not in (
        pa.string(),
        pa.large_string(),
        pa.binary(),
        pa.large_binary(),
    ):
        return int(column.nbytes)
    return int(pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0)
