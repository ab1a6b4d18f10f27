"""Observed against predicted risk as a smooth curve, with a pointwise band.

The curve is a logistic regression on a restricted cubic spline of the risk's log odds. It is
weighted for censoring as the metrics are, and a competing event makes a control.
"""

import numpy as np
from scipy import special

from ehrpipe.evaluation.bootstrap import bootstrap
from ehrpipe.evaluation.censoring import (
    Floats,
    Integers,
    Outcomes,
    censoring_weights,
    count_subjects,
)
from ehrpipe.evaluation.metrics import logit
from ehrpipe.facts import Estimate

POINTS = 50
CASES_FOR_FOUR_KNOTS = 100  # subjects
_KNOT_QUANTILES = {3: (0.1, 0.5, 0.9), 4: (0.05, 0.35, 0.65, 0.95)}
_HIGHEST = 0.98  # beyond it the log odds run away, and the curve would end in a spike
_RIDGE = 1e-3  # keeps a resample finite in which the risks part cases from controls


def _spline(x: Floats, knots: Floats) -> Floats:
    """(len(x), columns): straight beyond the outer knots, and throughout with fewer than three."""
    span = knots[-1] - knots[0]
    x, knots = (x - knots[0]) / span, (knots - knots[0]) / span
    cubes = [(np.maximum(x - k, 0) ** 3 - np.maximum(x - 1, 0) ** 3) / (1 - k) for k in knots[:-1]]
    return np.column_stack([np.ones_like(x), x, *(cube - cubes[-1] for cube in cubes[:-1])])


def _fit(columns: Floats, cases: Floats, weights: Floats) -> Floats:
    ridge, beta = _RIDGE * np.eye(columns.shape[1]), np.zeros(columns.shape[1])
    for _ in range(100):
        fitted = special.expit(columns @ beta)
        pull = columns.T @ (weights * (cases - fitted)) - ridge @ beta
        curve = columns.T @ (columns * (weights * fitted * (1 - fitted))[:, None]) + ridge
        step = np.linalg.solve(curve, pull)
        leap = np.abs(columns @ step).max()
        beta += step / max(1, leap / 5)  # a full step overshoots where a few risks lie far out
        if leap < 1e-6:
            break
    return beta


def smooth_calibration(
    risk: Floats, known: Outcomes, subject: Integers, seed: int, fewest: int = 1
) -> list[tuple[float, Estimate]]:
    """Predicted risks, each with the observed one. Empty where the risks hardly vary.

    It leaves out 1% of the landmarks at each end, and at least `fewest`.
    """
    tail = max(0.01, fewest / len(risk))
    enough = count_subjects(subject, known.is_case) >= CASES_FOR_FOUR_KNOTS
    knots = np.unique(np.quantile(logit(risk), _KNOT_QUANTILES[4 if enough else 3]))
    lowest, highest = np.quantile(np.minimum(risk, _HIGHEST), [min(tail, 0.5), max(1 - tail, 0.5)])
    if len(knots) < 2 or lowest == highest:
        return []
    grid = np.linspace(lowest, highest, POINTS)
    columns, at_grid = _spline(logit(risk), knots), _spline(logit(grid), knots)

    def log_odds(rows: Integers, counts: Floats) -> dict[str, Floats]:
        cases = known.is_case[rows].astype(np.float64)
        weights = counts * censoring_weights(known[rows], counts)
        curves = np.array([_fit(columns[rows], cases, own) for own in weights]) @ at_grid.T
        return {str(point): curves[:, point] for point in range(POINTS)}

    found = bootstrap(log_odds, subject, known.is_case, np.random.default_rng(seed), thin=True)
    return [
        (float(predicted), Estimate(value=value, low=low, high=high))
        for predicted, at in zip(grid, found.values(), strict=True)
        if at
        for value, low, high in [special.expit([at["value"], at["low"], at["high"]]).tolist()]
    ]
