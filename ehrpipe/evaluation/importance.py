"""The codes and values that matter most: the few from which the risks can best be told.

A short linear formula is fitted to the model's own log odds, one term at a time. That costs the
same for every kind of model, where scoring each record again without each code would take minutes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ehrpipe.evaluation.calibration_fit import logit
from ehrpipe.evaluation.censoring import Flags, Floats
from ehrpipe.evaluation.decisions import observed_curve
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS
from ehrpipe.facts import Estimate, Importance, ImportantTerm, Side, Term

MOST_TERMS = 12
LEAST_GAIN = 0.002  # of the variance of the log odds, for a term to be worth a line


@dataclass(frozen=True, eq=False)
class Inputs:
    """What some landmarks knew, with a row for each."""

    terms: Sequence[Term]
    values: Floats  # by term: a normal score, or NaN, for a value; else 1 or 0
    background: Floats  # age, sex and the like, which are allowed for and not listed

    def __getitem__(self, rows: Flags) -> "Inputs":
        return Inputs(self.terms, self.values[rows], self.background[rows])


def _sides(values: Floats) -> tuple[Flags, Flags]:
    """Those with the code and without it, or the higher and the lower half of its values.

    The median is that of these landmarks: at another site all may lie above that of training.
    """
    median = np.nanmedian(values)
    if (values > median).sum() >= (values < median).sum():
        return values > median, values <= median
    return values >= median, values < median


def _forward_selection(
    columns: Floats, basis: Floats, target: Floats, is_usable: Callable[[int], bool]
) -> list[int]:
    """Each step takes the column that explains most of what is left of `target`.

    `basis` is orthonormal, and spans what is allowed for from the start.
    """
    least_gain = max(LEAST_GAIN * target.var() * len(target), 1e-9)
    # Both are of the part of each column that the basis does not explain.
    sizes = np.einsum("lc,lc->c", columns, columns) - ((basis.T @ columns) ** 2).sum(axis=0)
    overlaps = _beyond(basis, target) @ columns
    chosen: list[int] = []
    while len(chosen) < min(MOST_TERMS, len(sizes)):
        # A column that the others have explained away holds only rounding errors.
        gains = np.where(sizes > 1e-6, overlaps**2 / sizes.clip(1e-6), 0)
        best = int(gains.argmax())
        if gains[best] <= least_gain:
            break
        if is_usable(best):
            chosen.append(best)
            direction = _beyond(basis, columns[:, best]) / np.sqrt(sizes[best])
            basis, along = np.column_stack([basis, direction]), direction @ columns
            sizes -= along**2
            overlaps -= along * (direction @ target)
        sizes[best] = 0
    return chosen


def _beyond(basis: Floats, values: Floats) -> Floats:
    return np.asarray(values - basis @ (basis.T @ values))


def _odds_ratios(columns: Floats, target: Floats, sample: Sample) -> tuple[list[Estimate], Floats]:
    """Least squares, with sandwich errors clustered by subject; and the residuals."""
    solver = np.linalg.pinv(columns)
    slopes = solver @ target
    residuals = target - columns @ slopes
    reaches = [np.prod(sample.total(row * residuals).error()) for row in solver]
    ends = np.exp(slopes[:, None] + np.outer(reaches, [0, -1, 1])).tolist()
    return [Estimate(value=value, low=low, high=high) for value, low, high in ends], residuals


def _observed(sample: Sample) -> Side:
    return {**sample.size(), "observed": observed_curve(sample, [sample.known.horizon_days])[0]}


def importance(inputs: Inputs, risk: Floats, sample: Sample) -> Importance:
    def is_usable(number: int) -> bool:
        return min(map(sample.count, _sides(inputs.values[:, number]))) >= FEWEST_SUBJECTS

    log_odds, columns = logit(risk), np.where(np.isnan(inputs.values), 0, inputs.values)
    variation = float(log_odds.var() * len(risk))
    axes, lengths, _ = np.linalg.svd(
        np.column_stack([np.ones(len(risk)), inputs.background]), full_matrices=False
    )
    basis = axes[:, lengths > 1e-6 * lengths[0]]  # the features have single precision
    chosen = _forward_selection(columns, basis, log_odds, is_usable)
    ratios, residuals = _odds_ratios(
        _beyond(basis, columns[:, chosen]), _beyond(basis, log_odds), sample
    )

    def described(number: int, odds_ratio: Estimate) -> ImportantTerm:
        above, below = (_observed(sample[side]) for side in _sides(inputs.values[:, number]))
        return {**inputs.terms[number], "odds_ratio": odds_ratio, "with": above, "without": below}

    return {
        "horizon_days": sample.known.horizon_days,
        "landmarks": len(risk),
        "explained": 1 - float(residuals @ residuals) / variation if variation > 1e-9 else None,
        "terms": list(map(described, chosen, ratios)),
    }
