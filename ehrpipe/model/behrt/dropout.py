"""Dropout that is cheap on a CPU, where torch's own takes a tenth of a training step."""

import torch
from torch import Tensor, nn
from torch.nn import functional

LEVELS = 2**16


class Dropout(nn.Module):
    """On a CPU, each 64-bit random number decides four values and not one."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.share and x.is_cpu):
            return functional.dropout(x, self.share, self.training)
        dropped_levels = int(self.share * LEVELS)
        bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
        # 0 at the dropped levels and 1 above them; arithmetic is much faster here than booleans.
        kept = draws.float().sub_(dropped_levels - LEVELS // 2 - 1).clamp_(0, 1)
        return x * kept.mul_(LEVELS / (LEVELS - dropped_levels)).to(x.dtype)
