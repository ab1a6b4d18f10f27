"""Piecewise-constant hazards with competing causes, as free functions on logits.

Logits are (N, K, C): N landmarks, K time bins, C causes. softplus of one is that cause's
cumulative hazard over that bin. `edges` is (K + 1,), in days from 0.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

# Hazards change fastest just after a visit.
FIRST_YEAR_EDGES_DAYS = (3, 7, 14, 30, 60, 90, 180, 270)


def time_bins(horizons_days: Sequence[int]) -> tuple[int, ...]:
    """The bins' edges. Every horizon is one, and displaces a usual edge close beside it."""
    longest = max(horizons_days)
    usual = (*FIRST_YEAR_EDGES_DAYS, *range(365, longest, 365))
    kept = (
        edge
        for edge in usual
        if edge < longest and all(abs(edge - h) > min(edge, 365) / 10 for h in horizons_days)
    )
    return tuple(sorted({0, *kept, *horizons_days}))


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


def cumulative_incidence(logits: Tensor) -> Tensor:
    """(N, K, C) float64: the probability of each cause by the end of each bin."""
    hazards = functional.softplus(logits.double())
    total = hazards.sum(2, keepdim=True)
    event_free = (total - total.cumsum(1)).exp()  # at the bin's start
    share = hazards / total.clamp(min=torch.finfo(total.dtype).tiny)
    return (event_free * -torch.expm1(-total) * share).cumsum(1).clamp(max=1)


def crude_logits(events: Tensor, at_risk: Tensor, edges: Tensor) -> Tensor:
    """(K, C) from the sums of `event_cells` (K, C) and of `exposure` (K,).

    Each cell is given one more event at the overall rate, so an empty one stays finite.
    """
    widths = edges.diff()
    daily = (events.sum(0) + 0.5) / ((at_risk * widths).sum() + edges[-1])
    hazards = (events + 1) / (at_risk[:, None] + 1 / (widths[:, None] * daily))
    return hazards + torch.log(-torch.expm1(-hazards))  # the inverse of softplus
