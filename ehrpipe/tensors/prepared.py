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
    cause_names: tuple[tuple[str, ...], ...] = ()  # as the task's; by default, no two are alike

    def __post_init__(self) -> None:
        if len(self.shards) != len(self.labels):
            raise ValueError("each shard has one label file")
        names = tuple(self.outcomes or (self.task,))
        object.__setattr__(self, "outcomes", names)
        causes = tuple(self.outcome_causes or (self.causes,) * len(names))
        object.__setattr__(self, "outcome_causes", causes)

    def cause_name(self, outcome: int, cause: int) -> str:
        return self.cause_names[outcome][cause] if self.cause_names else f"{outcome}/{cause}"
