"""Stored Arrow files, without Polars. They are compressed, but those of format 1 are not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

# The quickest level that brings a row from over 100 bytes to under 40, in all stages together.
_COMPRESSED = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1))


@contextmanager
def table_writer(path: Path, schema: pa.Schema) -> Iterator[pa.ipc.RecordBatchFileWriter]:
    with path.open("wb") as file, pa.ipc.new_file(file, schema, options=_COMPRESSED) as writer:
        yield writer


def write_table(table: pa.Table, path: Path) -> None:
    with table_writer(path, table.schema) as writer:
        writer.write_table(table)


def column_names(path: Path) -> list[str]:
    with pa.memory_map(str(path)) as stream:
        return list(pa.ipc.open_file(stream).schema.names)


def read_table(path: Path, columns: Sequence[str] = ()) -> pa.Table:
    """Only the named columns are unpacked, or all if none is named."""
    names = column_names(path)
    options = pa.ipc.IpcReadOptions(included_fields=[names.index(name) for name in columns])
    with pa.memory_map(str(path)) as stream:
        return pa.ipc.open_file(stream, options=options).read_all().select(columns or names)
