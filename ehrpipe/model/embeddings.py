"""Turns tokens into vectors: code + age + visit + position, and sex and gap where asked for."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.config.model import ModelSettings
from ehrpipe.model.dropout import Dropout
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.shards import SEXES, TOP_AGE

MAX_VISITS = 128  # later visits of a window share the last row
GAP_EDGES_DAYS = (1, 3, 7, 14, 30, 60, 90, 180, 365, 730, 1825)
# Codes start large, which tells them apart from the first step. It also keeps Adam's steps small
# beside the sum, so that the tables are slow to memorise subjects.
CODE_SCALE = 2.0
CONTEXT_SCALE = 0.3


def table(rows: int, width: int, scale: float = CONTEXT_SCALE) -> nn.Embedding:
    embedding = nn.Embedding(rows, width)
    nn.init.normal_(embedding.weight, std=scale)
    return embedding


class AgeEmbedding(nn.Module):
    """A row per year of age, built from smooth curves so that neighbouring ages learn together."""

    curves: Tensor

    def __init__(self, width: int, count: int = 8) -> None:
        super().__init__()
        order = torch.arange(count)
        angle = torch.linspace(0, torch.pi, TOP_AGE + 1)[:, None] * order
        self.register_buffer("curves", angle.cos() / order.clamp(min=1) ** 2, persistent=False)
        self.weight = nn.Parameter(torch.randn(count, width) * CONTEXT_SCALE)

    def forward(self, ages: Tensor) -> Tensor:
        return functional.embedding(ages.clamp(max=TOP_AGE), (self.curves @ self.weight).float())


class GapEmbedding(nn.Module):
    edges: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("edges", torch.tensor(GAP_EDGES_DAYS).float(), persistent=False)
        self.rows = table(len(GAP_EDGES_DAYS) + 2, width)

    def forward(self, gap_days: Tensor) -> Tensor:
        bins = torch.bucketize(gap_days.contiguous(), self.edges) + 1
        # Row 0 is for a subject's first visit.
        vectors: Tensor = self.rows(torch.where(gap_days.isnan(), 0, bins))
        return vectors


class TokenEmbeddings(nn.Module):
    def __init__(self, settings: ModelSettings, vocabulary_size: int) -> None:
        super().__init__()
        width = settings.dimensions.width
        self.code = table(vocabulary_size, width, CODE_SCALE)
        self.age = AgeEmbedding(width)
        self.visit = table(MAX_VISITS, width)
        self.position = table(settings.max_length, width, scale=0)
        self.sex = table(len(SEXES), width) if settings.sex_embedding else None
        self.gap = GapEmbedding(width) if settings.gap_embedding else None
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, L, width). Padding must already hold valid indices."""
        x = self.code(inputs.codes) + self.age(inputs.ages)
        # Only this index is clamped. Clamping the pooling key would merge visits.
        x = x + self.visit(inputs.visit_ids.clamp(max=MAX_VISITS - 1))
        x = x + self.position.weight[: x.shape[1]]
        if self.sex is not None:
            x = x + self.sex(inputs.sex)[:, None]
        if self.gap is not None:
            x = x + self.gap(inputs.gap_days.gather(1, inputs.visit_ids))
        embedded: Tensor = self.dropout(self.norm(x))
        return embedded
