"""95% intervals from each subject's influence, since one subject's landmarks are not independent.

A subject's influence is the rate at which a statistic changes as that subject is counted more
often. The squares add up to the variance that resampling subjects would find, in a single pass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from ehrpipe.evaluation.censoring import Flags, Floats, Integers, Outcomes
from ehrpipe.facts import Estimate

_FEWEST_DEGREES = 9  # of freedom, which ten subjects have
_DECIMALS = 10  # drops the float noise that would put an exact 0.5 outside its own interval


@dataclass(frozen=True, eq=False)
class Statistic:
    value: float  # NaN where it is undefined
    influence: Floats  # by subject

    def __add__(self, other: "Statistic") -> "Statistic":
        return Statistic(self.value + other.value, self.influence + other.influence)

    def __sub__(self, other: "Statistic") -> "Statistic":
        return Statistic(self.value - other.value, self.influence - other.influence)

    def __mul__(self, factor: float) -> "Statistic":
        return Statistic(self.value * factor, self.influence * factor)

    def __truediv__(self, other: "Statistic") -> "Statistic":
        if not other.value > 0:
            return Statistic(math.nan, self.influence)
        value = self.value / other.value
        return Statistic(value, (self.influence - value * other.influence) / other.value)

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
        return math.sqrt(variance), float(special.stdtrit(degrees, 0.975))

    def _estimate(self, ends: Callable[[float, float], tuple[float, float]]) -> Estimate | None:
        """`ends` is given the value, and the reach of a symmetric interval around it."""
        value, reach = round(self.value, _DECIMALS) + 0.0, math.prod(self.error())
        if not math.isfinite(value + reach):
            return None
        low, high = (round(float(end), _DECIMALS) for end in ends(value, reach))
        return Estimate(value=value, low=low, high=high)

    def as_number(self) -> Estimate | None:
        return self._estimate(lambda value, reach: (value - reach, value + reach))

    def as_positive(self) -> Estimate | None:
        """The interval is symmetric in the logarithm."""

        def ends(value: float, reach: float) -> tuple[float, float]:
            factor = math.exp(reach / value) if value > 0 else 1
            return value / factor, value * factor

        return self._estimate(ends)

    def as_chance(self) -> Estimate | None:
        """The interval is symmetric in the log odds."""

        def ends(value: float, reach: float) -> tuple[float, float]:
            if not 0 < value < 1:
                return value, value
            log_odds, step = special.logit(value), reach / (value * (1 - value))
            return special.expit(log_odds - step), special.expit(log_odds + step)

        return self._estimate(ends)

    def as_share(self, subjects: int) -> Estimate | None:
        """Wilson's interval, for as many independent trials as would give this variance.

        Where none or all of the `subjects` count there is no variance, which would claim
        certainty. The exact binomial limit stands in.
        """

        def ends(value: float, reach: float) -> tuple[float, float]:
            if not 0 < value < 1:
                limit = 0.025 ** (1 / max(subjects, 1))
                return (limit, 1) if value else (0, 1 - limit)
            pull = reach**2 / (value * (1 - value))
            centre, half = value + pull / 2, math.hypot(reach, pull / 2)
            return (centre - half) / (1 + pull), (centre + half) / (1 + pull)

        return self._estimate(ends)


class Sample:
    """Landmarks whose sums are statistics. Only ratios of sums have a meaningful interval."""

    def __init__(self, known: Outcomes, subject: Integers) -> None:
        self.known = known
        numbers, self.subject = np.unique(subject, return_inverse=True)
        self.subjects = len(numbers)

    def statistic(self, value: float, by_landmark: Floats | Flags) -> Statistic:
        """From the influence of each landmark."""
        by_subject = np.bincount(self.subject, by_landmark, self.subjects)
        return Statistic(float(value), by_subject.astype(np.float64, copy=False))

    def total(self, values: Floats | Flags | None = None) -> Statistic:
        """With no values, it counts the landmarks."""
        values = np.ones(len(self.subject)) if values is None else values
        return self.statistic(values.sum(dtype=np.float64), values)

    def weighted(self, values: Floats | Flags) -> Statistic:
        """The sum, weighted for censoring. It allows for the error of the weights themselves."""
        terms = self.known.weights * values
        return self.statistic(terms.sum(), terms + self.known.influence_through_weights(terms))
