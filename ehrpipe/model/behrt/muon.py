"""Muon (Jordan et al., 2024): momentum whose directions all get a step of about one size.

AdamW is slow to find the few directions that carry the outcome, and memorises codes meanwhile.
torch's own Muon works in bf16, which most CPUs have to emulate.
"""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

MOMENTUM = 0.95
# Five rounds of this odd polynomial take every singular value that is not tiny to about 1.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.775, 2.0315), 5
STEP = 0.8  # a weight's root mean square step at a rate of 1; AdamW's is about 0.2


def orthogonalised(matrices: Tensor) -> Tensor:
    """(count, rows, columns), each with its singular vectors kept."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    first, third, fifth = NEWTON_SCHULZ
    x = matrices / matrices.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first
        )
    return x


class Muon:
    """Matrices of one shape are stacked, which spares a GPU many small kernels."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights: dict[str, list[Tensor]] = {}
        for weight in weights:
            self._weights.setdefault("x".join(map(str, weight.shape)), []).append(weight)
        self.momenta = {
            shape: alike[0].new_zeros(len(alike), *alike[0].shape)
            for shape, alike in self._weights.items()
        }

    @torch.no_grad()
    def step(self, rate: float, weight_decay: float) -> None:
        for shape, weights in self._weights.items():
            gradients = torch.stack([cast(Tensor, weight.grad) for weight in weights])
            ahead = gradients.lerp(self.momenta[shape].lerp_(gradients, 1 - MOMENTUM), MOMENTUM)
            size = rate * STEP * max(weights[0].shape) ** 0.5
            torch._foreach_mul_(weights, 1 - rate * weight_decay)
            torch._foreach_add_(weights, orthogonalised(ahead).unbind(), alpha=-size)
