"""A frozen model: one folder with all that scoring needs, and nothing about any patient.

Beside the predictor's own files and its vocabulary it holds how the training tables were read.
It refers to no run, so nothing that happens later in its output folder can change its risks.
"""

import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ehrpipe.store.documents import read_document, versioned
from ehrpipe.store.entries import Entry

SETUP = "frozen.json"
SECTIONS = ("preset", "task", "model", "validation", "source")  # of the config, that it holds


@dataclass(frozen=True)
class Setup:
    """How the training data was read and judged, and what it looked like."""

    settings: dict[str, Any]  # its `SECTIONS`
    dialects: dict[str, Any]  # by table, as they were settled
    profile: dict[str, Any]  # rates and units, against which new deliveries are checked
    descriptions: dict[str, str] = field(default_factory=dict)  # of the vocabulary's codes


@dataclass(frozen=True)
class FrozenModel:
    folder: Path
    setup: Setup

    @classmethod
    def open(cls, folder: Path) -> "FrozenModel":
        return cls(folder, Setup(**read_document(folder / SETUP)))

    def crosswalk(self, table: str) -> Path:
        return self.folder / _crosswalk_name(table)


def _crosswalk_name(table: str) -> str:
    return f"crosswalk-{table}.parquet"


def write_frozen(
    folder: Path, predictor: Entry[Any], setup: Setup, crosswalks: Mapping[str, Entry[None]]
) -> None:
    """Each entry of `crosswalks` has one file."""
    for name in predictor.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(predictor.path(name), folder / name)
    for table, entry in crosswalks.items():
        shutil.copyfile(entry.path(*entry.files), folder / _crosswalk_name(table))
    (folder / SETUP).write_text(versioned(asdict(setup)), encoding="utf-8")
