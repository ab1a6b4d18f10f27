"""The likelihood that the linear and boosted families share.

Each cause of each outcome has a score per landmark, which multiplies a baseline hazard that is
constant within a time bin. For given scores the best baseline has a closed form. Putting it in
leaves Cox's partial likelihood, with one risk set per bin.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ehrpipe.evaluation.censoring import Flags, Floats, Integers

# Prior standard deviations: of the scores' effect around 1, and of its change from bin to bin.
SLOPE_SPREAD, BIN_SLOPE_SPREAD = 0.2, 0.15


@dataclass(frozen=True, eq=False)
class RiskSets:
    """Of one cause of one outcome. A landmark that is not at risk has no exposure and no event."""

    exposure: Floats  # (landmarks, bins) the share of each bin spent at risk, stored bin by bin
    happened: Flags  # (landmarks, bins)
    weights: Floats

    @classmethod
    def of(
        cls, duration_days: Floats, is_event: Flags, weights: Floats, edges: tuple[float, ...]
    ) -> "RiskSets":
        exposure = np.clip((duration_days[:, None] - edges[:-1]) / np.diff(edges), 0, 1)
        last_bin = np.searchsorted(edges[1:-1], duration_days)  # a bin includes its right edge
        happened = is_event[:, None] & (last_bin[:, None] == np.arange(len(edges) - 1))
        return cls(np.asfortranarray(exposure), happened, weights)

    def __getitem__(self, rows: Flags | Integers) -> "RiskSets":
        return RiskSets(
            np.asfortranarray(self.exposure[rows]), self.happened[rows], self.weights[rows]
        )

    def among(self, rows: Flags) -> "RiskSets":
        """The other rows stay in place, with no weight."""
        return replace(self, weights=self.weights * rows)

    @cached_property
    def events(self) -> Floats:
        return np.asarray(self.weights * self.happened.any(axis=1))

    @cached_property
    def events_by_bin(self) -> Floats:
        return np.asarray(self.weights @ self.happened)

    def loss(self, scores: Floats) -> tuple[float, Floats]:
        """The negative log-likelihood, and each landmark's expected events.

        The loss's gradient is expected less observed events, and its curvature about the expected.
        """
        scores = scores - scores.max(initial=0)
        relative = self.weights * np.exp(scores)
        # Without BLAS, whose threads would spin beside those of torch and LightGBM.
        at_risk = np.einsum("bl,l->b", self.exposure.T, relative) + 1e-100
        loss = self.events_by_bin @ np.log(at_risk) - np.einsum("l,l->", self.events, scores)
        hazards = np.einsum("bl,b->l", self.exposure.T, self.events_by_bin / at_risk)
        return float(loss), relative * hazards

    def slopes(self, scores: Floats, landmarks_per_case: float) -> Floats:
        """(bins,): the factor that suits these scores, which no model may have been fitted to.

        It undoes too much or too little shrinkage, and lets an effect fade with time.
        """
        bins = self.exposure.shape[1]
        covariance = SLOPE_SPREAD**2 + BIN_SLOPE_SPREAD**2 * np.eye(bins)
        precision = np.linalg.inv(covariance) * landmarks_per_case
        slopes, observed = np.ones(bins), (self.weights * scores) @ self.happened
        for _ in range(10):
            relative = self._relative(scores, slopes)
            relative /= relative.sum(axis=0) + 1e-100
            mean = scores @ relative
            variance = scores**2 @ relative - mean**2
            gradient = observed - self.events_by_bin * mean - precision @ (slopes - 1)
            step = np.linalg.solve(np.diag(self.events_by_bin * variance) + precision, gradient)
            slopes += step.clip(-0.25, 0.25)
        return slopes

    def log_baseline(self, scores: Floats, slopes: Floats, edges: tuple[float, ...]) -> Floats:
        """(bins,): the log of each bin's cumulative hazard at a score of 0.

        Each bin is given half an event at the overall rate, so that an empty one stays finite.
        """
        at_risk, widths = self._relative(scores, slopes).sum(axis=0), np.diff(edges)
        daily = (self.events.sum() + 0.5) / (at_risk @ widths + edges[-1])
        return np.asarray(np.log((self.events_by_bin + 0.5) / (at_risk + 0.5 / (daily * widths))))

    def _relative(self, scores: Floats, slopes: Floats) -> Floats:
        return np.asarray(self.weights[:, None] * self.exposure * np.exp(scores[:, None] * slopes))
