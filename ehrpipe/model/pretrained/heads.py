"""The pretrained network: the step encoder, with heads for the time to each target and for values.

A target's hazard is piecewise constant. Its log is a score, which all time bins share, plus the
target's baseline in that bin. A code has one head for its first occurrence and one for repeats.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.config.model import ModelSettings
from ehrpipe.model.behrt.devices import cpu_products_in_bf16
from ehrpipe.model.behrt.step_encoder import StepEncoder, Steps, latest
from ehrpipe.model.hazards import exposure
from ehrpipe.model.pretrained.targets import Future, Targets
from ehrpipe.model.stored_files import PRETRAINED, PRETRAINED_WEIGHTS
from ehrpipe.store.documents import versioned
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.vocabulary import Vocabulary

FIRST, REPEAT = range(2)
STEPS_AHEAD = (6, 24)  # over which a code's mean is predicted, besides its next value
LARGEST_SCORE = 15.0
MANY_TARGETS = 100


class Followed(NamedTuple):
    """Of each step and each of its subject's own targets, (B, V, U)."""

    days: Tensor  # at risk: until it next occurs or follow-up ends. 0 where nothing is learnt
    occurs: Tensor  # bool, at the end of that time
    so_far: Tensor  # the steps with it. Always 0 for a kind of visit, which has one head


def follow_targets(future: Future, clock_days: Tensor, codes: int) -> Followed:
    clock, is_code = clock_days[..., None], (future.targets < codes)[:, None]
    times = torch.where(future.occurs, clock, torch.inf)
    times = torch.cat([times[:, 1:], future.after_days[:, None]], dim=1)
    to_next = (times.flip(1).cummin(1).values.flip(1) - clock).clamp(min=1e-3)
    count = future.occurs.cumsum(1) * is_code
    # A repeat whose first occurrence lies before the window fits neither head.
    is_learnt = (future.targets >= 0)[:, None] & ~(future.before[:, None] & is_code & (count == 0))
    followed = future.followed_days[..., None] * is_learnt
    occurs = to_next <= 1.01 * followed  # a sum of gaps is rounded otherwise than a duration
    return Followed(torch.minimum(to_next, followed), occurs, count)


class ValueHead(nn.Module):
    """Predicts each tracked code's next value, and its mean over each of `STEPS_AHEAD`."""

    def __init__(self, width: int, codes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(codes, (1 + len(STEPS_AHEAD)) * width))

    def forward(self, vectors: Tensor, means: Tensor, measured: Tensor) -> Tensor:
        """(B, V): each step's loss, from its (B, V, width) vector and the (B, V, K) results."""
        position = torch.arange(means.shape[1], device=means.device)
        last = len(position) - 1
        both = torch.cat([means, measured], dim=2)
        upcoming = last - latest(measured.flip(1) > 0).flip(1)  # at this step or after it
        following = both.gather(1, upcoming.repeat(1, 1, 2))
        sums = [functional.pad(following[:, 1:], (0, 0, 0, 1))]
        so_far = both.cumsum(1)
        sums += [so_far[:, (position + n).clamp(max=last)] - so_far for n in STEPS_AHEAD]
        total, count = torch.stack(sums, dim=3).chunk(2, dim=2)
        weight = self.weight.view(-1, vectors.shape[2])
        predicted = functional.linear(vectors, weight).view_as(total)
        return ((predicted - total / count.clamp(min=1)).square() * (count > 0.5)).sum((2, 3)) / 2


def value_loss(head: ValueHead, encoder: StepEncoder, vectors: Tensor, inputs: Inputs) -> Tensor:
    assert encoder.state is not None
    results = encoder.state.results(inputs, Steps.of(inputs, encoder.base_ids))
    losses: Tensor = head(vectors, results.mean, results.measured)
    return losses


class Pretrained(nn.Module):
    edges: Tensor
    lineage: Tensor

    def __init__(self, settings: ModelSettings, vocabulary: Vocabulary, targets: Targets) -> None:
        super().__init__()
        self.settings, self.vocabulary, self.targets = settings, vocabulary, targets
        count, width = len(targets.names), settings.dimensions.width
        self.encoder = StepEncoder(settings, vocabulary)
        # A target's weights are the sum of its own and its ancestors', so rare codes borrow.
        self.own_weight = nn.Parameter(torch.zeros(count, 2 * width))
        self.baseline = nn.Parameter(torch.zeros(count, 2, len(targets.edges_days) - 1))  # a day
        self.per_count = nn.Parameter(torch.zeros(count))  # times the log of the count so far
        state = self.encoder.state
        self.values = None if state is None else ValueHead(width, len(state.weight))
        self.register_buffer("edges", torch.tensor(targets.edges_days).float(), persistent=False)
        self.register_buffer("lineage", _lineage(targets, vocabulary), persistent=False)

    def weights(self) -> Tensor:
        """(targets, 2 heads, width)"""
        rows = functional.pad(self.own_weight, (0, 0, 0, 1))
        summed = functional.embedding_bag(self.lineage, rows, mode="sum")
        return torch.unflatten(summed, 1, (2, -1))

    def mean_log_rates(self, days: float) -> Tensor:
        """(targets, 2 heads): the baseline's daily rate over so many days, as far as it reaches."""
        spent = exposure(self.edges.new_tensor([days]), self.edges)[0] * self.edges.diff()
        return (self.baseline.exp() @ spent / spent.sum()).log()

    def forward(self, future: Future) -> Tensor:
        """The loss, summed over the steps."""
        vectors = self.encoder(future.inputs).visits
        with torch.autocast(vectors.device.type, enabled=False):
            expected, observed = self.likelihood(vectors, future)
            if self.values is None:
                return expected - observed
            losses = value_loss(self.values, self.encoder, vectors, future.inputs)
            return expected - observed + (losses * (future.followed_days > 0)).sum()

    def likelihood(self, vectors: Tensor, future: Future) -> tuple[Tensor, Tensor]:
        """The expected number of events, and the sum of the log hazards of those that occurred.

        A target that a subject never has is at risk for the whole of follow-up, so its bins are
        summed in one product. No tensor has steps times targets times bins.
        """
        clock = Steps.of(future.inputs, self.encoder.base_ids).clock_days
        own = follow_targets(future, clock, len(self.targets.codes))
        weights = self.weights().unbind(1)
        with cpu_products_in_bf16(
            vectors, wanted=self.training and len(self.baseline) > MANY_TARGETS
        ):
            first, repeat = (functional.linear(vectors, own).to(own.dtype) for own in weights)
        rates, (count, _, bins) = self.baseline.exp(), self.baseline.shape

        is_own = torch.zeros_like(first[:, 0]).scatter_add(
            1, future.targets.clamp(min=0), (future.targets >= 0).float()
        )
        never = (first - 1e4 * is_own[:, None]).clamp(-60, LARGEST_SCORE).exp().flatten(0, 1)
        spent = exposure(future.followed_days.flatten(), self.edges) * self.edges.diff()
        expected = ((never.T @ spent) * rates[:, FIRST]).sum()

        target = future.targets.clamp(min=0)[:, None].expand_as(own.days)
        again = (
            repeat.gather(2, target) + _at(self.per_count, target) * own.so_far.clamp(min=1).log()
        )
        scores = torch.where(own.so_far > 0, again, first.gather(2, target))
        in_bin = torch.bucketize(own.days, self.edges[1:-1])
        cell = (2 * target + (own.so_far > 0)) * bins + in_bin
        # The cumulative hazard is a straight line within a bin.
        intercepts = (rates * self.edges.diff()).cumsum(2) - rates * self.edges[1:]
        cumulative = _at(intercepts, cell) + _at(rates, cell) * own.days
        expected = (
            expected + (scores.clamp(max=LARGEST_SCORE).exp() * cumulative * (own.days > 0)).sum()
        )
        observed = ((scores + _at(self.baseline, cell)) * own.occurs).sum()

        death_bin = torch.bucketize(future.followed_days, self.edges[1:-1])
        death = first[..., count - 1] + _at(self.baseline[count - 1, FIRST], death_bin)
        return expected, observed + (death * future.dies).sum()

    @torch.no_grad()
    def first_risks(self, vectors: Tensor, days: float) -> Tensor:
        """(N, targets): of a first occurrence within so many days, with death competing."""
        spent = exposure(self.edges.new_tensor([days]), self.edges)[0] * self.edges.diff()
        scores = functional.linear(vectors, self.weights()[:, FIRST]).double()
        risks, free = torch.zeros_like(scores), torch.ones_like(scores)
        for baseline, length in zip(self.baseline[:, FIRST].T, spent, strict=True):
            hazards = (scores + baseline).exp() * length
            total = hazards + functional.pad(hazards[:, -1:].expand_as(hazards[:, 1:]), (0, 1))
            risks += free * -torch.expm1(-total) * hazards / total.clamp(min=1e-300)
            free *= torch.exp(-total)
        return risks

    def save(self, folder: Path) -> None:
        weights = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        (folder / PRETRAINED_WEIGHTS).write_bytes(safetensors.torch.save(weights))
        document = {"model": asdict(self.settings), "targets": asdict(self.targets)}
        (folder / PRETRAINED).write_text(versioned(document), encoding="utf-8")

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], vocabulary: Vocabulary) -> Self:
        document = json.loads(files[PRETRAINED])
        targets = document["targets"]
        targets |= {name: tuple(own) for name, own in targets.items() if isinstance(own, list)}
        with torch.random.fork_rng(devices=[]):
            network = cls(ModelSettings(**document["model"]), vocabulary, Targets(**targets))
        try:
            network.load_state_dict(safetensors.torch.load(files[PRETRAINED_WEIGHTS]))
        except RuntimeError:
            raise ValueError("the weights are not those of the pretrained network") from None
        return network.eval()


def _at(values: Tensor, index: Tensor) -> Tensor:
    # index_select, as the gradient of plain indexing is summed in no fixed order.
    return values.flatten().index_select(0, index.flatten()).view(index.shape)


def _lineage(targets: Targets, vocabulary: Vocabulary) -> Tensor:
    """(targets, depth): each target and those of its ancestors, padded with a spare row."""
    count, index = len(targets.names), {code: n for n, code in enumerate(vocabulary.base_codes)}
    codes = torch.tensor([index[code] for code in targets.codes], dtype=torch.int64)
    row = torch.full((len(index),), count).index_put((codes,), torch.arange(len(codes)))
    lineage = torch.full((count, vocabulary.lineage.shape[1]), count)
    lineage[: len(codes)] = row[torch.from_numpy(vocabulary.lineage)[codes]]
    lineage[:, 0] = torch.arange(count)
    return lineage
