"""The rows that the stage `read` stored, which `ehrpipe inspect` shows."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from ehrpipe.store.arrow import STREAM


def file_name(name: str, stored: Collection[str]) -> str:
    """Format 1, and format 2 at first, wrote Arrow files and not streams."""
    return name if name in stored else name.replace(STREAM, ".arrow")


def with_first_lines(groups: pa.Table) -> pa.Table:
    """Format 1 counted a row's line from the top of its file, and not from its group."""
    if "first_line" in groups.column_names:
        return groups
    return groups.append_column("first_line", pa.array(np.zeros(len(groups), np.uint32)))
