"""From a vector per token to a vector per visit."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ehrpipe.config.model import Pooling


class Visits(NamedTuple):
    embeddings: Tensor  # (B, V, width) float32; 0 where there is no visit
    mask: Tensor  # (B, V) bool


class VisitPooling(nn.Module):
    def __init__(self, method: Pooling, width: int) -> None:
        super().__init__()
        self.method = method
        # At 0, attention starts out as the mean.
        self.query = nn.Parameter(torch.zeros(width)) if method == "attention" else None

    def forward(self, hidden: Tensor, visit_ids: Tensor, mask: Tensor, visits: int) -> Visits:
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
        return Visits(torch.where(present[..., None], pooled[:, :visits], 0), present)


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
