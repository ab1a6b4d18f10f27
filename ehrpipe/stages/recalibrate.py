"""recalibrate: the factors that bring a model's risks to the rates of some labelled data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehrpipe.engine.stage import stage
from ehrpipe.evaluation.landmarks import predicted_risks, read_landmarks
from ehrpipe.model.fit_site_rates import fit_outcome
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData


@dataclass(frozen=True)
class RecalibrateFacts:
    factors: list[list[float]]  # (outcomes, horizons)
    gain: dict[str, list[dict[str, Any]]]  # by outcome; empty for one with too few events


@stage(version=2)
def recalibrate(
    folder: Path, data: TrainingData, predictions: Entry[Any], seed: int
) -> RecalibrateFacts:
    prepared = data.prepared
    landmarks = read_landmarks(prepared)
    risks, fits = predicted_risks(predictions, prepared, landmarks), {}
    for outcome, name in enumerate(prepared.outcomes):
        rows = landmarks.at_risk(outcome) & landmarks.in_split("held_out")
        fits[name] = fit_outcome(
            landmarks[rows], risks[rows, outcome], outcome, prepared.horizons_days, seed
        )
    return RecalibrateFacts(
        [fit.factors for fit in fits.values()], {name: fit.gain for name, fit in fits.items()}
    )
