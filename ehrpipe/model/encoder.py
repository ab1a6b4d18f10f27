"""BEHRT's encoder: tokens in, a vector per token and a vector per visit out."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ehrpipe.config.model import ModelSettings
from ehrpipe.model.attention import token_bias, visit_bias
from ehrpipe.model.embeddings import TokenEmbeddings
from ehrpipe.model.pooling import VisitPooling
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
        self.attention, self.heads = settings.attention, size.heads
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
        bias = token_bias(self.attention, inputs.visit_ids, real, self.heads)
        tokens = self.over_tokens(self.embeddings(inputs), bias)
        count = inputs.gap_days.shape[1]
        visits, visit_mask = self.pooling(tokens, inputs.visit_ids, real, count)
        if self.over_visits is not None:
            visits = self.over_visits(visits, visit_bias(count, real.device))
            visits = torch.where(visit_mask[..., None], visits, 0)
        return Encoded(tokens, visits.float(), visit_mask)
