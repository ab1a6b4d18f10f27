"""What is known of each landmark at a horizon, and the weights that stand in for the rest.

Throughout this package, `counts` has shape (resamples, landmarks) and says how many times each
landmark is in each resample. The data as they are is one row of ones.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ehrpipe.facts import InStays
from ehrpipe.tensors.labels import CENSORED, OCCURRED

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Outcomes:
    duration_days: Floats
    event: Integers
    horizon_days: float
    # Where landmarks lie inside stays: the number of each one's stay and of its episode, or -1.
    stay: Integers | None = None
    episode: Integers | None = None

    def __len__(self) -> int:
        return len(self.event)

    def __getitem__(self, rows: Flags | Integers) -> "Outcomes":
        numbers = (None if each is None else each[rows] for each in (self.stay, self.episode))
        return Outcomes(self.duration_days[rows], self.event[rows], self.horizon_days, *numbers)

    @cached_property
    def is_case(self) -> Flags:
        """An outcome at exactly the horizon counts."""
        return np.equal(self.event, OCCURRED) & (self.duration_days <= self.horizon_days)

    @cached_property
    def is_event_free(self) -> Flags:
        """Labels are cut at the longest horizon, so censoring exactly there is full follow-up."""
        reached = np.equal(self.event, CENSORED) & (self.duration_days == self.horizon_days)
        return np.asarray(reached | (self.duration_days > self.horizon_days))

    def once(self) -> Floats:
        return np.ones((1, len(self)))

    def in_stays(self) -> InStays:
        if self.stay is None or self.episode is None:
            return {}
        episodes = count_distinct(self.episode[self.is_case])
        return {"stays": count_distinct(self.stay), "episodes": episodes}


def censoring_weights(outcomes: Outcomes, counts: Floats) -> Floats:
    """One over the chance of staying uncensored until a landmark's status was settled.

    It is 0 where censoring came before the horizon. The chance is the Kaplan-Meier estimate, in
    which events precede censoring at a tie; the weighted share of cases is then exactly the
    Aalen-Johansen estimate.
    """
    early = np.flatnonzero(~outcomes.is_event_free)
    early = early[np.lexsort((outcomes.event[early] == CENSORED, outcomes.duration_days[early]))]
    censored = outcomes.event[early] == CENSORED
    leaving = columns(counts, early)
    remaining = counts.sum(axis=1, keepdims=True) - np.cumsum(leaving, axis=1)
    # Each censored landmark hands its weight to those that remain. Counts are whole numbers, so
    # the floor of 1 only acts where nobody remains to receive it.
    inflation = np.cumprod(1 + leaving * censored / np.maximum(remaining, 1), axis=1)

    weights = np.empty_like(counts)
    weights[:] = inflation[:, -1:] if len(early) else 1
    weights[:, early] = inflation * ~censored
    return weights


def count_subjects(subject: Integers, rows: Flags | Integers) -> int:
    return len(np.unique(subject[rows]))


def count_distinct(numbers: Integers) -> int:
    """-1 stands for none."""
    return len(np.unique(numbers[numbers >= 0]))


def columns(matrix: Floats, which: Flags | Integers) -> Floats:
    """`matrix[:, which]`, but row-major, which makes every later pass several times quicker."""
    return matrix.take(np.flatnonzero(which) if which.dtype == bool else which, axis=1)


def running_sum(weights: Floats, order: Integers) -> Floats:
    """Column n holds the weight of the first n landmarks of `order`."""
    running = np.zeros((len(weights), len(order) + 1))
    np.cumsum(columns(weights, order), axis=1, out=running[:, 1:])
    return running


def weighted_sums(weights: Floats, values: Floats) -> Floats:
    """`weights @ values` without BLAS, whose threads cost 100 times the work on a busy machine."""
    return np.asarray(np.einsum("rl,l->r", weights, values))


def ratio(numerator: Floats, denominator: Floats) -> Floats:
    """NaN where there is nothing to divide by, as in a resample with no case."""
    return np.divide(
        numerator, denominator, out=np.full_like(numerator, np.nan), where=denominator > 0
    )


def cumulative_incidence(
    duration_days: ArrayLike, event: ArrayLike, at_days: ArrayLike, cause: int = 1
) -> NDArray[np.float64]:
    """The risk of `cause` up to and including each of `at_days`; `event` 0 is censoring.

    A row censored at the time of an event was at risk of it. Past the last duration the curve
    stays level, and with no rows it is 0.
    """
    event = np.asarray(event)
    times, slot, leaving = np.unique(duration_days, return_inverse=True, return_counts=True)
    at_risk = np.cumsum(leaving[::-1])[::-1]
    any_cause = np.bincount(slot[event != 0], minlength=len(times)) / at_risk
    this_cause = np.bincount(slot[event == cause], minlength=len(times)) / at_risk
    free_before = np.concatenate([[1.0], np.cumprod(1 - any_cause)])[:-1]
    curve = np.concatenate([[0.0], np.cumsum(free_before * this_cause)])
    return np.asarray(curve[np.searchsorted(times, np.asarray(at_days), side="right")])
