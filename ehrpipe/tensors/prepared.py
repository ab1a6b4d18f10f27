"""Where the shards, labels and vocabulary of one task lie: all that training needs to know."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Prepared:
    shards: tuple[Path, ...]  # folders
    labels: tuple[Path, ...]  # a file for each shard
    vocabulary: Path  # folder
    task: str
    horizons_days: tuple[int, ...]
    causes: int  # 1, or 2 where death competes with the outcome

    def __post_init__(self) -> None:
        if len(self.shards) != len(self.labels):
            raise ValueError("each shard has one label file")
