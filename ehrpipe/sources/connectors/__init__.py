"""Where tables come from. A connector lists a delivery's parts, as `parts.py` defines them."""

from collections.abc import Sequence
from pathlib import Path

from ehrpipe.sources.connectors.files import list_files
from ehrpipe.sources.connectors.parts import Part


def list_parts(data: Path) -> Sequence[Part]:
    """Everything that `DATA` holds, by the connector for its kind."""
    return list_files(data)
