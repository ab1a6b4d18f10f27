"""What one training is, and who takes part in it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.tensors.labels import Prepared


@dataclass(frozen=True)
class World:
    """This process's place among those that train together. Only rank 0 writes."""

    rank: int = 0
    size: int = 1


@dataclass(frozen=True)
class TrainingSpec:
    prepared: Prepared
    model: ModelSettings
    training: TrainingSettings
    checkpoints: Path

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=lambda path: str(path.absolute()))

    @classmethod
    def from_json(cls, text: str) -> "TrainingSpec":
        record = json.loads(text)
        prepared = record["prepared"]
        return cls(
            Prepared(
                shards=tuple(map(Path, prepared["shards"])),
                labels=tuple(map(Path, prepared["labels"])),
                vocabulary=Path(prepared["vocabulary"]),
                task=prepared["task"],
                horizons_days=tuple(prepared["horizons_days"]),
                causes=prepared["causes"],
                outcomes=tuple(prepared["outcomes"]),
                outcome_causes=tuple(prepared["outcome_causes"]),
                cause_names=tuple(map(tuple, prepared["cause_names"])),
            ),
            ModelSettings(**record["model"]),
            TrainingSettings(**record["training"]),
            Path(record["checkpoints"]),
        )
