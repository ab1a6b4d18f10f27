"""The loss of piecewise-constant hazards with competing causes, as free functions on logits.

Logits are (N, K, C): N landmarks, K time bins, C causes. softplus of one is that cause's
cumulative hazard over that bin. `edges` is (K + 1,), in days from 0.
"""

import torch
from torch import Tensor
from torch.nn import functional


def exposure(duration_days: Tensor, edges: Tensor) -> Tensor:
    """(N, K): the share of each bin spent at risk."""
    return ((duration_days[:, None] - edges[:-1]) / edges.diff()).clamp(0, 1)


def event_cells(duration_days: Tensor, event: Tensor, edges: Tensor, causes: int) -> Tensor:
    """(N, K, C) bool: the bin and cause of each event. A bin includes its right edge."""
    inner = edges[1:-1]
    bins = (duration_days[:, None] > inner).sum(1)
    in_bin = bins[:, None] == torch.arange(len(inner) + 1, device=event.device)
    of_cause = event[:, None] == torch.arange(1, causes + 1, device=event.device)
    return in_bin[:, :, None] & of_cause[:, None, :]


def hazard_loss(logits: Tensor, duration_days: Tensor, event: Tensor, edges: Tensor) -> Tensor:
    """(N,): the negative log-likelihood of each landmark, less a constant."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    expected = exposure(duration_days, edges)[..., None] * functional.softplus(logits)
    observed = event_cells(duration_days, event, edges, logits.shape[2])
    return (expected - observed * log_softplus(logits)).sum((1, 2))


def log_softplus(logits: Tensor) -> Tensor:
    # Below -20 it equals its argument, and softplus would underflow further down. The clamp keeps
    # the unused branch finite, since torch.where does not stop a NaN gradient.
    return torch.where(logits < -20, logits, functional.softplus(logits.clamp(min=-20)).log())


def crude_logits(events: Tensor, at_risk: Tensor, edges: Tensor) -> Tensor:
    """(K, C) from the sums of `event_cells` (K, C) and of `exposure` (K,).

    Each cell is given one more event at the overall rate, so an empty one stays finite.
    """
    widths = edges.diff()
    daily = (events.sum(0) + 0.5) / ((at_risk * widths).sum() + edges[-1])
    hazards = (events + 1) / (at_risk[:, None] + 1 / (widths[:, None] * daily))
    return hazards + torch.log(-torch.expm1(-hazards))  # the inverse of softplus
