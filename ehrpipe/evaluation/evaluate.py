"""Scores risks against labels, beside those of rival models. docs/evaluation.md has the result.

It sees no model: all risks come as arrays of (landmarks, outcomes, horizons).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ehrpipe.evaluation.bootstrap import Estimate
from ehrpipe.evaluation.calibration_measures import calibration_groups
from ehrpipe.evaluation.landmarks import Landmarks
from ehrpipe.evaluation.metrics import COMPARISONS, METRICS, estimate_metrics, shortfall
from ehrpipe.evaluation.outcomes import Flags, Floats, Outcomes
from ehrpipe.indices import opens_run
from ehrpipe.tensors.shards import SEXES

SEX_GROUPS = {"female": "female", "male": "male", "unknown": "unknown sex"}
AGE_BANDS_YEARS = {0: "age 0-17", 18: "age 18-44", 45: "age 45-64", 65: "age 65-79", 80: "age 80+"}


@dataclass(frozen=True, eq=False)
class Rival:
    """A model whose risks are compared with those under evaluation, on the same resamples."""

    name: str
    role: Literal["members", "baselines"]  # the list of the result that it goes in
    risks: Floats | None  # None if it was left out, and `note` says why
    note: str | None = None

    def __getitem__(self, index: Any) -> "Rival":
        return self if self.risks is None else replace(self, risks=self.risks[index])


def evaluate(
    landmarks: Landmarks,
    risks: Floats,
    outcomes: Sequence[str],
    horizons_days: Sequence[int],
    rivals: Sequence[Rival] = (),
    seed: int = 0,
) -> dict[str, Any]:
    """Strict JSON. A figure that the data cannot support is None, beside a `note`.

    Each outcome is scored on the landmarks that are at risk of it. The first one's results also
    stand at the top, where a task with one outcome has them.
    """
    if risks.shape != (shape := (len(landmarks), len(outcomes), len(horizons_days))):
        raise ValueError(f"risks has shape {risks.shape}, and the labels need {shape}")
    by_outcome = {}
    for outcome, name in enumerate(outcomes):
        rows = landmarks.at_risk(outcome)
        at_risk, horizons = landmarks[rows], {}
        for column, days in enumerate(horizons_days):
            cell, known = (rows, outcome, column), at_risk.outcomes(outcome, days)
            others = [rival[cell] for rival in rivals]
            horizons[str(days)] = _horizon(at_risk, known, risks[cell], others, seed)
        by_outcome[name] = _size(at_risk) | {"horizons": horizons}
    first = by_outcome[outcomes[0]]["horizons"]
    return _size(landmarks) | {"horizons": first, "outcomes": by_outcome}


def _size(landmarks: Landmarks) -> dict[str, Any]:
    return {"landmarks": len(landmarks), "subjects": len(np.unique(landmarks.subject))}


def _horizon(
    landmarks: Landmarks, known: Outcomes, risk: Floats, rivals: Sequence[Rival], seed: int
) -> dict[str, Any]:
    others = {rival.name: rival.risks for rival in rivals if rival.risks is not None}
    overall, estimates = score_risks(landmarks, known, risk, others, seed)
    compared: dict[str, list[dict[str, Any]]] = {"members": [], "baselines": []}
    for rival in rivals:
        figures = {metric: estimates.get(f"{rival.name}/{metric}") for metric in COMPARISONS}
        entry = {"name": rival.name, "note": overall["note"] or rival.note, **figures}
        compared[rival.role].append(entry | {"verdict": verdict_of(figures["auc_difference"])})
    return {
        "days": int(known.horizon_days),
        **overall,
        "calibration": [] if overall["note"] else calibration_groups(risk, known),
        "groups": [
            {
                "name": name,
                "landmarks": int(rows.sum()),
                **score_risks(landmarks[rows], known[rows], risk[rows], {}, seed)[0],
            }
            for name, rows in _groups(landmarks)
            if rows.any()
        ],
        **compared,
    }


def score_risks(
    landmarks: Landmarks, known: Outcomes, risk: Floats, rivals: Mapping[str, Floats], seed: int
) -> tuple[dict[str, Any], dict[str, Estimate | None]]:
    """The entry of these landmarks in the result, and every estimate made on the way."""
    note = shortfall(known, landmarks.person)
    if not np.isfinite(risk).all():
        note = "The model gave risks that are not finite numbers."
    rng = np.random.default_rng(seed)
    estimates = {} if note else estimate_metrics(risk, known, landmarks.person, rng, rivals)
    entry = {"events": int(known.is_case.sum()), "note": note}
    return entry | {metric: estimates.get(metric) for metric in METRICS}, estimates


def _groups(landmarks: Landmarks) -> Iterator[tuple[str, Flags]]:
    yield "first landmark", opens_run(landmarks.subject)
    for sex, name in SEX_GROUPS.items():
        yield name, landmarks.sex == SEXES.index(sex)
    band = np.digitize(landmarks.age_years, list(AGE_BANDS_YEARS)) - 1
    for index, name in enumerate(AGE_BANDS_YEARS.values()):
        yield name, band == index


def verdict_of(auc_difference: Estimate | None) -> str | None:
    """Of the model, against the rival."""
    if auc_difference is None:
        return None
    if auc_difference["low"] > 0:
        return "better"
    return "worse" if auc_difference["high"] < 0 else "no clear difference"
