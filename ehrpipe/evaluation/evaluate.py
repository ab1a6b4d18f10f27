"""Scores a model's risks on the held-out landmarks. docs/evaluation.md describes the result."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ehrpipe.evaluation.baselines import BASELINES, Baseline, fit_baselines
from ehrpipe.evaluation.bootstrap import Estimate
from ehrpipe.evaluation.calibration import calibration_groups
from ehrpipe.evaluation.landmarks import Landmarks, read_landmarks
from ehrpipe.evaluation.metrics import COMPARISONS, METRICS, estimate_metrics, shortfall
from ehrpipe.evaluation.outcomes import Flags, Floats
from ehrpipe.tensors.prepared import Prepared
from ehrpipe.tensors.shards import SEXES

SPLIT = "held_out"
SEX_GROUPS = {"female": "female", "male": "male", "unknown": "unknown sex"}
AGE_BANDS_YEARS = {0: "age 0-17", 18: "age 18-44", 45: "age 45-64", 65: "age 65-79", 80: "age 80+"}


def evaluate(
    prepared: Prepared, risks: ArrayLike, *, seed: int = 0, baselines: bool = True
) -> dict[str, Any]:
    """`risks` is (labels, horizons), with the rows of the label files in order.

    The result is strict JSON. A figure that the data cannot support is None, beside a `note`.
    """
    landmarks = read_landmarks(prepared)
    risks = np.asarray(risks)
    if risks.shape != (shape := (len(landmarks), len(prepared.horizons_days))):
        raise ValueError(f"risks has shape {risks.shape}, and the labels need {shape}")
    rows = landmarks.in_split(SPLIT)
    held_out = landmarks[rows]
    risk_by_days = dict(zip(prepared.horizons_days, risks[rows].astype(np.float64).T, strict=True))

    fitted = {}
    if baselines:
        notes = {days: _obstacle(held_out, risk, days) for days, risk in risk_by_days.items()}
        scorable = [days for days, note in notes.items() if note is None]
        fitted = {
            days: dict.fromkeys(BASELINES, Baseline(None, note)) for days, note in notes.items()
        } | fit_baselines(prepared, landmarks, scorable, np.random.default_rng(seed))
    return {
        "split": SPLIT,
        "landmarks": len(held_out),
        "subjects": len(np.unique(held_out.subject)),
        "horizons": {
            str(days): _horizon(held_out, risk, days, fitted.get(days, {}), seed)
            for days, risk in risk_by_days.items()
        },
    }


def _horizon(
    landmarks: Landmarks, risk: Floats, days: int, baselines: Mapping[str, Baseline], seed: int
) -> dict[str, Any]:
    rivals = {name: found.risk for name, found in baselines.items() if found.risk is not None}
    overall, estimates = _score(landmarks, risk, days, rivals, seed)
    return {
        "days": int(days),
        **overall,
        "calibration": []
        if overall["note"]
        else calibration_groups(risk, landmarks.outcomes(days)),
        "groups": [
            {
                "name": name,
                "landmarks": int(rows.sum()),
                **_score(landmarks[rows], risk[rows], days, {}, seed)[0],
            }
            for name, rows in _groups(landmarks)
            if rows.any()
        ],
        "baselines": [
            {
                "name": name,
                "note": baseline.note,
                **{metric: estimates.get(f"{name}/{metric}") for metric in COMPARISONS},
                "verdict": _verdict(estimates.get(f"{name}/auc_difference")),
            }
            for name, baseline in baselines.items()
        ],
    }


def _score(
    landmarks: Landmarks, risk: Floats, days: int, rivals: Mapping[str, Floats], seed: int
) -> tuple[dict[str, Any], dict[str, Estimate | None]]:
    """The entry of these landmarks in the result, and every estimate made on the way."""
    outcomes = landmarks.outcomes(days)
    note = _obstacle(landmarks, risk, days)
    rng = np.random.default_rng(seed)
    estimates = {} if note else estimate_metrics(risk, outcomes, landmarks.subject, rng, rivals)
    entry = {"events": int(outcomes.is_case.sum()), "note": note}
    return entry | {metric: estimates.get(metric) for metric in METRICS}, estimates


def _obstacle(landmarks: Landmarks, risk: Floats, days: int) -> str | None:
    if not np.isfinite(risk).all():
        return "The model gave risks that are not finite numbers."
    return shortfall(landmarks.outcomes(days), landmarks.subject)


def _groups(landmarks: Landmarks) -> Iterator[tuple[str, Flags]]:
    yield "first landmark", np.diff(landmarks.subject, prepend=-1) != 0
    for sex, name in SEX_GROUPS.items():
        yield name, landmarks.sex == SEXES.index(sex)
    band = np.digitize(landmarks.age_years, list(AGE_BANDS_YEARS)) - 1
    for index, name in enumerate(AGE_BANDS_YEARS.values()):
        yield name, band == index


def _verdict(auc_difference: Estimate | None) -> str | None:
    """Of the model, against the baseline."""
    if auc_difference is None:
        return None
    if auc_difference["low"] > 0:
        return "better"
    return "worse" if auc_difference["high"] < 0 else "no clear difference"
