"""compare: a new model against the current one, on landmarks that neither has learnt from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehrpipe.engine.stage import Digested, stage
from ehrpipe.evaluation.comparison import compare_models
from ehrpipe.evaluation.landmarks import read_landmarks
from ehrpipe.results.learnt import Learnt
from ehrpipe.results.training_data import TrainingData
from ehrpipe.stages.evaluate import predicted_risks
from ehrpipe.store.entries import Entry
from ehrpipe.tensors.labels import read_labels


@dataclass(frozen=True)
class CompareFacts:
    result: str  # "not worse", "worse" or "cannot tell"
    landmarks: int
    gains: list[str]


@stage(version=1)
def compare(
    folder: Path,
    data: TrainingData,
    new_risks: Entry[Any],
    current_risks: Entry[Any],
    learnt: Digested[Learnt],
    margin: float,
) -> CompareFacts:
    prepared = data.prepared
    landmarks = read_landmarks(prepared)
    fresh = landmarks.in_split("held_out")
    for shard, path in enumerate(prepared.labels):
        labels = read_labels(path, ["subject_id", "prediction_time"])
        fresh[landmarks.shard == shard] &= ~learnt.value.includes(*labels.columns)
    new, current = (
        predicted_risks(entry, prepared, landmarks)[fresh, :, -1]  # at the longest horizon
        for entry in (new_risks, current_risks)
    )
    result, gains = compare_models(
        landmarks[fresh], new, current, prepared.outcomes, prepared.horizons_days[-1], margin
    )
    return CompareFacts(result, int(fresh.sum()), list(map(str, gains)))
