"""evaluate: the predictions against the labels of `held_out`, beside every member and baseline."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ehrpipe.engine.stage import stage
from ehrpipe.evaluation import evaluate as evaluation
from ehrpipe.evaluation.evaluate import Rival
from ehrpipe.evaluation.incidence import cumulative_incidence
from ehrpipe.evaluation.landmarks import Landmarks, predicted_risks, read_landmarks
from ehrpipe.evaluation.names import BOOSTING, NO_COVARIATES, PRIOR_USE
from ehrpipe.evaluation.outcomes import Floats
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.labels import NOT_AT_RISK, Prepared
from ehrpipe.tensors.vocabulary import Vocabulary


@dataclass(frozen=True)
class EvaluateFacts:
    metrics: dict[str, Any]


@stage(version=4)
def evaluate(
    folder: Path,
    data: TrainingData,
    predictions: Entry[Any],
    models: Mapping[str, Entry[Any]],
    left_out: Mapping[str, str],
    seed: int,
    device: str,
) -> EvaluateFacts:
    prepared = data.prepared
    landmarks = read_landmarks(prepared)
    rows = landmarks.in_split("held_out")
    held_out, risks = landmarks[rows], predicted_risks(predictions, prepared, landmarks)[rows]

    fitted = {name: _rival(name, e, prepared, held_out, device) for name, e in models.items()}
    fitted |= {
        name: Rival(name, "members", None, f"Left out: {why}") for name, why in left_out.items()
    }
    rivals = [rival for name, rival in fitted.items() if name != "prior-use"]
    if "prior-use" in fitted:
        crude = _crude_risks(landmarks[landmarks.in_split("train")], prepared)
        rivals += [
            Rival(NO_COVARIATES, "baselines", np.broadcast_to(crude, risks.shape)),
            replace(fitted["prior-use"], name=PRIOR_USE, role="baselines"),
            replace(fitted["boosted"], name=BOOSTING, role="baselines"),
        ]

    def measured(rows: Any) -> dict[str, Any]:
        task, others = (prepared.outcomes, prepared.horizons_days), [r[rows] for r in rivals]
        return evaluation.evaluate(held_out[rows], risks[rows], *task, others, seed)

    metrics = {"split": "held_out", **measured(slice(None))}
    if not held_out.is_new_subject.all():
        metrics["new_subjects"] = measured(held_out.is_new_subject)
    return EvaluateFacts(metrics)


def with_first_outcome_on_top(metrics: dict[str, Any], prepared: Prepared) -> EvaluateFacts:
    """For a later stage that has added to the outcomes' horizons."""
    first = metrics["outcomes"][prepared.outcomes[0]]["horizons"]
    return EvaluateFacts(metrics | {"horizons": first})


def _rival(
    name: str, entry: Entry[Any], prepared: Prepared, landmarks: Landmarks, device: str
) -> Rival:
    # These import torch, which a cached run does not need.
    from ehrpipe.model.blend import risks_of
    from ehrpipe.model.blending import logits_at
    from ehrpipe.model.hazards import time_bins
    from ehrpipe.model.scoring import open_members

    model = open_members(entry.folder, [name], Vocabulary.load(prepared.vocabulary), device)[name]
    logits, horizons = logits_at(prepared, landmarks, model.logits), prepared.horizons_days
    note = None
    if name != "behrt" and entry.facts.landmarks < entry.facts.available:
        note = f"Fitted on a sample of {entry.facts.landmarks:,} landmarks, to bound its memory."
    return Rival(name, "members", risks_of(logits, time_bins(horizons), horizons), note)


def _crude_risks(train: Landmarks, prepared: Prepared) -> Floats:
    """(outcomes, horizons): the Aalen-Johansen risk."""
    return np.array(
        [
            cumulative_incidence(days[rows], event[rows], prepared.horizons_days)
            for days, event in zip(train.duration_days.T, train.event.T, strict=True)
            for rows in [event != NOT_AT_RISK]
        ]
    )
