"""Whether predicted risks are of the right size."""

import numpy as np

from ehrpipe.evaluation.incidence import cumulative_incidence
from ehrpipe.evaluation.outcomes import Flags, Floats, Integers, Outcomes, ratio, weighted_sums

MOST_GROUPS = 10
CASES_PER_GROUP = 10


def logit(risk: Floats) -> Floats:
    inside = np.clip(risk, 1e-9, 1 - 1e-9)
    return np.asarray(np.log(inside) - np.log1p(-inside))


def expit(log_odds: Floats) -> Floats:
    return np.asarray((1 + np.tanh(log_odds / 2)) / 2)


def fit_line(log_odds: Floats, is_case: Flags, weights: Floats) -> Floats:
    """Intercept and slope of a weighted logistic regression; NaN if there is no finite fit.

    That is so when the scores are all equal, or part the cases from the controls perfectly.
    """
    cases, controls = log_odds[is_case & (weights > 0)], log_odds[~is_case & (weights > 0)]
    overlap = len(cases) and len(controls)
    if overlap and cases.min() < controls.max() and controls.min() < cases.max():
        line = np.array([logit(weights[is_case].sum() / weights.sum()), 0])
        for _ in range(100):
            step = newton_steps(line, log_odds, is_case, weights[None])[0]
            # A full step overshoots where a few scores lie far out, so no fitted value may leap.
            leap = np.abs(step[0] + step[1] * log_odds).max()
            if not np.isfinite(leap):
                break
            line = line + step / max(1, leap / 5)
            if leap < 1e-8:
                return np.asarray(line)
    return np.full(2, np.nan)


def newton_steps(line: Floats, log_odds: Floats, is_case: Flags, weights: Floats) -> Floats:
    """(resamples, 2): one Newton step from `line` towards the fit of each row of `weights`."""
    fitted = expit(line[0] + line[1] * log_odds)
    error, spread = is_case - fitted, fitted * (1 - fitted)
    terms = (error, error * log_odds, spread, spread * log_odds, spread * log_odds**2)
    pull_0, pull_1, curve_00, curve_01, curve_11 = (weighted_sums(weights, term) for term in terms)
    determinant = curve_00 * curve_11 - curve_01**2
    intercept = ratio(curve_11 * pull_0 - curve_01 * pull_1, determinant)
    slope = ratio(curve_00 * pull_1 - curve_01 * pull_0, determinant)
    return np.stack([intercept, slope], axis=1)


def group_by_risk(risk: Floats, outcomes: Outcomes, most: int) -> Integers:
    """Each landmark's group, by quantile of risk. Few cases give few groups."""
    groups = int(np.clip(outcomes.is_case.sum() // CASES_PER_GROUP, 2, most))
    return np.searchsorted(np.quantile(risk, np.arange(1, groups) / groups), risk)


def calibration_groups(risk: Floats, outcomes: Outcomes) -> list[dict[str, float]]:
    """Mean predicted and Aalen-Johansen risk by quantile of risk. Equal risks share a group."""
    group = group_by_risk(risk, outcomes, MOST_GROUPS)
    points = []
    for index in np.unique(group):
        rows = group == index
        observed = cumulative_incidence(
            outcomes.duration_days[rows], outcomes.event[rows], outcomes.horizon_days
        )
        points.append(
            {
                "predicted": float(risk[rows].mean()),
                "observed": float(observed),
                "landmarks": int(rows.sum()),
            }
        )
    return points
