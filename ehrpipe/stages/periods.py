"""periods: an evaluation's metrics again, with each horizon's results by calendar period."""

import copy
from pathlib import Path
from typing import Any

import numpy as np

from ehrpipe.engine.stage import stage
from ehrpipe.evaluation.landmarks import read_landmarks
from ehrpipe.evaluation.periods import by_period
from ehrpipe.stages.evaluate import EvaluateFacts, predicted_risks, with_first_outcome_on_top
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.labels import read_labels


@stage(version=2)
def periods(
    folder: Path,
    data: TrainingData,
    predictions: Entry[Any],
    evaluation: Entry[EvaluateFacts],
    seed: int,
) -> EvaluateFacts:
    prepared, metrics = data.prepared, copy.deepcopy(evaluation.facts.metrics)
    landmarks = read_landmarks(prepared)
    risks = predicted_risks(predictions, prepared, landmarks)
    files = (read_labels(path, ["prediction_time"]) for path in prepared.labels)
    times = np.concatenate([file["prediction_time"].to_numpy() for file in files])
    for outcome, name in enumerate(prepared.outcomes):
        rows = landmarks.at_risk(outcome) & landmarks.in_split("held_out")
        for column, days in enumerate(prepared.horizons_days):
            known, risk = landmarks[rows].outcomes(outcome, days), risks[rows, outcome, column]
            found = by_period(landmarks[rows], known, risk, times[rows], seed)
            metrics["outcomes"][name]["horizons"][str(days)]["periods"] = found
    return with_first_outcome_on_top(metrics, prepared)
