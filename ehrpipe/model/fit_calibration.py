"""Shifts a model's logits until its mean risk is the incidence observed in `train` and `tuning`.

Training matches events to time at risk, which need not make the risk at a horizon right, and a mean
of logits runs low. Both faults lie in the model's form, so the landmarks that it learnt from show
them, and those hold several times the events of `tuning` alone.
"""

from collections.abc import Sequence

import numpy as np

from ehrpipe.evaluation.incidence import cumulative_incidence
from ehrpipe.evaluation.landmarks import Landmarks
from ehrpipe.evaluation.metrics import shortfall
from ehrpipe.evaluation.outcomes import Flags
from ehrpipe.model.blend import Logits, risks_of
from ehrpipe.model.calibration import Calibration

FEWEST_TO_SHIFT = 50  # subjects; with fewer, the incidence's own error is over 14%
SCORED_LANDMARKS = 30_000  # enough for a mean risk
LARGEST_OFFSET = 3.0


def worth_scoring(landmarks: Landmarks) -> Flags:
    """All of them, or those of a share of the subjects, by their hashes."""
    return np.less(landmarks.subject / 2.0**63 * len(landmarks), SCORED_LANDMARKS)


def calibrate(
    landmarks: Landmarks,
    scored: Landmarks,
    logits: Logits,
    edges: Sequence[int],
    horizons_days: Sequence[int],
) -> Calibration:
    """`logits` are those of `scored`. An outcome goes by its longest horizon with enough events."""
    offsets, fitted = np.zeros((logits.shape[1], logits.shape[3])), []
    for outcome in range(len(offsets)):
        at_risk, own = landmarks[landmarks.at_risk(outcome)], scored.at_risk(outcome)
        for days in sorted(horizons_days, reverse=True) if own.any() else ():
            known = at_risk.outcomes(outcome, days)
            cases = len(np.unique(at_risk.person[known.is_case]))
            if cases >= FEWEST_TO_SHIFT and not shortfall(known, at_risk.person):
                observed = float(cumulative_incidence(known.duration_days, known.event, days))
                offsets[outcome, 0] = _offset(logits[own, outcome, None], edges, days, observed)
                fitted.append(outcome)
                break
    too_few = f"fewer than {FEWEST_TO_SHIFT} subjects of train and tuning have, or too few outlast"
    if not fitted:
        return Calibration(offsets, f"Skipped for an outcome that {too_few}.")
    exception = f", except for an outcome that {too_few}" * (len(fitted) < len(offsets))
    return Calibration(offsets, f"Fitted on train and tuning{exception}.")


def _offset(logits: Logits, edges: Sequence[int], days: int, observed: float) -> float:
    """Of the outcome's own logits. The risk rises with it, so bisection finds it."""
    low, high, own_cause = -LARGEST_OFFSET, LARGEST_OFFSET, np.arange(logits.shape[3]) == 0
    while high - low > 1e-4:
        middle = (low + high) / 2
        expected = risks_of(logits + middle * own_cause, edges, [days]).mean()
        low, high = (low, middle) if expected > observed else (middle, high)
    return round((low + high) / 2, 4)
