"""The whole model: the encoder, then an MLP that gives each visit its hazard logits."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.config.model import ModelSettings
from ehrpipe.model.encoder import Encoder
from ehrpipe.model.hazards import hazard_loss
from ehrpipe.tensors.batch import Batch, Inputs

# A single bin sees few events, so its own departure from proportional hazards is learnt slowly.
PER_BIN_SCALE = 0.25


class HazardHead(nn.Module):
    def __init__(self, width: int, bins: int, causes: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, width)
        # At 0, the model starts out as its baseline: the crude rates.
        self.all_bins = nn.Parameter(torch.zeros(1, causes, width))
        self.per_bin = nn.Parameter(torch.zeros(bins, causes, width))
        self.baseline = nn.Parameter(torch.zeros(bins, causes))

    def forward(self, visits: Tensor) -> Tensor:
        """(N, width) to (N, bins, causes), in float32: bf16 cannot tell close risks apart."""
        with torch.autocast(visits.device.type, enabled=False):
            hidden = functional.gelu(self.hidden(visits.float()))
            weight = self.all_bins + PER_BIN_SCALE * self.per_bin
            return torch.einsum("nw,kcw->nkc", hidden, weight) + self.baseline


class SurvivalModel(nn.Module):
    edges: Tensor

    def __init__(
        self, settings: ModelSettings, vocabulary_size: int, edges_days: Sequence[int], causes: int
    ) -> None:
        super().__init__()
        self.encoder = Encoder(settings, vocabulary_size)
        self.head = HazardHead(settings.dimensions.width, len(edges_days) - 1, causes)
        self.register_buffer("edges", torch.tensor(edges_days).float(), persistent=False)

    def forward(self, inputs: Inputs, rows: Tensor, visit_ids: Tensor) -> Tensor:
        """Logits (N, bins, causes) of visit `visit_ids[n]` of window `rows[n]`."""
        logits: Tensor = self.head(self.embed(inputs, rows, visit_ids))
        return logits

    def embed(self, inputs: Inputs, rows: Tensor, visit_ids: Tensor) -> Tensor:
        visits: Tensor = self.encoder(inputs).visits
        # index_select, as the gradient of plain indexing is summed in no fixed order.
        return visits.flatten(0, 1).index_select(0, rows * visits.shape[1] + visit_ids)


class SurvivalLoss(nn.Module):
    """Gives the loss summed over a batch's landmarks, and their number."""

    def __init__(self, model: SurvivalModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> tuple[Tensor, int]:
        edges = self.model.edges
        batch = batch.to(edges.device)
        logits = self.model(batch.inputs, batch.landmark_rows, batch.landmark_visits)
        return hazard_loss(logits, batch.duration_days, batch.event, edges).sum(), len(logits)
