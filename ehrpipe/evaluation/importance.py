"""The codes and values that matter most: the few from which the risks can best be told.

A short linear formula is fitted to the model's own log odds, one term at a time. That costs the
same for every kind of model, where scoring each record again without each code would take minutes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ehrpipe.evaluation.censoring import Flags, Floats, Integers, Outcomes, count_subjects
from ehrpipe.evaluation.decisions import observed_curve
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS, logit
from ehrpipe.facts import Estimate, Importance, ImportantTerm, Side, TermKind

MOST_TERMS = 12
LEAST_GAIN = 0.002  # of the variance of the log odds, for a term to be worth a line
_NORMAL_QUANTILE = 1.959964


@dataclass(frozen=True)
class Term:
    code: str
    description: str | None
    kind: TermKind


@dataclass(frozen=True, eq=False)
class Inputs:
    """What some landmarks knew, with a row for each."""

    terms: Sequence[Term]
    values: Floats  # by term: a normal score, or NaN, for a value; else 1 or 0
    background: Floats  # age, sex and the like, which are allowed for and not listed


def _sides(values: Floats) -> tuple[Flags, Flags]:
    """Those with the code and without it, or the higher and the lower half of its values.

    The median is that of these landmarks: at another site all may lie above that of training.
    """
    median = np.nanmedian(values)
    if (values > median).sum() >= (values < median).sum():
        return values > median, values <= median
    return values >= median, values < median


def _forward_selection(columns: Floats, target: Floats, least_gain: float) -> list[int]:
    """Each step takes the column that explains most of what is left. It overwrites `columns`."""
    chosen: list[int] = []
    while len(chosen) < min(MOST_TERMS, columns.shape[1]):
        sizes = np.einsum("lc,lc->c", columns, columns)
        # A column that the others have explained away holds only rounding errors.
        gains = np.where(sizes > 1e-6, (target @ columns) ** 2 / sizes.clip(1e-6), 0)
        best = int(gains.argmax())
        if gains[best] <= least_gain:
            break
        chosen.append(best)
        direction = columns[:, best] / np.sqrt(sizes[best])
        columns -= np.outer(direction, direction @ columns)
    return chosen


def _odds_ratios(
    columns: Floats, target: Floats, subject: Integers
) -> tuple[list[Estimate], Floats]:
    """Least squares, with sandwich errors clustered by subject; and the residuals."""
    solver = np.linalg.pinv(columns)
    slopes = solver @ target
    residuals, cluster = target - columns @ slopes, np.unique(subject, return_inverse=True)[1]
    errors = [np.linalg.norm(np.bincount(cluster, row * residuals)) for row in solver]
    ends = np.exp(slopes[:, None] + np.outer(errors, [0, -1, 1]) * _NORMAL_QUANTILE).tolist()
    return [Estimate(value=value, low=low, high=high) for value, low, high in ends], residuals


def _observed(rows: Flags, known: Outcomes, subject: Integers, seed: int) -> Side:
    (risk,) = observed_curve(known[rows], subject[rows], np.array([known.horizon_days]), seed)
    return {
        "landmarks": int(rows.sum()),
        "subjects": count_subjects(subject, rows),
        "events": int(known.is_case[rows].sum()),
        **known[rows].in_stays(),
        "observed": risk,
    }


def importance(
    inputs: Inputs, risk: Floats, known: Outcomes, subject: Integers, seed: int
) -> Importance:
    usable = [
        number
        for number, values in enumerate(inputs.values.T)
        if min(count_subjects(subject, side) for side in _sides(values)) >= FEWEST_SUBJECTS
    ]
    log_odds = logit(risk)
    variation = float(log_odds.var() * len(risk))
    background = np.column_stack([np.ones(len(risk)), inputs.background])
    solver = np.linalg.pinv(background)

    def beyond_background(values: Floats) -> Floats:
        return np.asarray(values - background @ (solver @ values))

    columns = beyond_background(np.nan_to_num(inputs.values[:, usable]))
    target = beyond_background(log_odds)
    chosen = _forward_selection(columns.copy(), target, max(LEAST_GAIN * variation, 1e-9))
    ratios, residuals = _odds_ratios(columns[:, chosen], target, subject)
    terms: list[ImportantTerm] = []
    for number, odds_ratio in zip((usable[place] for place in chosen), ratios, strict=True):
        above, below = (
            _observed(side, known, subject, seed) for side in _sides(inputs.values[:, number])
        )
        term = inputs.terms[number]
        terms.append(
            {
                "code": term.code,
                "description": term.description,
                "kind": term.kind,
                "odds_ratio": odds_ratio,
                "with": above,
                "without": below,
            }
        )
    return {
        "horizon_days": known.horizon_days,
        "landmarks": len(risk),
        "explained": 1 - float(residuals @ residuals) / variation if variation > 1e-9 else None,
        "terms": terms,
    }
