"""The loss of survival training, and what it reads. That of pretraining is in pretraining.py."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ehrpipe.model.behrt import Behrt
from ehrpipe.model.hazards import hazard_loss
from ehrpipe.model.history import History
from ehrpipe.tensors.batch import Batch, send


class SurvivalBatch(NamedTuple):
    batch: Batch
    history: History | None  # None for a model with no path for it
    counted: Tensor  # (networks, N) bool: the landmarks that count in each network's loss


class SurvivalLoss(nn.Module):
    """Gives the loss summed over the networks, landmarks and outcomes, and the landmarks counted.

    Every network reads the whole batch, so that each step has one shape and trains every weight.
    """

    def __init__(self, networks: Sequence[Behrt], penalty_share: float = 0.0) -> None:
        """`penalty_share` is the part of a network's penalty that each landmark bears."""
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self._penalty_share = penalty_share

    def forward(self, item: SurvivalBatch) -> tuple[Tensor, int]:
        device = next(self.parameters()).device
        batch, counted = item.batch.to(device), send(item.counted, device)
        history = None if item.history is None else item.history.to(device)
        labels = batch.outcome_duration_days.flatten(), batch.outcome_event.flatten()
        losses = []
        for network, own in zip(self.networks, counted, strict=True):
            assert isinstance(network, Behrt)
            logits = network(batch.inputs, batch.landmark_rows, batch.landmark_visits, history)
            each = hazard_loss(logits.flatten(0, 1), *labels, network.edges)
            losses.append(torch.where(own[:, None], each.view(logits.shape[:2]), 0).sum())
            if self.training and network.history is not None:
                penalty = network.history.penalty() * self._penalty_share * own.sum()
                losses.append(penalty - penalty.detach())  # its gradient alone
        return torch.stack(losses).sum(), int(item.counted.sum())
