"""A pre-norm transformer that attends under a mask it is given."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.config.model import Dimensions
from ehrpipe.model.dropout import Dropout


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
        for block in self.blocks:
            x = block(x, bias)
        normed: Tensor = self.norm(x)
        return normed
