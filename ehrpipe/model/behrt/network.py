"""BEHRT as a survival model: an encoder gives each visit a vector, and a head its hazard logits.

A batch is B windows of up to L tokens in up to V visits, in which N landmarks are scored.
What each input holds is declared in tensors/shards.py. predictor.py runs a trained network.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.config.model import ModelSettings
from ehrpipe.model.behrt.step_encoder import StepEncoder, Steps
from ehrpipe.model.behrt.token_encoder import TokenEncoder
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.vocabulary import Vocabulary

# A single bin sees few events, so its own departure from proportional hazards is learnt slowly.
PER_BIN_SCALE = 0.25
NO_HAZARD_LOGIT = -30.0  # of a competing cause, for an outcome that has none
LARGEST_SCORE = 15.0

Encoder = StepEncoder | TokenEncoder


def make_encoder(settings: ModelSettings, vocabulary: Vocabulary) -> Encoder:
    return (StepEncoder if settings.encoder == "steps" else TokenEncoder)(settings, vocabulary)


def at_landmarks(by_visit: Tensor, rows: Tensor, visit_ids: Tensor) -> Tensor:
    """From (B, V, F) to (N, F): visit `visit_ids[n]` of window `rows[n]`."""
    # index_select, as the gradient of plain indexing is summed in no fixed order.
    return by_visit.flatten(0, 1).index_select(0, rows * by_visit.shape[1] + visit_ids)


class HazardHead(nn.Module):
    def __init__(self, width: int, bins: int, causes: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, width)
        # At 0, the model starts out as its baseline.
        self.all_bins = nn.Parameter(torch.zeros(1, causes, width))
        self.per_bin = nn.Parameter(torch.zeros(bins, causes, width))
        self.baseline = nn.Parameter(torch.zeros(bins, causes))

    def forward(self, visits: Tensor) -> Tensor:
        """(N, width) to (N, bins, causes)."""
        hidden = functional.gelu(self.hidden(visits))
        weight = self.all_bins + PER_BIN_SCALE * self.per_bin
        return torch.einsum("nw,kcw->nkc", hidden, weight) + self.baseline


@dataclass(frozen=True)
class ReadTarget:
    """A target of pretraining whose hazard is part of one cause's."""

    name: str
    cause: int  # into the causes of all outcomes, as one list
    recurs: bool  # then a subject who has had the code is read from the head for repeats


class Reading(nn.Module):
    """The pretrained heads that a task's causes are read from. A cause with none scores 0."""

    of_cause: Tensor
    counts_for: Tensor

    def __init__(
        self, targets: Sequence[ReadTarget], vocabulary: Vocabulary, shape: tuple[int, int, int]
    ) -> None:
        """`targets` has those that recur first. `shape` is the head's: width, bins and causes."""
        super().__init__()
        self.targets, (width, bins, causes) = tuple(targets), shape
        recurring = [vocabulary.base_codes.index(one.name) for one in targets if one.recurs]
        self.first, self.repeat = (
            nn.Parameter(torch.zeros(n, width)) for n in (len(targets), len(recurring))
        )
        self.first_bias = nn.Parameter(torch.zeros(len(targets)))
        self.repeat_bias, self.per_count = (
            nn.Parameter(torch.zeros(len(recurring))) for _ in range(2)
        )
        for weight in (self.repeat, self.repeat_bias, self.per_count):
            weight.requires_grad_(bool(recurring))  # several processes wait for every gradient
        self.slope_baseline = nn.Parameter(torch.ones(bins, causes))
        of_cause = torch.tensor([one.cause for one in targets])[:, None] == torch.arange(causes)
        self.register_buffer("of_cause", of_cause.float(), persistent=False)
        lineage = torch.from_numpy(vocabulary.lineage)
        counts_for = (lineage[..., None] == torch.tensor(recurring).long()).any(1)
        self.register_buffer("counts_for", counts_for.float(), persistent=False)

    def steps_with_code(self, steps: Steps) -> Tensor:
        """(B, V, recurring targets), so far."""
        return (steps.sum(self.counts_for[steps.codes]) > 0).cumsum(1)

    def forward(self, vectors: Tensor, counts: Tensor | None) -> Tensor:
        """(N, causes): the log of the sum of each cause's hazards."""
        scores = functional.linear(vectors, self.first, self.first_bias)
        if counts is not None:
            again = functional.linear(vectors, self.repeat, self.repeat_bias)
            again = again + self.per_count * counts.clamp(min=1).log()
            recurring, others = scores[:, : len(self.repeat)], scores[:, len(self.repeat) :]
            scores = torch.cat([torch.where(counts > 0, again, recurring), others], dim=1)
        hazards = scores.clamp(-2 * LARGEST_SCORE, LARGEST_SCORE).exp() @ self.of_cause
        return (hazards + (self.of_cause.sum(0) == 0)).log()


class Behrt(nn.Module):
    edges: Tensor
    has_cause: Tensor

    def __init__(
        self,
        settings: ModelSettings,
        vocabulary: Vocabulary,
        edges_days: Sequence[float],
        outcome_causes: Sequence[int],
        read: Sequence[ReadTarget] = (),
    ) -> None:
        super().__init__()
        has_cause = torch.arange(max(outcome_causes)) < torch.tensor(outcome_causes)[:, None]
        self.edges_days = tuple(edges_days)
        self.encoder = make_encoder(settings, vocabulary)
        # To the head, the causes of all outcomes are one list.
        shape = settings.dimensions.width, len(edges_days) - 1, has_cause.numel()
        self.head = HazardHead(*shape)
        self.reading = Reading(read, vocabulary, shape) if read else None
        self.register_buffer("edges", torch.tensor(edges_days).float(), persistent=False)
        self.register_buffer("has_cause", has_cause, persistent=False)

    def forward(self, inputs: Inputs, rows: Tensor, visit_ids: Tensor) -> Tensor:
        """Logits (N, outcomes, bins, causes) of visit `visit_ids[n]` of window `rows[n]`."""
        return self.logits(self.embed(inputs, rows, visit_ids), inputs, rows, visit_ids)

    def embed(self, inputs: Inputs, rows: Tensor, visit_ids: Tensor) -> Tensor:
        return at_landmarks(self.encoder(inputs).visits, rows, visit_ids)

    def read(self, vectors: Tensor, inputs: Inputs, rows: Tensor, visit_ids: Tensor) -> Tensor:
        """(N, causes of all outcomes): what the pretrained heads say."""
        assert self.reading is not None and isinstance(self.encoder, StepEncoder)
        counts = None
        if len(self.reading.repeat):
            by_step = self.reading.steps_with_code(Steps.of(inputs, self.encoder.base_ids))
            counts = at_landmarks(by_step, rows, visit_ids)
        scores: Tensor = self.reading(vectors, counts)
        return scores

    def logits(self, vectors: Tensor, inputs: Inputs, rows: Tensor, visit_ids: Tensor) -> Tensor:
        with torch.autocast(
            vectors.device.type, enabled=False
        ):  # bf16 cannot tell close risks apart
            logits: Tensor = self.head(vectors)
            if self.reading is not None:
                scores = self.read(vectors, inputs, rows, visit_ids)
                logits = logits + self.reading.slope_baseline * scores[:, None]
        logits = torch.unflatten(logits, 2, self.has_cause.shape).transpose(1, 2)
        return torch.where(self.has_cause[:, None], logits, NO_HAZARD_LOGIT)
