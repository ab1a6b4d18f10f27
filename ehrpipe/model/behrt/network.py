"""BEHRT with a hazard head, in the order in which data passes through it.

    embeddings -> attention masks -> transformer -> a vector per visit -> hazard logits

A batch is B windows of up to L tokens in up to V visits, in which N landmarks are scored.
What each input holds is declared in tensors/shards.py. predictor.py runs a trained network.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.config.model import Attention, Dimensions, ModelSettings, Pooling
from ehrpipe.model.behrt.devices import without_cudnn_attention
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.shards import SEXES, SUMMARIES, TOP_AGE
from ehrpipe.tensors.vocabulary import Vocabulary

MAX_VISITS = 128  # later visits of a window share the last row
GAP_EDGES_DAYS = (1, 3, 7, 14, 30, 60, 90, 180, 365, 730, 1825)
# Codes start large, which tells them apart from the first step. It also keeps Adam's steps small
# beside the sum, so that the tables are slow to memorise subjects.
CODE_SCALE = 2.0
CONTEXT_SCALE = 0.3
# Where all subjects have the same tests, only the values differ, so these start larger still.
VALUE_SCALE = 4.0
TRAIT_SCALE = 1.0
STEEPEST_RECENCY = 6.0  # logits per visit back
# A single bin sees few events, so its own departure from proportional hazards is learnt slowly.
PER_BIN_SCALE = 0.25
NO_HAZARD_LOGIT = -30.0  # of a competing cause, for an outcome that has none


# Embeddings: each token becomes the sum of a few learnt vectors.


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


class TraitEmbedding(nn.Module):
    def __init__(self, traits: int, width: int) -> None:
        super().__init__()
        self.code = table(traits, width, TRAIT_SCALE)
        self.value = table(traits, width, TRAIT_SCALE)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, width): one vector for all of a subject's traits."""
        real, codes, values = inputs.trait_mask.bool(), inputs.trait_codes, inputs.trait_values
        vectors: Tensor = self.code(codes) * real[..., None] + self.value(codes) * values[..., None]
        return vectors.sum(1) / real.sum(1, keepdim=True).clamp(min=1).sqrt()


class TokenEmbeddings(nn.Module):
    code_rows: Tensor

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
        self.register_buffer("code_rows", torch.from_numpy(rows), persistent=False)
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, L, width). Padding must already hold valid indices."""
        x = self.code(self.code_rows[inputs.codes]) + self.age(inputs.ages)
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


# A pre-norm transformer.


class Block(nn.Module):
    def __init__(self, dimensions: Dimensions, dropout: float) -> None:
        super().__init__()
        width = dimensions.width
        self.heads = dimensions.heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, dimensions.mlp_width)
        self.mlp_out = nn.Linear(dimensions.mlp_width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        parts = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in parts.unbind(2))  # (B, heads, L, d)
        # No dropout on the attention weights: it would cost the CPU its fused kernel.
        attended = functional.scaled_dot_product_attention(query, key, value, bias)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        hidden = functional.relu(self.mlp_in(self.mlp_norm(x)))
        updated: Tensor = x + self.dropout(self.mlp_out(hidden))
        return updated


class Transformer(nn.Module):
    def __init__(self, dimensions: Dimensions, layers: int, dropout: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(dimensions, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(dimensions.width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        """`bias`, (B or 1, heads or 1, L, L), is added to the attention logits."""
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        bias = bias.to(dtype)  # once here, and not in every layer
        with without_cudnn_attention(x.device):
            for block in self.blocks:
                x = block(x, bias)
        normed: Tensor = self.norm(x)
        return normed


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


class Encoded(NamedTuple):
    tokens: Tensor  # (B, L, width); meaningless under mask 0
    visits: Tensor  # (B, V, width) float32; 0 where there is no visit
    visit_mask: Tensor  # (B, V) bool


class Encoder(nn.Module):
    def __init__(self, settings: ModelSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        size = settings.dimensions
        visit_layers = size.layers // 2 if settings.attention == "hierarchical" else 0
        self.attention, self.heads = settings.attention, size.heads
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


# The head, and the whole model.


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


class Behrt(nn.Module):
    edges: Tensor
    has_cause: Tensor

    def __init__(
        self,
        settings: ModelSettings,
        vocabulary: Vocabulary,
        edges_days: Sequence[float],
        outcome_causes: Sequence[int],
    ) -> None:
        super().__init__()
        has_cause = torch.arange(max(outcome_causes)) < torch.tensor(outcome_causes)[:, None]
        self.encoder = Encoder(settings, vocabulary)
        # To the head, the causes of all outcomes are one list.
        self.head = HazardHead(settings.dimensions.width, len(edges_days) - 1, has_cause.numel())
        self.register_buffer("edges", torch.tensor(edges_days).float(), persistent=False)
        self.register_buffer("has_cause", has_cause, persistent=False)

    def forward(self, inputs: Inputs, rows: Tensor, visit_ids: Tensor) -> Tensor:
        """Logits (N, outcomes, bins, causes) of visit `visit_ids[n]` of window `rows[n]`."""
        logits: Tensor = self.head(self.embed(inputs, rows, visit_ids))
        logits = torch.unflatten(logits, 2, self.has_cause.shape).transpose(1, 2)
        return torch.where(self.has_cause[:, None], logits, NO_HAZARD_LOGIT)

    def embed(self, inputs: Inputs, rows: Tensor, visit_ids: Tensor) -> Tensor:
        visits: Tensor = self.encoder(inputs).visits
        # index_select, as the gradient of plain indexing is summed in no fixed order.
        return visits.flatten(0, 1).index_select(0, rows * visits.shape[1] + visit_ids)
