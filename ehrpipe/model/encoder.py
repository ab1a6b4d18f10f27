"""BEHRT's encoder: tokens in, a vector per token and a vector per visit out."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ehrpipe.model.embeddings import TokenEmbeddings
from ehrpipe.model.pooling import VisitPooling
from ehrpipe.model.settings import Attention, ModelSettings
from ehrpipe.model.transformer import Transformer
from ehrpipe.tensors.batch import Inputs


class Encoded(NamedTuple):
    tokens: Tensor  # (B, L, width); meaningless under mask 0
    visits: Tensor  # (B, V, width) float32; 0 where there is no visit
    visit_mask: Tensor  # (B, V) bool


class Encoder(nn.Module):
    def __init__(self, settings: ModelSettings, vocabulary_size: int) -> None:
        super().__init__()
        size = settings.dimensions
        visit_layers = size.layers // 2 if settings.attention == "hierarchical" else 0
        self.attention = settings.attention
        self.embeddings = TokenEmbeddings(settings, vocabulary_size)
        self.over_tokens = Transformer(size, size.layers - visit_layers, settings.dropout)
        self.pooling = VisitPooling(settings.pooling, size.width)
        self.over_visits = (
            Transformer(size, visit_layers, settings.dropout) if visit_layers else None
        )

    def forward(self, inputs: Inputs) -> Encoded:
        real = inputs.attention_mask.bool()
        # From here on, nothing that lay under mask 0 exists.
        inputs = inputs._replace(
            codes=inputs.codes * real, ages=inputs.ages * real, visit_ids=inputs.visit_ids * real
        )
        sees = token_visibility(self.attention, inputs.visit_ids, real)
        tokens = self.over_tokens(self.embeddings(inputs), sees)
        count = inputs.gap_days.shape[1]
        visits, visit_mask = self.pooling(tokens, inputs.visit_ids, real, count)
        if self.over_visits is not None:
            # Absent visits come last, so the causal mask hides them from the real ones.
            earlier = torch.ones(1, count, count, dtype=torch.bool, device=real.device).tril()
            visits = torch.where(visit_mask[..., None], self.over_visits(visits, earlier), 0)
        return Encoded(tokens, visits.float(), visit_mask)


def token_visibility(attention: Attention, visit_ids: Tensor, real: Tensor) -> Tensor:
    """(B, L, L): may token i attend to token j?

    Padding counts as one more visit after all the others. No real token sees it, and it sees
    itself, so that no row is empty.
    """
    rank = torch.zeros_like(visit_ids) if attention == "full" else visit_ids
    rank = torch.where(real, rank, real.shape[1]).int()
    if attention == "hierarchical":
        return rank[:, :, None] == rank[:, None, :]
    return rank[:, :, None] >= rank[:, None, :]
