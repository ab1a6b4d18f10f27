"""The loss of survival training, and what it reads. That of pretraining is in pretraining.py."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ehrpipe.model.behrt.network import Behrt
from ehrpipe.model.hazards import hazard_loss
from ehrpipe.tensors.batch import Batch, send


class Share(NamedTuple):
    """The part of a batch that one network reads."""

    windows: Tensor  # into B
    landmarks: Tensor  # into N
    rows: Tensor  # of those landmarks, into `windows`


class SurvivalBatch(NamedTuple):
    batch: Batch
    shares: tuple[Share, ...]  # by network


class SurvivalLoss(nn.Module):
    """Gives the loss summed over networks, landmarks and outcomes, and the landmarks counted."""

    def __init__(self, networks: Sequence[Behrt]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, item: SurvivalBatch) -> tuple[Tensor, int]:
        device = next(self.parameters()).device
        batch = item.batch.to(device)
        losses = []
        for network, share in zip(self.networks, item.shares, strict=True):
            assert isinstance(network, Behrt)
            windows, landmarks, rows = (send(index, device) for index in share)
            inputs = batch.inputs.map(itemgetter(windows))
            logits = network(inputs, rows, batch.landmark_visits[landmarks]).flatten(0, 1)
            duration_days = batch.outcome_duration_days[landmarks].flatten()
            event = batch.outcome_event[landmarks].flatten()
            losses.append(hazard_loss(logits, duration_days, event, network.edges).sum())
        return torch.stack(losses).sum(), sum(len(share.landmarks) for share in item.shares)
