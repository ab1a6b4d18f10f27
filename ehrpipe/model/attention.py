"""What each position may attend to, as a bias on the attention logits: -inf where it may not."""

import torch
from torch import Tensor

from ehrpipe.config.model import Attention

STEEPEST_RECENCY = 6.0  # logits per visit back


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
