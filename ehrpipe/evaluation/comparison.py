"""Whether a new model is at least about as good as the current one, on the same landmarks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ehrpipe.evaluation.bootstrap import Estimate
from ehrpipe.evaluation.censoring import Floats
from ehrpipe.evaluation.label_arrays import Landmarks
from ehrpipe.evaluation.metrics import estimate_metrics, shortfall

# The estimate may lose one margin. Its interval may reach this many, or the data cannot tell.
INTERVAL_MARGINS = 3

Result = Literal["not worse", "cannot tell", "worse", "clearly worse"]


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
    known, subjects = landmarks[rows].outcomes(outcome, days), landmarks.person[rows]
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
    horizons_days: Sequence[int],
    margin: float,
) -> tuple[Result, list[Gain]]:
    """Risks are (landmarks, outcomes, horizons). With the result come the gains that decided it.

    Each outcome is judged at the longest horizon that has enough events and controls.
    """
    by_outcome = []
    for n, name in enumerate(outcomes):
        at_each = (
            list(_gains(landmarks, new[:, n, h], current[:, n, h], n, days, name))
            for h, days in reversed(list(enumerate(horizons_days)))
        )
        by_outcome.append(next((found for found in at_each if found), []))
    gains = [gain for found in by_outcome for gain in found]
    if worse := [gain for gain in gains if gain.estimate["value"] < -margin]:
        clear = [gain for gain in worse if gain.estimate["high"] < 0]
        return ("clearly worse", clear) if clear else ("worse", worse)
    unsure = [gain for gain in gains if gain.estimate["low"] < -INTERVAL_MARGINS * margin]
    return "cannot tell" if unsure or not all(by_outcome) else "not worse", unsure or gains


def separate_losses(new: Mapping[str, Any], current: Mapping[str, Any], margin: float) -> list[str]:
    """From two models' own metrics, by outcome: the AUCs whose intervals lie a margin apart."""
    losses = []
    for (name, ours), theirs in zip(new.items(), current.values(), strict=True):
        for days, figures in ours.get("horizons", {}).items():
            auc, before = figures["auc"], theirs.get("horizons", {}).get(days, {}).get("auc")
            if auc and before and auc["high"] < before["low"] - margin:
                values = f"{auc['value']:.3f} against {before['value']:.3f}"
                losses.append(f"AUC for {name} at {days} days {values}")
    return losses
