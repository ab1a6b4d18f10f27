"""What is known of each landmark at a horizon, and the weights that stand in for the rest."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ehrpipe.facts import InStays
from ehrpipe.indices import opens_run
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
    fold: Integers | None = None  # where the risks of several folds' models are pooled

    def __len__(self) -> int:
        return len(self.event)

    def __getitem__(self, rows: Flags | Integers) -> "Outcomes":
        optional = self.stay, self.episode, self.fold
        numbers = (None if each is None else each[rows] for each in optional)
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

    @cached_property
    def _censoring(self) -> tuple[Integers, Floats, Integers]:
        """The rows censored early, in order; how many remain after each; how many precede a row.

        Events precede censoring at a tie.
        """
        early = np.flatnonzero(~self.is_event_free)
        is_lost = self.event[early] == CENSORED
        lost = early[is_lost][np.argsort(self.duration_days[early[is_lost]])]
        before = np.full(len(self), len(lost))
        before[early] = np.searchsorted(self.duration_days[lost], self.duration_days[early])
        before[lost] = np.arange(len(lost))
        return lost, sums_after(before, None, len(lost)), before

    @cached_property
    def weights(self) -> Floats:
        """One over the chance of staying uncensored until a landmark's status was settled.

        It is 0 where censoring came before the horizon. The chance is the Kaplan-Meier estimate,
        so the weighted share of cases is exactly the Aalen-Johansen estimate.
        """
        lost, remaining, before = self._censoring
        # Each censored landmark hands its weight to those that remain, if any do.
        weights = np.append(1, np.cumprod(1 + 1 / np.maximum(remaining, 1)))[before]
        weights[lost] = 0
        return np.asarray(weights)

    def influence_through_weights(self, terms: Floats) -> Floats:
        """How each landmark moves the sum of `terms`, which are in proportion to their weights.

        A censored one raises the weights of all that remain, and each of those dilutes that.
        """
        lost, remaining, before = self._censoring
        if not len(lost):
            return np.zeros(len(self))
        handed_on = sums_after(before, terms, len(lost)) / (remaining + 1)
        influence = -np.append(0, np.cumsum(handed_on / np.maximum(remaining, 1)))[before]
        influence[lost] += handed_on
        return np.asarray(influence)

    def in_stays(self) -> InStays:
        if self.stay is None or self.episode is None:
            return {}
        episodes = count_distinct(self.episode[self.is_case])
        return {"stays": count_distinct(self.stay), "episodes": episodes}


def sums_after(place: Integers, values: Floats | None, places: int) -> Floats:
    """For each of the first so many places, the sum of the values at all later ones."""
    return np.cumsum(np.bincount(place, values, places + 1)[:0:-1], dtype=np.float64)[::-1]


def count_subjects(subject: Integers, rows: Flags | Integers | slice = slice(None)) -> int:
    return int(np.count_nonzero(opens_run(np.sort(subject[rows]))))


def count_distinct(numbers: Integers) -> int:
    """-1 stands for none."""
    return count_subjects(numbers, numbers >= 0)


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
