"""The likelihood that the linear and boosted families share.

Each cause of each outcome has a score per landmark, which multiplies a baseline hazard that is
constant within a time bin. For given scores the best baseline has a closed form. Putting it in
leaves Cox's partial likelihood, with one risk set per bin.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ehrpipe.evaluation.censoring import Flags, Floats, Integers, Outcomes
from ehrpipe.tensors.labels import CENSORED, COMPETING

# Prior standard deviations: of the scores' effect around 1, and of its change from bin to bin.
SLOPE_SPREAD, BIN_SLOPE_SPREAD = 0.2, 0.15


def time_at_risk(known: Outcomes, weights: Floats, lots: Floats) -> Floats:
    """In the sense of Fine and Gray: after a competing event, until it would have been censored.

    A landmark's lot, between 0 and 1, draws that time from the Kaplan-Meier curve of censoring.
    """
    is_censored = known.event == CENSORED
    order = np.lexsort((is_censored, known.duration_days))  # at a tie, events come first
    remaining = weights[order][::-1].cumsum()[::-1]
    uncensored = np.cumprod(1 - (weights * is_censored)[order] / remaining)
    drawn = np.searchsorted(-uncensored, -uncensored * lots[order])
    followed = np.empty(len(order))
    followed[order] = np.append(known.duration_days[order], known.horizon_days)[drawn]
    return np.where(known.event == COMPETING, followed, known.duration_days)


@dataclass(frozen=True, eq=False)
class RiskSets:
    """Of one cause of one outcome. A landmark that is not at risk has no exposure and no event.

    Where events are rare most landmarks are followed to the end, and those need no row of bins.
    """

    duration_days: Floats
    is_event: Flags
    weights: Floats
    edges: tuple[float, ...]
    outlasts: Flags  # followed for as long as any landmark is
    longest: Floats  # (bins,) the share of each bin that those spend at risk
    leaving: Integers  # the others that are at risk
    exposure: Floats  # (bins, leaving) the same for each of them
    # With these, an event counts by the share of them that it falls within. For `loss` alone.
    horizons_days: tuple[float, ...] = ()

    @classmethod
    def of(
        cls, duration_days: Floats, is_event: Flags, weights: Floats, edges: tuple[float, ...]
    ) -> "RiskSets":
        end = min(duration_days.max(initial=0), edges[-1])
        outlasts = duration_days >= end
        leaving = np.flatnonzero(~outlasts & (duration_days > 0))
        [longest] = _exposure(np.array([end]), edges)
        exposure = np.ascontiguousarray(_exposure(duration_days[leaving], edges).T)
        return cls(duration_days, is_event, weights, edges, outlasts, longest, leaving, exposure)

    def __getitem__(self, rows: Flags | Integers) -> "RiskSets":
        part = self.of(
            self.duration_days[rows], self.is_event[rows], self.weights[rows], self.edges
        )
        return replace(part, horizons_days=self.horizons_days)

    def among(self, rows: Flags) -> "RiskSets":
        """The other rows stay in place, with no weight."""
        return replace(self, weights=self.weights * rows)

    @cached_property
    def events(self) -> Floats:
        events = np.asarray(self.weights * self.is_event)
        if self.horizons_days:
            events *= (self.duration_days[:, None] <= self.horizons_days).mean(axis=1)
        return events

    @cached_property
    def events_by_bin(self) -> Floats:
        return self._by_bin(self.events)

    def loss(self, scores: Floats) -> tuple[float, Floats]:
        """The negative log-likelihood, and each landmark's expected events.

        The loss's gradient is expected less observed events, and its curvature about the expected.
        """
        relative = np.subtract(scores, scores.max(initial=0), dtype=np.float64)
        # Without BLAS, whose threads would spin beside those of torch and LightGBM.
        observed = np.einsum("l,l->", self.events, relative)
        np.exp(relative, out=relative)
        relative *= self.weights
        leaving = relative[self.leaving]
        relative *= self.outlasts
        at_risk = self.longest * relative.sum() + np.einsum("bl,l->b", self.exposure, leaving)
        at_risk += 1e-100
        hazards = self.events_by_bin / at_risk
        relative *= hazards @ self.longest
        relative[self.leaving] = leaving * np.einsum("bl,b->l", self.exposure, hazards)
        return float(self.events_by_bin @ np.log(at_risk) - observed), relative

    def slopes(self, scores: Floats, landmarks_per_case: float) -> Floats:
        """(bins,): the factor that suits these scores, which no model may have been fitted to.

        It undoes too much or too little shrinkage, and lets an effect fade with time.
        """
        bins = len(self.longest)
        covariance = SLOPE_SPREAD**2 + BIN_SLOPE_SPREAD**2 * np.eye(bins)
        precision = np.linalg.inv(covariance) * landmarks_per_case
        slopes, observed = np.ones(bins), self._by_bin(self.weights * scores)
        for _ in range(10):
            relative = self._relative(scores, slopes)
            relative /= relative.sum(axis=0) + 1e-100
            mean = scores @ relative
            variance = scores**2 @ relative - mean**2
            gradient = observed - self.events_by_bin * mean - precision @ (slopes - 1)
            step = np.linalg.solve(np.diag(self.events_by_bin * variance) + precision, gradient)
            slopes += step.clip(-0.25, 0.25)
            if np.abs(step).max() < 1e-4:
                break
        return slopes

    def log_baseline(self, scores: Floats, slopes: Floats) -> Floats:
        """(bins,): the log of each bin's cumulative hazard at a score of 0.

        Each bin is given half an event at the overall rate, so that an empty one stays finite.
        """
        at_risk, widths = self._relative(scores, slopes).sum(axis=0), np.diff(self.edges)
        daily = (self.events.sum() + 0.5) / (at_risk @ widths + self.edges[-1])
        return np.asarray(np.log((self.events_by_bin + 0.5) / (at_risk + 0.5 / (daily * widths))))

    def _relative(self, scores: Floats, slopes: Floats) -> Floats:
        exposure = _exposure(self.duration_days, self.edges)
        return np.asarray(self.weights[:, None] * exposure * np.exp(scores[:, None] * slopes))

    def _by_bin(self, amounts: Floats) -> Floats:
        """Their sums over the events of each bin, which includes its right edge."""
        last_bin = np.searchsorted(self.edges[1:-1], self.duration_days[self.is_event])
        return np.bincount(last_bin, amounts[self.is_event], len(self.longest)).astype(np.float64)


def _exposure(duration_days: Floats, edges: tuple[float, ...]) -> Floats:
    return np.asarray(np.clip((duration_days[:, None] - edges[:-1]) / np.diff(edges), 0, 1))
