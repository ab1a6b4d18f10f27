"""95% intervals from each subject's influence, since one subject's landmarks are not independent.

A subject's influence is the rate at which a statistic changes as that subject is counted more
often. The squares add up to the variance that resampling subjects would find, in a single pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from ehrpipe.evaluation.censoring import Flags, Floats, Integers, Outcomes
from ehrpipe.facts import Estimate, Followed, Size

TAIL = 0.025  # the chance on each side of an interval
_FEWEST_DEGREES = 9  # of freedom, which ten subjects have
_DECIMALS = 10  # drops the float noise that would put an exact 0.5 outside its own interval

# The ends of an interval, from its value and the reach of a symmetric one.
Ends = Callable[[float, float], tuple[float, float]]


def _symmetric(value: float, reach: float) -> tuple[float, float]:
    return value - reach, value + reach


def _symmetric_in_logarithm(value: float, reach: float) -> tuple[float, float]:
    return value / math.exp(reach / value), value * math.exp(reach / value)


def _symmetric_in_log_odds(value: float, reach: float) -> tuple[float, float]:
    log_odds, step = special.logit(value), reach / (value * (1 - value))
    return special.expit(log_odds - step), special.expit(log_odds + step)


def _wilson(value: float, reach: float) -> tuple[float, float]:
    """For as many independent trials as would give this variance."""
    pull = reach**2 / (value * (1 - value))
    centre, half = value + pull / 2, math.hypot(reach, pull / 2)
    return (centre - half) / (1 + pull), (centre + half) / (1 + pull)


@dataclass(frozen=True, eq=False)
class Statistic:
    value: float  # NaN where it is undefined
    influence: Floats  # by subject
    subjects: int = 0  # that count in it; for a ratio, in its denominator

    def __sub__(self, other: "Statistic") -> "Statistic":
        subjects = min(self.subjects, other.subjects)
        return Statistic(self.value - other.value, self.influence - other.influence, subjects)

    def __mul__(self, factor: float) -> "Statistic":
        return replace(self, value=self.value * factor, influence=self.influence * factor)

    def __truediv__(self, other: "Statistic") -> "Statistic":
        if not other.value > 0:
            return replace(self, value=math.nan)
        value = self.value / other.value
        influence = (self.influence - value * other.influence) / other.value
        return Statistic(value, influence, other.subjects)

    def error(self) -> tuple[float, float]:
        """The standard error, and the number of them that a 95% interval spans on each side.

        Where a few subjects hold most of the variance, as the cases of a rare outcome do, the
        variance is itself uncertain. Student's t allows for that, with Satterthwaite's degrees.
        """
        squares = self.influence**2
        variance = float(squares.sum())
        if variance < 1e-28:
            return 0.0, 0.0
        degrees = max(variance**2 / float((squares**2).sum()), _FEWEST_DEGREES)
        return math.sqrt(variance), float(special.stdtrit(degrees, 1 - TAIL))

    def _estimate(
        self, ends: Ends, lowest: float, highest: float, exact: float = math.nan
    ) -> Estimate | None:
        """Where all subjects agree there is no variance, which would claim certainty.

        The exact binomial limit then bounds the share of subjects who differ and were not seen,
        and those could lie at either end of the range. `exact` is a value that needs no subjects.
        """
        value, reach = round(self.value, _DECIMALS) + 0.0, math.prod(self.error())
        if not math.isfinite(value + reach):
            return None
        if round(reach, _DECIMALS) and lowest < value < highest:
            low, high = ends(value, reach)
        elif abs(value - exact) < 1e-6 or math.isinf(highest - lowest):
            low = high = value
        else:
            unseen = 1 - TAIL ** (1 / max(self.subjects, 1))
            low, high = value - unseen * (value - lowest), value + unseen * (highest - value)
        low, high = np.clip([low, high], lowest, highest).round(_DECIMALS).tolist()
        return Estimate(value=value, low=low, high=high)

    def as_number(self, lowest: float = -math.inf, highest: float = math.inf) -> Estimate | None:
        return self._estimate(_symmetric, lowest, highest)

    def as_gain(self, lowest: float = -1) -> Estimate | None:
        """Of one set of risks over another. Where they are the same, it is exactly 0."""
        return self._estimate(_symmetric, lowest, 1, exact=0)

    def as_positive(self) -> Estimate | None:
        return self._estimate(_symmetric_in_logarithm, 0, math.inf)

    def as_chance(self) -> Estimate | None:
        """The AUC of equal risks is exactly a half."""
        return self._estimate(_symmetric_in_log_odds, 0, 1, exact=0.5)

    def as_share(self) -> Estimate | None:
        return self._estimate(_wilson, 0, 1)


class Sample:
    """Landmarks whose sums are statistics. Only ratios of sums have a meaningful interval."""

    def __init__(self, known: Outcomes, subject: Integers) -> None:
        self.known = known
        numbers, self.subject = np.unique(subject, return_inverse=True)
        self.subjects = len(numbers)

    def __getitem__(self, rows: Flags | Integers) -> "Sample":
        """It has its own censoring weights."""
        return Sample(self.known[rows], self.subject[rows])

    def count(self, values: Floats | Flags) -> int:
        """The subjects with a landmark whose value is not 0."""
        return int(np.count_nonzero(np.bincount(self.subject, values)))

    def size(self) -> Followed:
        size = Size(landmarks=len(self.known), subjects=self.subjects)
        return {**size, "events": int(self.known.is_case.sum()), **self.known.in_stays()}

    def statistic(self, value: float, by_landmark: Floats | Flags, subjects: int) -> Statistic:
        """From the influence of each landmark."""
        by_subject = np.bincount(self.subject, by_landmark, self.subjects)
        return Statistic(float(value), by_subject.astype(np.float64, copy=False), subjects)

    def total(self, values: Floats | Flags | None = None) -> Statistic:
        """With no values, it counts the landmarks."""
        values = np.ones(len(self.subject)) if values is None else values
        return self.statistic(values.sum(dtype=np.float64), values, self.count(values))

    def weighted(self, values: Floats | Flags) -> Statistic:
        """The sum, weighted for censoring. It allows for the error of the weights themselves."""
        terms = self.known.weights * values
        influence = terms + self.known.influence_through_weights(terms)
        return self.statistic(terms.sum(), influence, self.count(terms))
