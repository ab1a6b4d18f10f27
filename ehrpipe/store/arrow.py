"""Opens a stored Arrow file without a copy, and without Polars."""

from pathlib import Path

import pyarrow as pa


def map_table(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as stream:
        return pa.ipc.open_file(stream).read_all()
