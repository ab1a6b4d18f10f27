"""Simpler models on the same landmarks: fitted on `train`, tuned on `tuning`."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ehrpipe.evaluation.calibration import expit
from ehrpipe.evaluation.features import NO_CODES, Matrix, choose_codes, feature_matrix
from ehrpipe.evaluation.incidence import cumulative_incidence
from ehrpipe.evaluation.landmarks import Landmarks
from ehrpipe.evaluation.metrics import shortfall
from ehrpipe.evaluation.outcomes import Floats, Outcomes, censoring_weights
from ehrpipe.tensors.prepared import Prepared

NO_COVARIATES = "no covariates"
PRIOR_USE = "age, sex and prior use"
BOOSTING = "gradient boosting on code counts"
BASELINES = (NO_COVARIATES, PRIOR_USE, BOOSTING)

# Bounds the dense feature matrix, at about 0.2 GB.
MOST_LANDMARKS = 200_000


@dataclass(frozen=True, eq=False)
class Baseline:
    risk: Floats | None  # for each held-out landmark; None if skipped, and `note` says why
    note: str | None = None


def fit_baselines(
    prepared: Prepared, landmarks: Landmarks, horizons_days: Sequence[int], rng: np.random.Generator
) -> dict[int, dict[str, Baseline]]:
    """Each of `BASELINES`, by horizon."""
    train = landmarks[landmarks.in_split("train")]
    held_out = int(landmarks.in_split("held_out").sum())
    fitted: dict[int, dict[str, Baseline]] = {}
    for days in horizons_days:
        if reason := shortfall(train.outcomes(days), train.subject):
            fitted[days] = dict.fromkeys(BASELINES, Baseline(None, f"Skipped for train. {reason}"))
        else:
            risk = cumulative_incidence(train.duration_days, train.event, days)
            fitted[days] = {NO_COVARIATES: Baseline(np.full(held_out, risk))}

    open_days = sorted((days for days in fitted if BOOSTING not in fitted[days]), reverse=True)
    if open_days and (reason := _library_problem()):
        for days in open_days:
            fitted[days] |= dict.fromkeys((PRIOR_USE, BOOSTING), Baseline(None, reason))
    elif open_days:
        for days, learned in _learn(prepared, landmarks, open_days, rng).items():
            fitted[days] |= learned
    return fitted


def _library_problem() -> str | None:
    remedy = "Install scikit-learn 1.7 or newer."
    try:
        from sklearn.ensemble import HistGradientBoostingClassifier
    except ImportError:
        return f"Skipped: scikit-learn cannot be imported. {remedy}"
    if "X_val" not in inspect.signature(HistGradientBoostingClassifier.fit).parameters:
        return f"Skipped: this scikit-learn cannot stop early on the tuning split. {remedy}"
    return None


def _learn(
    prepared: Prepared, landmarks: Landmarks, longest_first: Sequence[int], rng: np.random.Generator
) -> dict[int, dict[str, Baseline]]:
    from ehrpipe.evaluation.learners import Examples, LogOdds, fit_boosting, fit_logistic

    def examples(split: Landmarks, features: Matrix, days: int) -> Examples | None:
        outcomes = split.outcomes(days)
        if shortfall(outcomes, split.subject):
            return None
        weights = _weights(outcomes)
        known = weights > 0
        return Examples(features[known], outcomes.is_case[known], weights[known])

    train, tuning = (_sample(landmarks, split, rng) for split in ("train", "tuning"))
    # Codes are chosen for what they add to age, sex and prior use. Against the bare outcome, every
    # common code would stand out, as a proxy for the length of the record.
    basic = feature_matrix(prepared, train, NO_CODES)
    longest = train.outcomes(longest_first[0])
    known = examples(train, basic, longest_first[0])
    expected = expit(fit_logistic(known, None)(basic)) if known else np.zeros(len(train))
    codes = choose_codes(prepared, train, _weights(longest) * (longest.is_case - expected))
    train_features = feature_matrix(prepared, train, codes)
    tuning_features = feature_matrix(prepared, tuning, codes)

    sampled = len(train) < landmarks.in_split("train").sum()
    scorers: dict[tuple[int, str], LogOdds] = {}
    notes: dict[int, list[str]] = {}
    boosted = None
    for days in longest_first:
        notes[days] = [f"Fitted on {len(train):,} train landmarks drawn at random."] * int(sampled)
        fit_on, tune_on = (
            examples(train, train_features, days),
            examples(tuning, tuning_features, days),
        )
        if fit_on is None:
            notes[days].append("Skipped: too few of them have an event.")
            continue
        if tune_on is None:
            notes[days].append("Not tuned: the tuning split has too few events.")
        scorers[days, PRIOR_USE] = fit_logistic(fit_on, tune_on)
        scorers[days, BOOSTING] = boosted = fit_boosting(fit_on, tune_on, boosted)

    held_out = landmarks[landmarks.in_split("held_out")]
    risks = {key: np.empty(len(held_out)) for key in scorers}
    for start in range(0, len(held_out), MOST_LANDMARKS):
        rows = slice(start, start + MOST_LANDMARKS)
        features = feature_matrix(prepared, held_out[rows], codes)
        for key, scorer in scorers.items():
            risks[key][rows] = expit(scorer(features))
    return {
        days: {
            name: Baseline(risks.get((days, name)), " ".join(note) or None)
            for name in (PRIOR_USE, BOOSTING)
        }
        for days, note in notes.items()
    }


def _sample(landmarks: Landmarks, split: str, rng: np.random.Generator) -> Landmarks:
    rows = np.flatnonzero(landmarks.in_split(split))
    return landmarks[np.sort(rng.permutation(rows)[:MOST_LANDMARKS])]


def _weights(outcomes: Outcomes) -> Floats:
    return np.asarray(censoring_weights(outcomes, outcomes.once())[0])
