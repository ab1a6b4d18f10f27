"""What both encoders are made of: embeddings of the subject and of time, and a transformer."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.config.model import Dimensions
from ehrpipe.model.behrt.devices import cpu_products_in_bf16, without_cudnn_attention
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.shards import TOP_AGE
from ehrpipe.tensors.vocabulary import PAD

GAP_EDGES_DAYS = (1, 3, 7, 14, 30, 60, 90, 180, 365, 730, 1825)
CONTEXT_SCALE = 0.3
TRAIT_SCALE = 1.0
BF16_WIDTH = 96  # on a CPU, a narrower transformer loses more by converting than it gains


class Encoded(NamedTuple):
    tokens: Tensor | None  # (B, L, width), if tokens attend; meaningless under mask 0
    visits: Tensor  # (B, V, width) float32; 0 where there is no visit
    visit_mask: Tensor  # (B, V) bool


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


def with_ancestors(rows: Tensor, lineage: Tensor) -> Tensor:
    """For each row of `lineage`, the sum of the rows that it names. Row 0 is padding."""
    return functional.embedding_bag(lineage, rows, mode="sum", padding_idx=PAD)


class TraitEmbedding(nn.Module):
    def __init__(self, traits: int, width: int) -> None:
        super().__init__()
        self.code = table(traits, width, TRAIT_SCALE)
        self.value = table(traits, width, TRAIT_SCALE)

    def forward(self, inputs: Inputs) -> Tensor:
        """(B, width): one vector for all of a subject's traits."""
        real = inputs.trait_mask.bool()
        codes, values = (torch.where(real, t, 0) for t in (inputs.trait_codes, inputs.trait_values))
        vectors: Tensor = self.code(codes) * real[..., None] + self.value(codes) * values[..., None]
        return vectors.sum(1) / real.sum(1, keepdim=True).clamp(min=1).sqrt()


class Dropout(nn.Dropout):
    """On a CPU torch draws a number for each element, which takes a tenth of a training step.

    Here one draw gives a byte to each of eight, so the rate is rounded down to 256ths.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu):
            return super().forward(input)
        draws = torch.empty(-(-input.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        dropped = int(256 * self.p)
        kept = draws.view(torch.uint8)[: input.numel()].view(input.shape) >= dropped
        return input * (kept.view(torch.uint8) * (256 / (256 - dropped)))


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
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, bias: Tensor, turns: Tensor | None) -> Tensor:
        parts = self.query_key_value(self.attention_norm(x)).to(bias.dtype).chunk(3, dim=2)
        if turns is not None:
            parts = _turned(parts[0], turns), _turned(parts[1], turns), parts[2]
        # Each is (B, heads, L, d).
        query, key, value = (p.view(*p.shape[:2], self.heads, -1).transpose(1, 2) for p in parts)
        # No dropout on the attention weights: it would cost the CPU its fused kernel.
        with torch.autocast(x.device.type, enabled=False):
            attended = functional.scaled_dot_product_attention(query, key, value, bias)
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        hidden = functional.relu(self.mlp_in(self.mlp_norm(x)))
        updated: Tensor = x + self.dropout(self.mlp_out(hidden))
        return updated


def _turned(x: Tensor, turns: Tensor) -> Tensor:
    """The two halves of each head make pairs. `turns` is (2, B, L, heads, 2, half a head)."""
    halves, (cos, sin) = x.view(turns.shape[1:]), turns
    return torch.addcmul(halves * cos, halves.flip(3), sin).view(x.shape)


class Transformer(nn.Module):
    def __init__(self, dimensions: Dimensions, layers: int, dropout: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(dimensions, dropout) for _ in range(layers))
        self.norm, self.heads = nn.LayerNorm(dimensions.width), dimensions.heads

    def forward(self, x: Tensor, bias: Tensor, angles: Tensor | None = None) -> Tensor:
        """`bias`, (B or 1, heads or 1, L, L), is added to the attention logits.

        Queries and keys are turned by `angles`, (B, L, half a head's width), so that attention
        goes by their differences.
        """
        # A CPU's attention is slower in bf16, even where its products are faster.
        is_mixed = x.is_cuda and torch.is_autocast_enabled("cuda")
        dtype = torch.get_autocast_dtype("cuda") if is_mixed else x.dtype
        bias = bias.to(dtype)  # once here, and not in every layer
        turns = None
        if angles is not None:
            cos, sin = angles.cos(), angles.sin()
            turns = torch.stack([torch.stack(pair, 2) for pair in ((cos, cos), (-sin, sin))])
            turns = turns[:, :, :, None].repeat(1, 1, 1, self.heads, 1, 1).to(dtype)
        in_bf16 = cpu_products_in_bf16(x, wanted=self.training and x.shape[-1] >= BF16_WIDTH)
        with without_cudnn_attention(x.device), in_bf16:
            for block in self.blocks:
                x = block(x, bias, turns)
        normed: Tensor = self.norm(x)
        return normed
