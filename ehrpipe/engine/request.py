"""What a command was asked to do."""

from dataclasses import dataclass, field
from pathlib import Path

from ehrpipe.locations import Data


@dataclass(frozen=True)
class Request:
    data: Data = field(repr=False)  # a URL may hold a password
    preset: str | None = None
    config: Path | None = None
    task: str | None = None
    overrides: tuple[str, ...] = ()  # key=value
    accept_drift: bool = False
    data_docs: bool = False


@dataclass(frozen=True)
class Scoring:
    """What `predict` was asked for beside the delivery."""

    model: Path  # an output folder
    to: Path
    latest_only: bool = False
    embeddings: bool = False
    keeps_files: bool = True  # False where `to` is a scratch file, and the caller wants the rows
