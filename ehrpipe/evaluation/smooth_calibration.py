"""Observed against predicted risk as a smooth curve, with a pointwise band.

The curve is a logistic regression on a restricted cubic spline of the risk's log odds. It is
weighted for censoring as the metrics are, and a competing event makes a control.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special

from ehrpipe.evaluation.censoring import Floats
from ehrpipe.evaluation.intervals import Sample, Statistic
from ehrpipe.evaluation.metrics import fit_logistic, logit
from ehrpipe.facts import Estimate

POINTS = 50
CASES_FOR_FOUR_KNOTS = 100  # subjects
_KNOT_QUANTILES = {3: (0.1, 0.5, 0.9), 4: (0.05, 0.35, 0.65, 0.95)}
_HIGHEST = 0.98  # beyond it the log odds run away, and the curve would end in a spike
_RIDGE = 1e-3  # keeps the curve finite where the risks part cases from controls

Curve = Sequence[tuple[float, Estimate]]  # predicted risks, each with the observed one


def _spline(x: Floats, knots: Floats) -> Floats:
    """(len(x), columns): straight beyond the outer knots, and throughout with fewer than three."""
    span = knots[-1] - knots[0]
    x, knots = (x - knots[0]) / span, (knots - knots[0]) / span
    cubes = [(np.maximum(x - k, 0) ** 3 - np.maximum(x - 1, 0) ** 3) / (1 - k) for k in knots[:-1]]
    return np.column_stack([np.ones_like(x), x, *(cube - cubes[-1] for cube in cubes[:-1])])


def smooth_calibration(risk: Floats, sample: Sample, fewest: int = 1) -> Curve:
    """Empty where the risks hardly vary.

    It leaves out 1% of the landmarks at each end, and at least `fewest`.
    """
    tail = max(0.01, fewest / len(risk))
    enough = sample.count(sample.known.is_case) >= CASES_FOR_FOUR_KNOTS
    knots = np.unique(np.quantile(logit(risk), _KNOT_QUANTILES[4 if enough else 3]))
    lowest, highest = np.quantile(np.minimum(risk, _HIGHEST), [min(tail, 0.5), max(1 - tail, 0.5)])
    if len(knots) < 2 or lowest == highest:
        return []
    grid = np.linspace(lowest, highest, POINTS)
    fit = fit_logistic(_spline(logit(risk), knots).T, sample, _RIDGE)
    beta, influence = np.array([b.value for b in fit]), np.array([b.influence for b in fit])
    return [
        (float(predicted), Estimate(value=value, low=low, high=high))
        for predicted, row in zip(grid, _spline(logit(grid), knots), strict=True)
        if (at := Statistic(float(row @ beta), row @ influence).as_number())
        for value, low, high in [special.expit([at["value"], at["low"], at["high"]]).tolist()]
    ]
