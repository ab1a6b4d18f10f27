"""Masked-code pretraining, under the same attention mask as survival training."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.model.behrt.token_encoder import CODE_SCALE, TokenEncoder
from ehrpipe.tensors.batch import Batch, send
from ehrpipe.tensors.shards import DEFAULTS, TOKEN_ARRAYS
from ehrpipe.tensors.vocabulary import MASK, SPECIAL_CODES

HIDDEN_SHARE = 0.15
_RESULTS = [name for name in TOKEN_ARRAYS if name in DEFAULTS]  # all but the four tensors


def hide_codes(codes: Tensor, vocabulary_size: int) -> tuple[Tensor, Tensor]:
    """The codes with some hidden, and the flat positions of those.

    Of the hidden codes, a tenth become a random code and a tenth stay, so that the encoder does
    not come to rely on [MASK], which it never meets again. Special codes are never hidden.
    """
    first_code = len(SPECIAL_CODES)
    flat = codes.flatten().clone()
    positions = ((torch.rand(len(flat)) < HIDDEN_SHARE) & (flat >= first_code)).nonzero()[:, 0]
    if len(positions):
        draw = torch.rand(len(positions))
        random_codes = torch.randint(first_code, vocabulary_size, positions.shape)
        unmasked = torch.where(draw < 0.9, random_codes, flat[positions])
        flat[positions] = torch.where(draw < 0.8, MASK, unmasked)
    return flat.view_as(codes), positions


class MaskedCodeLoss(nn.Module):
    """Gives the loss summed over the codes it hides in a batch, and their number."""

    def __init__(self, encoder: TokenEncoder) -> None:
        super().__init__()
        vocabulary_size, width = encoder.embeddings.code.weight.shape
        self.encoder = encoder
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.LayerNorm(width))
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))

    def forward(self, batch: Batch) -> tuple[Tensor, int]:
        # Drawn on the host, which would otherwise have to wait to learn how many are hidden.
        codes, positions = hide_codes(batch.codes, len(self.bias))
        targets = batch.codes.flatten()[positions]
        rows = positions // codes.shape[1]
        own_visits = rows * batch.gap_days.shape[1] + batch.visit_ids.flatten()[positions]

        device = self.bias.device
        # A hidden code's results would give it away.
        shown = torch.ones(codes.numel(), dtype=torch.bool).index_fill(0, positions, False)
        inputs = batch.inputs.replace(codes=codes).blanked(_RESULTS, shown.view_as(codes))
        encoded = self.encoder(inputs.to(device))
        tokens = encoded.tokens.flatten(0, 1).index_select(0, send(positions, device))
        # Reading the visit's vector too trains the pooling, and any encoder over visits.
        visits = encoded.visits.flatten(0, 1).index_select(0, send(own_visits, device))
        hidden = self.head(torch.cat([tokens, visits], dim=1))
        hidden = hidden / (CODE_SCALE * hidden.shape[1] ** 0.5)  # the logits start near unit scale
        logits = functional.linear(hidden, self.encoder.embeddings.code.weight, self.bias)
        loss = functional.cross_entropy(logits.float(), send(targets, device), reduction="sum")
        return loss, len(positions)
