"""One offset per outcome and cause, added to every logit, that makes the mean hazard right.

It is a part of its own in a stored model, so that other rates can replace it.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ehrpipe.indices import Indices
from ehrpipe.model.file_names import CALIBRATION
from ehrpipe.model.hazards import event_cells, exposure, log_softplus

# In subjects. With fewer, the offset's own error (over 14%) is worse than what it usually corrects.
MIN_EVENTS = 50
CHANCE_ERRORS = 2  # standard errors by which observed and expected events may differ by chance


@dataclass(frozen=True, eq=False)
class Calibration:
    offsets: NDArray[np.floating[Any]]  # (outcomes, causes)
    note: str

    def applied(self, logits: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
        """`logits` is (landmarks, outcomes, bins, causes)."""
        return np.asarray(logits + self.offsets[:, None])

    def save(self, folder: Path) -> None:
        document = {"offsets": self.offsets.tolist(), "note": self.note}
        (folder / CALIBRATION).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Calibration":
        document = json.loads((folder / CALIBRATION).read_bytes())
        return cls(np.array(document["offsets"], np.float64), document["note"])


def calibrate(
    logits: NDArray[np.floating[Any]],
    duration_days: NDArray[np.float64],
    event: NDArray[np.int8],
    subject: Indices,
    edges: tuple[int, ...],
) -> Calibration:
    """From the `tuning` landmarks. `duration_days` and `event` are (landmarks, outcomes).

    Training has already matched the rates of `train`, which is several times as large. So an offset
    stays 0 while chance can explain the difference, and nears the likeliest one as it grows clear.
    """
    _, outcomes, _, causes = logits.shape
    offsets, judged = np.zeros((outcomes, causes)), False
    bounds, subject = torch.tensor(edges), np.unique(subject, return_inverse=True)[1]
    for outcome, cause in np.ndindex(outcomes, causes):
        is_event = event[:, outcome] == cause + 1
        if len(np.unique(subject[is_event])) < MIN_EVENTS:
            continue
        judged, days = True, torch.tensor(duration_days[:, outcome])
        own, at_risk = torch.tensor(logits[:, outcome, :, cause]).double(), exposure(days, bounds)
        expected = (at_risk * functional.softplus(own)).sum(1).numpy()
        surplus = np.bincount(subject, is_event - expected)
        chance = CHANCE_ERRORS**2 * (surplus**2).sum()
        if surplus.sum() ** 2 > chance:
            cells = event_cells(days, torch.tensor(is_event).long(), bounds, 1)[..., 0]
            share = 1 - chance / surplus.sum() ** 2
            offsets[outcome, cause] = round(share * likeliest_offset(own, at_risk, cells), 4)
    if offsets.any():
        return Calibration(offsets, "Fitted on tuning.")
    if judged:
        return Calibration(offsets, "None needed: the rates in tuning are as expected.")
    return Calibration(
        offsets, f"Skipped: fewer than {MIN_EVENTS} subjects of tuning have an event."
    )


def likeliest_offset(logits: Tensor, at_risk: Tensor, events: Tensor) -> float:
    """Each argument is (landmarks, bins). Bisection finds where the loss's slope is 0."""
    event_logits = logits[events]
    low, high = -5.0, 5.0
    while high - low > 1e-5:
        offset = (low + high) / 2
        shifted = event_logits + offset
        rise = (at_risk * torch.sigmoid(logits + offset)).sum()
        fall = (functional.logsigmoid(shifted) - log_softplus(shifted)).exp().sum()
        low, high = (low, offset) if rise > fall else (offset, high)
    return (low + high) / 2
