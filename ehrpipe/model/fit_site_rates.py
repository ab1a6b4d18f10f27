"""Fits a site's rates to a model's risks, and measures the gain on subjects left out of the fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ehrpipe.evaluation.incidence import cumulative_incidence
from ehrpipe.evaluation.landmarks import Landmarks
from ehrpipe.evaluation.metrics import estimate_metrics, shortfall
from ehrpipe.evaluation.outcomes import Floats, Outcomes
from ehrpipe.model.site_rates import SiteRates, factor_for
from ehrpipe.tensors.folds import FOLDS

# Subjects with the outcome. With fewer, a factor's own error is over 20%.
FEWEST_TO_RESCALE = 25


@dataclass(frozen=True)
class OutcomeRates:
    factors: list[float]  # by horizon; all 1 where no horizon can be fitted
    gain: list[dict[str, Any]]  # by horizon; empty likewise


def _lenders(landmarks: Landmarks, known: Sequence[Outcomes]) -> list[int]:
    """For each horizon, the nearest one that can be fitted. Empty if none can."""
    fitted = [
        column
        for column, outcomes in enumerate(known)
        if len(np.unique(landmarks.person[outcomes.is_case])) >= FEWEST_TO_RESCALE
        and not shortfall(outcomes, landmarks.person)
    ]
    columns = range(len(known)) if fitted else ()
    return [min(fitted, key=lambda other: abs(other - column)) for column in columns]


def _factor(risk: Floats, known: Outcomes) -> float:
    observed = cumulative_incidence(known.duration_days, known.event, known.horizon_days)
    return factor_for(risk, float(observed))


def fit_outcome(
    landmarks: Landmarks, risks: Floats, outcome: int, horizons_days: tuple[int, ...], seed: int
) -> OutcomeRates:
    """`risks` is (landmarks, horizons). All of these landmarks are at risk of the outcome."""
    known = [landmarks.outcomes(outcome, days) for days in horizons_days]
    lenders = _lenders(landmarks, known)
    if not lenders:
        return OutcomeRates([1.0] * len(known), [])

    def factors(rows: Any) -> list[float]:
        own = {n: _factor(risks[rows, n], known[n][rows]) for n in set(lenders)}
        return [own[lender] for lender in lenders]

    # Each subject's new risks come from factors that were fitted to the other folds.
    fold, after = landmarks.person % FOLDS, np.empty_like(risks)
    for number in range(FOLDS):
        rates = SiteRates(horizons_days, np.array([factors(fold != number)]))
        after[fold == number] = rates.applied(risks[fold == number, None], horizons_days)[:, 0]

    final, gain = factors(slice(None)), []
    for n, days in enumerate(horizons_days):
        note, rng = shortfall(known[n], landmarks.person), np.random.default_rng(seed)
        before = {"before": risks[:, n]}
        found = (
            {} if note else estimate_metrics(after[:, n], known[n], landmarks.person, rng, before)
        )
        gain.append(
            {
                "days": days,
                "factor": final[n],
                "fitted_at_days": horizons_days[lenders[n]],
                "observed_expected_before": found.get("before/observed_expected"),
                "observed_expected_after": found.get("observed_expected"),
                "brier_before": found.get("before/brier"),
                "brier_after": found.get("brier"),
                "brier_difference": found.get("before/brier_difference"),
            }
        )
    return OutcomeRates(final, gain)
