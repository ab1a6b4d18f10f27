"""windows: the suites on the windows and their padding, of all partitions together.

A partition has few such rows, and a checkpoint takes as long to start as to test millions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ehrpipe.engine.stage import stage
from ehrpipe.schemas.invariants import Columns
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import read_frame
from ehrpipe.tensors.windows import WindowRule
from ehrpipe.validation.tensor_checks import check_padding, check_windows


@dataclass(frozen=True)
class WindowFacts:
    measures: list[dict[str, Any]]


def rows_of(gate: Entry[Any]) -> Entry[None]:
    """It has none where its partition has no window, or breaks a contract."""
    return gate.only(*(name for name in ("windows.arrow", "padding.arrow") if name in gate.files))


@stage(version=1)
def windows(folder: Path, rows: Sequence[Entry[None]], window: WindowRule) -> WindowFacts:
    def tables(name: str) -> Iterator[Columns]:
        for entry in (entry for entry in rows if entry.files):
            yield {column.name: column.to_numpy() for column in read_frame(entry, name)}

    measures = [
        *check_windows(tables("windows"), window.max_length, folder),
        *check_padding(tables("padding"), folder),
    ]
    return WindowFacts([asdict(measure) for measure in measures])
