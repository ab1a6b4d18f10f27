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
    causes: int  # 2 where anything competes with any outcome, else 1
    outcomes: tuple[str, ...] = ()  # in the order of the label columns; by default, the task's name
    outcome_causes: tuple[int, ...] = ()  # `causes` for each outcome alone

    def __post_init__(self) -> None:
        if len(self.shards) != len(self.labels):
            raise ValueError("each shard has one label file")
        names = tuple(self.outcomes or (self.task,))
        object.__setattr__(self, "outcomes", names)
        causes = tuple(self.outcome_causes or (self.causes,) * len(names))
        object.__setattr__(self, "outcome_causes", causes)
