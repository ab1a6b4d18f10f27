"""BEHRT's default encoder, in the order in which data passes through it.

    tokens -> pooled into steps -> the state so far -> causal attention over steps, in real time

A batch is B windows of up to L tokens in up to V steps. Tokens are pooled before any layer sees
them, so the cost is nearly that of the steps, and one pass gives a vector for every step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ehrpipe.config.model import ModelSettings
from ehrpipe.model.behrt.building_blocks import (
    AgeEmbedding,
    Dropout,
    Encoded,
    GapEmbedding,
    TraitEmbedding,
    Transformer,
    table,
    with_ancestors,
)
from ehrpipe.tensors.batch import Inputs
from ehrpipe.tensors.shards import SEXES
from ehrpipe.tensors.vocabulary import EMPTY, IN_PROGRESS, SPECIAL_CODES, Vocabulary

MOST_TRACKED = 256  # the commonest codes with values. The others have their last value in a step
CODE_SCALE, STATE_SCALE = 0.3, 2.0
# A code's vector has a gain, which starts this small and so changes faster than the vector.
# The many codes that say nothing are then silenced before they can be memorised.
FIRST_GAIN = 0.25
FADES = (0.7, 0.95)  # of the recent means, from one step to the next
STATE = (
    *("last", "extremity", "seen", "freshness", "count", "first", "mean", "lowest", "highest"),
    *("spread", *(f"change from the mean that fades by {fade}" for fade in FADES)),
)
STAY_KNOTS_HOURS = (6, 24, 72, 240)
PERIODS_DAYS = (0.5, 20_000)  # the shortest and longest, with which attention tells the time


class Steps(NamedTuple):
    """Where a batch's tokens belong, and when its steps end. It holds nothing that was masked."""

    codes: Tensor  # (B, L) into the base codes; 0 for padding
    real: Tensor  # (B, L) bool
    key: Tensor  # (B, L) into the B * V steps; padding goes to a spare one after them
    present: Tensor  # (B, V) bool
    # (B, V) bool. A step is idle if it only asks for a risk, with no event and outside any stay.
    # No other step sees it, so pretraining can ask on many days in one pass.
    active: Tensor
    kinds: Tensor  # (B, V)
    stay_days: Tensor  # (B, V)
    clock_days: Tensor  # (B, V) from the window's first step

    @classmethod
    def of(cls, inputs: Inputs, base_ids: Tensor) -> "Steps":
        real, (windows, count) = inputs.attention_mask.bool(), inputs.gap_days.shape
        first = torch.arange(windows, device=real.device)[:, None] * count
        key = torch.where(real, first + inputs.visit_ids, windows * count)
        codes = base_ids[torch.where(real, inputs.codes, 0)]
        counts = pooled(torch.stack([real, real & (codes != EMPTY)], dim=2).long(), key, count)
        present = counts[..., 0] > 0
        kinds, stay_days, gaps = (
            torch.where(present, t, 0)
            for t in (inputs.visit_kinds, inputs.stay_days, inputs.gap_days.nan_to_num())
        )
        is_idle = (counts[..., 1] == 0) & (kinds == IN_PROGRESS) & (stay_days == 0)
        clock = gaps.cumsum(1) - gaps[:, :1]
        return cls(codes, real, key, present, present & ~is_idle, kinds, stay_days, clock)

    def sum(self, by_token: Tensor) -> Tensor:
        return pooled(by_token, self.key, self.present.shape[1])


def pooled(by_token: Tensor, key: Tensor, count: int) -> Tensor:
    """(B, L, F) summed to (B, count, F). The key B * count is dropped."""
    rows = by_token.flatten(0, 1)
    sums = rows.new_zeros(len(key) * count + 1, rows.shape[1])
    sums = sums.scatter_add(0, key.flatten()[:, None].expand_as(rows), rows)
    return sums[:-1].view(len(key), count, -1)


def latest(where: Tensor) -> Tensor:
    """Along dimension 1, the last position so far at which it is true, or else 0."""
    positions = torch.arange(where.shape[1], device=where.device)
    return (where * positions.view(-1, *[1] * (where.ndim - 2))).cummax(1).values


def earlier_tokens(codes: Tensor) -> Tensor:
    """(B, L): how many tokens before each have its code."""
    in_order, places = codes.sort(dim=1, stable=True)
    opens = in_order != in_order.roll(1, dims=1)
    ranks = torch.arange(codes.shape[1], device=codes.device) - latest(opens)
    return torch.empty_like(ranks).scatter(1, places, ranks)


def code_vectors(vectors: Tensor, gains: Tensor, lineage: Tensor) -> Tensor:
    """(codes, 2 * width): for a code in its step and in the history, each with its ancestors'."""
    own = torch.unflatten(vectors, 1, (2, -1)) * (gains / FIRST_GAIN)[..., None]
    return with_ancestors(own.flatten(1), lineage)


class CodeSums(nn.Module):
    """The sum of a step's codes, and that of all codes so far. Both grow as the log of a count."""

    lineage: Tensor

    def __init__(self, vocabulary: Vocabulary, width: int, *, with_values: bool) -> None:
        super().__init__()
        self.register_buffer("lineage", torch.from_numpy(vocabulary.lineage), persistent=False)
        self.vectors = nn.Parameter(torch.randn(len(self.lineage), 2 * width) * CODE_SCALE)
        self.gains = nn.Parameter(torch.full((len(self.lineage), 2), FIRST_GAIN))
        self.values = table(len(self.lineage), width) if with_values else None

    def forward(self, inputs: Inputs, steps: Steps) -> tuple[Tensor, Tensor]:
        """(B, V, width), and (B, V) the number of different codes so far."""
        has_code = steps.real & (steps.codes != EMPTY)
        rows, earlier = torch.where(has_code, inputs.counts, 0), earlier_tokens(steps.codes)
        # Summed over a code's tokens, the second weight is the log of 1 and their number.
        weights = torch.stack([rows.log1p(), has_code * (1 / (earlier + 1)).log1p()], dim=2)
        vectors = functional.embedding(
            steps.codes, code_vectors(self.vectors, self.gains, self.lineage)
        )
        vectors = torch.unflatten(vectors, 2, (2, -1)) * weights[..., None]
        now, added = steps.sum(vectors.flatten(2)).chunk(2, dim=2)
        if self.values is not None:
            last = torch.where(steps.real & inputs.value_mask.bool(), inputs.values[..., 0], 0)
            now = now + steps.sum(self.values(steps.codes) * last[..., None])
        tokens, new = steps.sum(
            torch.stack([has_code, has_code & (earlier == 0)], 2).float()
        ).unbind(2)
        distinct = new.cumsum(1)
        return _damped(now, tokens) + _damped(added.cumsum(1), distinct), distinct


def _damped(sums: Tensor, terms: Tensor) -> Tensor:
    """A sum of hundreds must not drown the rest of its step's vector."""
    return sums * (1 + terms[..., None] / 16).rsqrt()


def tracked_codes(vocabulary: Vocabulary) -> list[str]:
    return [code for code in vocabulary.base_codes if code in vocabulary.scales][:MOST_TRACKED]


class Results(NamedTuple):
    """Of each tracked code in each step, (B, V, K). All are 0 where it was not measured."""

    measured: Tensor  # 1 or 0
    rows: Tensor
    elapsed_days: Tensor
    last: Tensor
    first: Tensor
    mean: Tensor
    lowest: Tensor
    highest: Tensor
    recent: Tensor
    spread: Tensor


class ValueState(nn.Module):
    """What is known so far of each tracked code: the `STATE`, each part times a vector."""

    columns: Tensor

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        column = {code: number for number, code in enumerate(tracked_codes(vocabulary))}
        columns = [column.get(code, -1) for code in vocabulary.base_codes]
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        scale = STATE_SCALE / math.sqrt(len(column) * len(STATE))
        self.weight = nn.Parameter(torch.randn(len(column), len(STATE) * width) * scale)

    def results(self, inputs: Inputs, steps: Steps) -> Results:
        (windows, count), codes = steps.present.shape, len(self.weight)
        column = self.columns[steps.codes]
        counts = steps.real & inputs.value_mask.bool() & (column >= 0)
        key = torch.where(counts, steps.key * codes + column, windows * count * codes)
        details = torch.stack([counts, inputs.counts, inputs.elapsed_days])
        by_token = torch.cat([details, inputs.values.permute(2, 0, 1)]).flatten(1)
        sums = by_token.new_zeros(len(by_token), windows * count * codes + 1)
        sums = sums.scatter_add(1, key.flatten().expand_as(by_token), by_token)[:, :-1]
        return Results(*(sums / sums[0].clamp(min=1)).view(-1, windows, count, codes))

    def forward(self, own: Results, steps: Steps) -> Tensor:
        measured, clock = own.measured > 0, steps.clock_days[..., None]
        times, source = own.measured.cumsum(1), latest(measured)
        seen, last = times.clamp(max=1), own.last.gather(1, source)
        hours_ago = 24 * (clock - (clock - own.elapsed_days).gather(1, source)).clamp(min=0)
        state = [
            last,
            last.abs(),
            seen,
            2 * seen / (1 + hours_ago.log1p()),
            own.rows.cumsum(1).log1p() / 2,
            (own.first * (times == 1)).cumsum(1),
            own.mean.cumsum(1) / times.clamp(min=1),
            seen * torch.where(measured, own.lowest, 9).cummin(1).values,
            seen * torch.where(measured, own.highest, -9).cummax(1).values,
            own.spread.gather(1, source),
            *(last - self._recent(own, steps, last, fade) for fade in FADES),
        ]
        weight = torch.unflatten(self.weight, 1, (len(STATE), -1)).transpose(0, 1).flatten(0, 1)
        return torch.cat(state, dim=2) @ weight

    @staticmethod
    def _recent(own: Results, steps: Steps, last: Tensor, fade: float) -> Tensor:
        """Once the results have faded, it is the last one."""
        number = steps.active.cumsum(1)
        weights = (math.log(fade) * (number[:, :, None] - number[:, None]).clamp(0, 100)).exp()
        total, count = (weights.tril() @ torch.cat([own.recent, own.measured], 2)).chunk(2, 2)
        return (total + 0.01 * last) / (count + 0.01)


class Context(nn.Module):
    """Who the subject is, where they are, and how much time has passed."""

    def __init__(self, settings: ModelSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        width, kinds = settings.dimensions.width, len(vocabulary.visit_kinds)
        self.age = AgeEmbedding(width)
        self.sex = table(len(SEXES), width) if settings.sex_embedding else None
        self.gap = GapEmbedding(width)
        self.traits = TraitEmbedding(len(vocabulary.traits), width) if vocabulary.traits else None
        self.kind, self.kinds_so_far = table(kinds, width), table(kinds, width)
        self.amounts = table(5 + len(STAY_KNOTS_HOURS), width)

    def forward(self, inputs: Inputs, steps: Steps, distinct_codes: Tensor) -> Tensor:
        totals = steps.sum(torch.stack([inputs.ages, torch.ones_like(inputs.ages)], dim=2))
        age_years, clock = totals[..., 0] // totals[..., 1].clamp(min=1), steps.clock_days
        previous = latest(steps.active).roll(1, dims=1)
        gap_days = clock - clock.gather(1, previous)
        gap_days = torch.cat([inputs.gap_days[:, :1], gap_days[:, 1:]], dim=1)
        gap_days = torch.where(steps.present, gap_days, 0)
        in_stay = (24 * steps.stay_days).log1p()
        amounts = [
            (age_years - 60) / 15,
            distinct_codes.log1p(),
            in_stay / 2,
            *((in_stay - math.log1p(knot)).relu() for knot in STAY_KNOTS_HOURS),
            *(t.nan_to_num().log1p() / 2 for t in (gap_days, clock)),
        ]
        kinds = torch.arange(len(self.kind.weight), device=clock.device)
        so_far = ((steps.kinds[..., None] == kinds) & steps.active[..., None]).cumsum(1).log1p()
        x: Tensor = self.age(age_years) + self.kind(steps.kinds) + self.gap(gap_days)
        x = x + torch.stack(amounts, 2) @ self.amounts.weight + so_far @ self.kinds_so_far.weight
        if self.sex is not None:
            x = x + self.sex(inputs.sex)[:, None]
        return x if self.traits is None else x + self.traits(inputs)[:, None]


class StepEncoder(nn.Module):
    base_ids: Tensor
    frequencies: Tensor

    def __init__(self, settings: ModelSettings, vocabulary: Vocabulary) -> None:
        super().__init__()
        size, tracked = settings.dimensions, tracked_codes(vocabulary)
        self.register_buffer("base_ids", torch.from_numpy(vocabulary.base_ids), persistent=False)
        untracked = set(vocabulary.base_codes[len(SPECIAL_CODES) :]) - set(tracked)
        with_values = not untracked.isdisjoint(vocabulary.scales)
        # Where every code is tracked, as in a table of vital signs, the state says all.
        needs_sums = untracked or not tracked
        self.codes = (
            CodeSums(vocabulary, size.width, with_values=with_values) if needs_sums else None
        )
        self.state = ValueState(vocabulary, size.width) if tracked else None
        self.context = Context(settings, vocabulary)
        self.dropout = Dropout(settings.dropout)
        self.over_steps = Transformer(size, size.layers, settings.dropout)
        periods = np.geomspace(*PERIODS_DAYS, size.width // size.heads // 2, dtype=np.float32)
        self.register_buffer("frequencies", 2 * torch.pi / torch.from_numpy(periods), False)

    def forward(self, inputs: Inputs) -> Encoded:
        steps = Steps.of(inputs, self.base_ids)
        # Sums and times are in float32, since in bf16 a count stalls at 256.
        with torch.autocast(steps.real.device.type, enabled=False):
            x, distinct = 0, torch.zeros_like(steps.clock_days)
            if self.codes is not None:
                x, distinct = self.codes(inputs, steps)
            if self.state is not None:
                x = x + self.state(self.state.results(inputs, steps), steps)
            embedded = x + self.context(inputs, steps, distinct)
        number = torch.arange(embedded.shape[1], device=embedded.device)
        sees = (steps.active[:, None] & (number < number[:, None])) | (number == number[:, None])
        bias = torch.where(sees, 0.0, -torch.inf)[:, None]
        angles = steps.clock_days[..., None] * self.frequencies
        encoded = self.over_steps(self.dropout(embedded), bias, angles).float()
        return Encoded(None, torch.where(steps.present[..., None], encoded, 0), steps.present)


def row_names(vocabulary: Vocabulary) -> dict[str, Sequence[str]]:
    """For each weight whose rows follow the vocabulary, what they stand for."""
    return {
        "codes.vectors": vocabulary.base_codes,
        "codes.values.weight": vocabulary.base_codes,
        "state.weight": tracked_codes(vocabulary),
        "context.kind.weight": vocabulary.visit_kinds,
        "context.kinds_so_far.weight": vocabulary.visit_kinds,
        "context.traits.code.weight": vocabulary.traits,
        "context.traits.value.weight": vocabulary.traits,
    }
