"""Stored Arrow files, without Polars. They are compressed.

A file that ends in `.arrows` is an Arrow stream, in which each batch may have its own dictionary.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

STREAM = ".arrows"
# It brings a row from over 100 bytes to under 40, in all stages together. LZ4 would leave 46.
# Jobs already run side by side, so Arrow's own threads would only add the cost of handing over.
_COMPRESSED = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", -1), use_threads=False)


@contextmanager
def table_writer(path: Path, schema: pa.Schema) -> Iterator[pa.ipc.RecordBatchStreamWriter]:
    new = pa.ipc.new_stream if path.suffix == STREAM else pa.ipc.new_file
    with path.open("wb") as file, new(file, schema, options=_COMPRESSED) as writer:
        yield writer


def write_table(table: pa.Table, path: Path) -> None:
    with table_writer(path, table.schema) as writer:
        writer.write_table(table)


@contextmanager
def _reader(path: Path, fields: Sequence[int] = ()) -> Iterator[pa.ipc.RecordBatchStreamReader]:
    opener = pa.ipc.open_stream if path.suffix == STREAM else pa.ipc.open_file
    with pa.memory_map(str(path)) as stream:
        yield opener(
            stream, options=pa.ipc.IpcReadOptions(included_fields=list(fields), use_threads=False)
        )


def column_names(path: Path) -> list[str]:
    with _reader(path) as reader:
        return list(reader.schema.names)


def read_table(path: Path, columns: Sequence[str] = ()) -> pa.Table:
    """Only the named columns are unpacked, or all if none is named."""
    fields = list(map(column_names(path).index, columns)) if columns else []
    with _reader(path, fields) as reader:
        return reader.read_all().select(columns or reader.schema.names)
