"""What a command was asked to do."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    data: Path
    preset: str | None = None
    config: Path | None = None
    task: str | None = None
    overrides: tuple[str, ...] = ()  # key=value
    accept_drift: bool = False
    data_docs: bool = False
