"""Whether a new model is at least about as good as the current one, on the same landmarks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ehrpipe.evaluation.bootstrap import Estimate
from ehrpipe.evaluation.landmarks import Landmarks
from ehrpipe.evaluation.metrics import estimate_metrics, shortfall
from ehrpipe.evaluation.outcomes import Floats

# The estimate may lose one margin. Its interval may reach this many, or the data cannot tell.
INTERVAL_MARGINS = 3


@dataclass(frozen=True)
class Gain:
    """Of the new model over the current one. Positive is better."""

    what: str
    estimate: Estimate

    def __str__(self) -> str:
        return "{} {value:+.3f} ({low:+.3f} to {high:+.3f})".format(self.what, **self.estimate)


def _gains(
    landmarks: Landmarks, new: Floats, current: Floats, outcome: int, days: int, name: str
) -> Iterator[Gain]:
    rows = landmarks.at_risk(outcome)
    known, subjects = landmarks[rows].outcomes(outcome, days), landmarks.subject[rows]
    if shortfall(known, subjects):
        return
    rng = np.random.default_rng(0)
    found = estimate_metrics(new[rows], known, subjects, rng, {"current": current[rows]})
    auc, loss = found["current/auc_difference"], found["current/brier_difference"]
    brier = found["current/brier"]
    if auc and loss and brier:
        yield Gain(f"AUC for {name} at {days} days", auc)
        # As a share of the current score, since a Brier score is as small as its outcome is rare.
        scale = -1 / max(brier["value"], 1e-12)
        share = Estimate(
            value=loss["value"] * scale, low=loss["high"] * scale, high=loss["low"] * scale
        )
        yield Gain(f"relative Brier score for {name} at {days} days", share)


def compare_models(
    landmarks: Landmarks,
    new: Floats,
    current: Floats,
    outcomes: Sequence[str],
    horizon_days: int,
    margin: float,
) -> tuple[Literal["not worse", "worse", "cannot tell"], list[Gain]]:
    """Risks are (landmarks, outcomes). With the result come the gains that decided it."""
    by_outcome: list[list[Any]] = [
        list(_gains(landmarks, new[:, n], current[:, n], n, horizon_days, name))
        for n, name in enumerate(outcomes)
    ]
    gains = [gain for found in by_outcome for gain in found]
    if worse := [gain for gain in gains if gain.estimate["value"] < -margin]:
        return "worse", worse
    unsure = [gain for gain in gains if gain.estimate["low"] < -INTERVAL_MARGINS * margin]
    return ("cannot tell", unsure) if unsure or not all(by_outcome) else ("not worse", gains)
