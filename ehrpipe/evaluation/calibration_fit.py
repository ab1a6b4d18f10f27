"""Whether risks are of the right size: the calibration slope, groups by risk, and a smooth curve.

The slope and the curve are logistic regressions on the risk's log odds, the curve on a restricted
cubic spline of them. Both are weighted for censoring, and a competing event makes a control.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special

from ehrpipe.evaluation.censoring import Flags, Floats, Integers, Outcomes, cumulative_incidence
from ehrpipe.evaluation.intervals import Sample, Statistic
from ehrpipe.facts import CalibrationPoint, Estimate

MOST_CALIBRATION_GROUPS = 10
CASES_PER_GROUP = 10
POINTS = 50  # of the smooth curve
CASES_FOR_FOUR_KNOTS = 100  # subjects
_KNOT_QUANTILES = {3: (0.1, 0.5, 0.9), 4: (0.05, 0.35, 0.65, 0.95)}
_HIGHEST = 0.98  # beyond it the log odds run away, and the curve would end in a spike
_RIDGE = 1e-3  # keeps the curve finite where the risks part cases from controls

Curve = Sequence[tuple[float, Estimate]]  # predicted risks, each with the observed one


def logit(risk: Floats) -> Floats:
    return np.asarray(special.logit(np.clip(risk, 1e-9, 1 - 1e-9), dtype=np.float64))


def fit_logistic(columns: Floats, sample: Sample, ridge: float = 0) -> list[Statistic]:
    """The coefficients of a weighted regression of being a case on (columns, landmarks)."""
    is_case, weights = sample.known.is_case, sample.known.weights
    beta, penalty = np.zeros(len(columns)), ridge * np.eye(len(columns))
    # `einsum` does without BLAS, whose threads cost 100 times the work on a busy machine.
    log_odds = np.zeros(len(weights))
    for _ in range(100):
        fitted = special.expit(log_odds)
        spread = weights * fitted * (1 - fitted)
        curve = np.einsum("al,bl->ab", columns * spread, columns) + penalty
        pull = np.einsum("cl,l->c", columns, weights * (is_case - fitted)) - penalty @ beta
        inverse = np.linalg.pinv(curve, hermitian=True)
        change = np.einsum("c,cl->l", inverse @ pull, columns)
        leap = np.abs(change).max()
        share = 1 / max(1, leap / 5)  # a full step overshoots where a few risks lie far out
        beta += share * inverse @ pull
        log_odds += share * change
        if leap < 1e-5:
            break
    pulls = np.einsum("ac,cl->al", inverse, columns)
    # A landmark draws the fit towards itself, which makes its own error look too small.
    leverage = spread * (pulls * columns).sum(axis=0)
    errors = (is_case - fitted) / np.sqrt(1 - leverage.clip(max=0.99))
    return [
        Statistic(float(value), sample.weighted(errors * own).influence)
        for value, own in zip(beta, pulls, strict=True)
    ]


def calibration_slope(risk: Floats, sample: Sample) -> Estimate | None:
    """None where the risks part cases from controls, or are all equal."""
    known, log_odds = sample.known, logit(risk)
    cases, controls = log_odds[known.is_case], log_odds[~known.is_case & (known.weights > 0)]
    if not (
        cases.min(initial=np.inf) < controls.max(initial=-np.inf)
        and controls.min(initial=np.inf) < cases.max(initial=-np.inf)
    ):
        return None
    spread = float(log_odds.std())
    columns = np.stack([np.ones(len(risk)), (log_odds - log_odds.mean()) / spread])
    return (fit_logistic(columns, sample)[1] * (1 / spread)).as_number()


def group_by_risk(risk: Floats, outcomes: Outcomes, most: int) -> Integers:
    """Each landmark's group, by quantile of risk. Few cases give few groups."""
    groups = int(np.clip(outcomes.is_case.sum() // CASES_PER_GROUP, 2, most))
    return np.searchsorted(np.quantile(risk, np.arange(1, groups) / groups), risk)


def calibration_groups(risk: Floats, outcomes: Outcomes) -> list[CalibrationPoint]:
    """Mean predicted and Aalen-Johansen risk by quantile of risk. Equal risks share a group."""
    group = group_by_risk(risk, outcomes, MOST_CALIBRATION_GROUPS)

    def point(rows: Flags) -> CalibrationPoint:
        own, predicted = outcomes[rows], float(risk[rows].mean())
        observed = cumulative_incidence(own.duration_days, own.event, own.horizon_days)
        return {"predicted": predicted, "observed": float(observed), "landmarks": len(own)}

    return [point(group == index) for index in np.unique(group)]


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
