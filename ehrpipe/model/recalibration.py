"""One offset per cause, added to every logit, that makes the mean hazard right on `tuning`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ehrpipe.model.hazards import event_cells, exposure, log_softplus

# With fewer, the offset's own error (over 14%) is worse than what it usually corrects.
MIN_EVENTS = 50
CAUSE_NAMES = ("the outcome", "the competing event")


@dataclass(frozen=True)
class Recalibration:
    offsets: tuple[float, ...] | None  # by cause; None if no cause had enough events
    note: str


def recalibrate(
    logits: Tensor, duration_days: Tensor, event: Tensor, edges: Tensor
) -> Recalibration:
    causes = logits.shape[2]
    at_risk = exposure(duration_days, edges).double()
    cells = event_cells(duration_days, event, edges, causes)
    enough = [int(cells[..., cause].sum()) >= MIN_EVENTS for cause in range(causes)]
    if not any(enough):
        return Recalibration(None, f"Skipped: tuning has fewer than {MIN_EVENTS} events.")
    offsets = tuple(
        _likeliest_offset(logits[..., cause].double(), at_risk, cells[..., cause]) if fit else 0.0
        for cause, fit in enumerate(enough)
    )
    note = "Fitted on tuning."
    if not all(enough):
        left_out = CAUSE_NAMES[enough.index(False)]
        note = f"Fitted on tuning, except for {left_out}, which has fewer than {MIN_EVENTS} events."
    return Recalibration(offsets, note)


def _likeliest_offset(logits: Tensor, at_risk: Tensor, events: Tensor) -> float:
    """The loss is convex in the offset, so bisection on its slope finds the minimum."""
    event_logits = logits[events]
    low, high = -5.0, 5.0
    while high - low > 1e-5:
        offset = (low + high) / 2
        shifted = event_logits + offset
        rise = (at_risk * torch.sigmoid(logits + offset)).sum()
        fall = (functional.logsigmoid(shifted) - log_softplus(shifted)).exp().sum()
        low, high = (low, offset) if rise > fall else (offset, high)
    return round((low + high) / 2, 4)
