"""The original BEHRT's encoder, in which tokens attend to each other and are then pooled.

embeddings -> attention masks -> transformer -> a vector per visit
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.config.model import Attention, ModelSettings, Pooling
from ehrpipe.model.behrt.building_blocks import (
    AgeEmbedding,
    Dropout,
    Encoded,
    GapEmbedding,
    TraitEmbedding,
    Transformer,
    table,
    with_ancestors,
)
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.shards import SEXES, SUMMARIES
from ehrpipe.tensors.vocabulary import Vocabulary

MAX_VISITS = 128  # later visits of a window share the last row
# Codes start large, which tells them apart from the first step. It also keeps Adam's steps small
# beside the sum, so that the tables are slow to memorise subjects.
CODE_SCALE = 2.0
# Where all subjects have the same tests, only the values differ, so these start larger still.
VALUE_SCALE = 4.0
STEEPEST_RECENCY = 6.0  # logits per visit back


# Embeddings: each token becomes the sum of a few learnt vectors.


class ResultEmbedding(nn.Module):
    """What a code's rows in a visit say: each of a few measures times a vector of that code."""

    rows: Tensor

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        # Only codes with values have vectors of their own. The others share row 0.
        valued = torch.tensor([code in vocabulary.scales for code in vocabulary.base_codes])
        self.register_buffer("rows", (valued.cumsum(0) * valued)[vocabulary.base_ids], False)
        weight = torch.randn(int(valued.sum()) + 1, len(SUMMARIES) + 2, width)
        weight[:, 0] *= VALUE_SCALE
        weight[0] = 0  # codes with no value differ by their own vectors
        self.weight = nn.Parameter(weight.flatten(0, 1))

    def forward(self, inputs: Inputs) -> Tensor:
        last, first, mean, lowest, highest, recent, spread = inputs.values.unbind(2)
        # Departures from the level are 0 for a single result, which so uses a single vector.
        departures = (value - recent for value in (last, first, mean, lowest, highest))
        rows, hours = inputs.counts.clamp(min=1).log() / 2, (24 * inputs.elapsed_days).log1p() / 3
        measures = torch.stack([recent, *departures, spread, rows, hours], dim=2)
        count = measures.shape[2]
        index = self.rows[inputs.codes][..., None] * count + torch.arange(count, device=rows.device)
        vectors = functional.embedding_bag(
            index.flatten(0, 1), self.weight, per_sample_weights=measures.flatten(0, 1), mode="sum"
        )
        return torch.unflatten(vectors, 0, inputs.codes.shape)


class StayEmbedding(nn.Module):
    def __init__(self, kinds: int, width: int) -> None:
        super().__init__()
        self.kind = table(kinds, width, scale=0)
        self.length = nn.Parameter(torch.zeros(1, width))

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, L, width)"""
        kinds, days = (
            t.gather(1, inputs.visit_ids) for t in (inputs.visit_kinds, inputs.stay_days)
        )
        vectors: Tensor = self.kind(kinds) + days.log1p()[..., None] * self.length
        return vectors


class TokenEmbeddings(nn.Module):
    lineage: Tensor

    def __init__(self, settings: ModelSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        width = settings.dimensions.width
        self.code = table(len(vocabulary), width, CODE_SCALE)
        self.age = AgeEmbedding(width)
        self.visit = table(MAX_VISITS, width)
        self.position = table(settings.max_length, width, scale=0)
        self.sex = table(len(SEXES), width) if settings.sex_embedding else None
        self.gap = GapEmbedding(width) if settings.gap_embedding else None
        exact = settings.whole_record and not vocabulary.bins_only
        self.result = ResultEmbedding(vocabulary, width) if exact else None
        self.stay = StayEmbedding(len(vocabulary.visit_kinds), width) if exact else None
        traits = len(vocabulary.traits) * exact
        self.traits = TraitEmbedding(traits, width) if traits else None
        # Beside an exact value a bin says nothing, so a code's bins share the first one's row.
        first_bins = np.unique(vocabulary.base_ids, return_index=True)[1]
        rows = first_bins[vocabulary.base_ids] if exact else np.arange(len(vocabulary))
        lineage = first_bins[vocabulary.lineage[vocabulary.base_ids]]
        lineage[:, 0] = rows
        self.register_buffer("lineage", torch.from_numpy(lineage), persistent=False)
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, L, width). Padding must already hold valid indices."""
        x = functional.embedding(inputs.codes, with_ancestors(self.code.weight, self.lineage))
        x = x + self.age(inputs.ages)
        # Only this index is clamped. Clamping the pooling key would merge visits.
        x = x + self.visit(inputs.visit_ids.clamp(max=MAX_VISITS - 1))
        x = x + self.position.weight[: x.shape[1]]
        if self.sex is not None:
            x = x + self.sex(inputs.sex)[:, None]
        if self.gap is not None:
            x = x + self.gap(inputs.gap_days.gather(1, inputs.visit_ids))
        for embedding in (self.result, self.stay):
            if embedding is not None:
                x = x + embedding(inputs)
        if self.traits is not None:
            x = x + self.traits(inputs)[:, None]
        embedded: Tensor = self.dropout(self.norm(x))
        return embedded


# Attention masks: a bias on the attention logits, which is -inf where a position may not look.


def token_bias(attention: Attention, visit_ids: Tensor, real: Tensor, heads: int) -> Tensor:
    """(B, heads or 1, L, L), from the token of each row to that of each column.

    Padding counts as one more visit after all the others. No real token sees it, and it sees
    itself, since a row that sees nothing is NaN.
    """
    rank = torch.zeros_like(visit_ids) if attention == "full" else visit_ids
    rank = torch.where(real, rank, real.shape[1]).float()
    visits_back = rank[:, None, :, None] - rank[:, None, None, :]
    hidden = visits_back != 0 if attention == "hierarchical" else visits_back < 0
    bias = torch.where(hidden, -torch.inf, 0.0)
    if attention != "visit_causal":
        return bias
    return bias.addcmul(_recency(heads, real.device)[:, None, None], visits_back, value=-1)


def visit_bias(count: int, device: torch.device) -> Tensor:
    """(1, 1, V, V), causal. Absent visits come last, so it hides them from the real ones too."""
    return torch.full((count, count), -torch.inf, device=device).triu(1)[None, None]


def _recency(heads: int, device: torch.device) -> Tensor:
    """Half the heads favour recent visits, each less than the one before; the rest favour none.

    Without this the model is slow to tell a code of this visit from the same code long ago.
    """
    order = torch.arange(heads, device=device)
    return STEEPEST_RECENCY ** (1.0 - order) * (order < heads // 2)


# Pooling: from a vector per token to a vector per visit.


class Pooled(NamedTuple):
    embeddings: Tensor  # (B, V, width) float32; 0 where there is no visit
    mask: Tensor  # (B, V) bool


class VisitPooling(nn.Module):
    def __init__(self, method: Pooling, width: int) -> None:
        super().__init__()
        self.method = method
        # At 0, attention starts out as the mean.
        self.query = nn.Parameter(torch.zeros(width)) if method == "attention" else None

    def forward(self, hidden: Tensor, visit_ids: Tensor, mask: Tensor, visits: int) -> Pooled:
        """`hidden` is (B, L, width), and `visits` is V, given so that the host need not ask."""
        real = mask.bool()
        # Padding goes to a spare visit, V, which is dropped: visit 0 is real.
        key = torch.where(real, visit_ids, visits)
        # Chosen and not multiplied, since NaN * 0 is NaN. In float32, since a bf16 sum stalls.
        hidden = torch.where(real[..., None], hidden.float(), 0)
        counts = _sum_by(torch.ones_like(key), key, visits)  # (B, V + 1) integers
        divisor = counts.clamp(min=1)[..., None]

        match self.method:
            case "mean":
                pooled = _sum_by(hidden, key, visits) / divisor
            case "sqrt":
                pooled = _sum_by(hidden, key, visits) / divisor.sqrt()
            case "max":
                pooled = _max_by(hidden, key, visits)
            case "attention":
                assert self.query is not None
                weights = _softmax_by((hidden * self.query).sum(-1), key, visits)
                pooled = _sum_by(hidden * weights[..., None], key, visits)
            case "cls":
                first = key.diff(dim=1, prepend=torch.full_like(key[:, :1], -1)) != 0
                pooled = _sum_by(hidden, torch.where(first, key, visits), visits)
        present = counts[:, :visits] > 0
        return Pooled(torch.where(present[..., None], pooled[:, :visits], 0), present)


def _sum_by(values: Tensor, key: Tensor, visits: int) -> Tensor:
    sums = values.new_zeros(len(values), visits + 1, *values.shape[2:])
    return sums.scatter_add(1, _like(key, values), values)


def _max_by(values: Tensor, key: Tensor, visits: int) -> Tensor:
    # From -inf: the gradient is shared among ties, and a start value of 0 could be one of them.
    maxima = values.new_full((len(values), visits + 1, *values.shape[2:]), -torch.inf)
    return maxima.scatter_reduce(1, _like(key, values), values, "amax")


def _softmax_by(scores: Tensor, key: Tensor, visits: int) -> Tensor:
    weights = (scores - _max_by(scores.detach(), key, visits).gather(1, key)).exp()
    return weights / _sum_by(weights, key, visits).gather(1, key)


def _like(key: Tensor, values: Tensor) -> Tensor:
    return key if values.ndim == 2 else key[..., None].expand_as(values)


# The encoder: all of the above, in order.


class TokenEncoder(nn.Module):
    def __init__(self, settings: ModelSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        size = settings.dimensions
        visit_layers = size.layers // 2 if settings.encoder == "hierarchical" else 0
        self.attention, self.heads = settings.encoder, size.heads
        self.embeddings = TokenEmbeddings(settings, vocabulary)
        self.over_tokens = Transformer(size, size.layers - visit_layers, settings.dropout)
        self.pooling = VisitPooling(settings.pooling, size.width)
        self.over_visits = (
            Transformer(size, visit_layers, settings.dropout) if visit_layers else None
        )

    def forward(self, inputs: Inputs) -> Encoded:
        real = inputs.attention_mask.bool()
        inputs = inputs.without_masked()  # from here on, nothing that lay under mask 0 exists
        bias = token_bias(self.attention, inputs.visit_ids, real, self.heads)
        tokens = self.over_tokens(self.embeddings(inputs), bias)
        count = inputs.gap_days.shape[1]
        visits, visit_mask = self.pooling(tokens, inputs.visit_ids, real, count)
        if self.over_visits is not None:
            visits = self.over_visits(visits, visit_bias(count, real.device))
            visits = torch.where(visit_mask[..., None], visits, 0)
        return Encoded(tokens, visits.float(), visit_mask)
