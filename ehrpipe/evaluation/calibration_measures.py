"""Whether predicted risks are of the right size."""

import numpy as np
from numpy.typing import ArrayLike

from ehrpipe.evaluation.incidence import cumulative_incidence
from ehrpipe.evaluation.outcomes import Flags, Floats, Integers, Outcomes, ratio, weighted_sums

MOST_GROUPS = 10
CASES_PER_GROUP = 10


def logit(risk: Floats) -> Floats:
    inside = np.clip(risk, 1e-9, 1 - 1e-9)
    return np.asarray(np.log(inside) - np.log1p(-inside))


def expit(log_odds: Floats) -> Floats:
    return np.asarray((1 + np.tanh(log_odds / 2)) / 2)


def fit_lines(
    log_odds: Floats, is_case: Flags, weights: Floats, start: ArrayLike = (0, 0)
) -> Floats:
    """(resamples, 2): intercept and slope of a logistic regression for each row of `weights`.

    The slope is infinite where the scores part cases from controls, and NaN where all are equal.
    """

    def reaches_below(lower: Flags, upper: Flags) -> Flags:
        least = np.where(lower & (weights > 0), log_odds, np.inf).min(axis=1)
        most = np.where(upper & (weights > 0), log_odds, -np.inf).max(axis=1)
        return np.asarray(least < most)

    falls, rises = reaches_below(is_case, ~is_case), reaches_below(~is_case, is_case)
    lines = np.full((len(weights), 2), start, np.float64)
    unsettled, ends = np.flatnonzero(falls & rises), [log_odds.min(), log_odds.max()]
    for _ in range(100):
        if not len(unsettled):
            break
        steps = _newton_steps(lines[unsettled], log_odds, is_case, weights[unsettled])
        # A full step overshoots where a few scores lie far out, so no fitted value may leap.
        leaps = np.abs(steps[:, :1] + steps[:, 1:] * ends).max(axis=1)
        lines[unsettled] += steps / np.maximum(1, leaps / 5)[:, None]
        unsettled = unsettled[leaps > 1e-4]
    lines[unsettled] = lines[~(falls & rises)] = np.nan
    lines[rises & ~falls, 1], lines[falls & ~rises, 1] = np.inf, -np.inf
    return lines


def _newton_steps(lines: Floats, log_odds: Floats, is_case: Flags, weights: Floats) -> Floats:
    fitted = expit(lines[:, :1] + lines[:, 1:] * log_odds)
    error, spread = weights * (is_case - fitted), weights * fitted * (1 - fitted)
    pull_0, pull_1 = (weighted_sums(error, log_odds**power) for power in range(2))
    curve_00, curve_01, curve_11 = (weighted_sums(spread, log_odds**power) for power in range(3))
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
