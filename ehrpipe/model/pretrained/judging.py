"""How well the pretrained network foretells each group of targets on `tuning`.

The measure is the AUC for a first occurrence within one horizon, among the steps that are followed
for that long or until death. Beside it stands that of age, sex and prior use, fitted to `train`.
"""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ehrpipe.evaluation.ranking import auc
from ehrpipe.facts import GroupSkill
from ehrpipe.model.behrt.devices import moved
from ehrpipe.model.behrt.step_encoder import Steps
from ehrpipe.model.pretrained.heads import FIRST, Pretrained, follow_targets
from ehrpipe.model.pretrained.targets import Future
from ehrpipe.tensors.loader import Loader

MOST_STEPS = 40_000  # of each split
FEWEST_EACH_WAY = 20  # steps with the target and without it
LONGEST_DAYS = 365


def horizon_days(network: Pretrained) -> float:
    """The last bin is followed to its end for few steps."""
    edges = network.targets.edges_days
    return min(edges[max(len(edges) - 2, 1)], LONGEST_DAYS)


class Sample(NamedTuple):
    """Some steps."""

    vectors: NDArray[np.float32]
    prior_use: NDArray[np.float32]
    outcomes: NDArray[np.int8]  # by target 1, 0, or -1 where it has occurred already


def _of_batch(network: Pretrained, future: Future) -> list[Tensor]:
    inputs, days, count = future.inputs, horizon_days(network), len(network.baseline)
    steps = Steps.of(inputs, network.encoder.base_ids)
    own = follow_targets(future, steps.clock_days, len(network.targets.codes))
    # A step that is followed for less could only be a case, so it would reward knowing the date.
    is_known = (future.followed_days >= days) | future.dies
    rows, visits = is_known.nonzero().T
    outcomes = torch.zeros(len(rows), count + 1, dtype=torch.int8, device=rows.device)
    outcomes[:, count - 1] = (future.dies & (future.followed_days <= days))[rows, visits]
    at_risk = ((own.so_far == 0) & (own.days > 0))[rows, visits]
    is_case = (own.occurs & (own.days <= days))[rows, visits]
    known = torch.where(at_risk, is_case, -1).to(torch.int8)
    outcomes = outcomes.scatter(1, future.targets[rows] % (count + 1), known)[:, :count]

    ages, tokens = steps.sum(torch.stack([inputs.ages, torch.ones_like(inputs.ages)], 2)).unbind(2)
    age = ages / tokens.clamp(min=1) / 50
    use = (steps.active.cumsum(1), (tokens * steps.active).cumsum(1), steps.clock_days)
    sex = (inputs.sex == 1)[:, None].expand_as(age)
    features = torch.stack([torch.ones_like(age), age, age**2, sex, *(t.log1p() for t in use)], 2)
    vectors = network.encoder(inputs).visits
    return [t.cpu() for t in (vectors[rows, visits], features[rows, visits], outcomes)]


@torch.no_grad()
def _sample(network: Pretrained, batches: Loader[Future], steps: int) -> Sample:
    """Whole batches, which come in a random order, until there are enough."""
    wanted = math.ceil(len(batches) * MOST_STEPS / max(steps, 1))
    some = (moved(one, network.baseline.device) for one in islice(batches.epoch(0), wanted))
    parts = [_of_batch(network, future) for future in some]
    return Sample(*(torch.cat(own).numpy() for own in zip(*parts, strict=True)))


def judge(network: Pretrained, splits: Sequence[tuple[Loader[Future], int]]) -> list[GroupSkill]:
    """`splits` are the shuffled batches of `train` and `tuning`, each with its number of steps.

    A group is the text before a code's first `//`.
    """
    if not all(steps for _, steps in splits):
        return []
    train, tuning = (_sample(network.eval(), *split) for split in splits)
    weights = network.weights()[:, FIRST].detach().cpu().numpy()
    by_group: dict[str, list[tuple[float, float]]] = {}
    for target, name in enumerate(network.targets.names):
        learnt, judged = train.outcomes[:, target], tuning.outcomes[:, target]
        if min((judged == 0).sum(), (judged == 1).sum()) >= FEWEST_EACH_WAY:
            fitted = np.linalg.lstsq(train.prior_use[learnt >= 0], learnt[learnt >= 0], None)[0]
            both = tuning.vectors @ weights[target], tuning.prior_use @ fitted
            network_auc, prior_auc = (
                auc(own[judged >= 0], judged[judged >= 0] == 1) for own in both
            )
            by_group.setdefault(name.partition("//")[0], []).append((network_auc, prior_auc))
    return [
        GroupSkill(
            group=group,
            targets=len(pairs),
            auc=float(np.mean(pairs, axis=0)[0]),
            prior_use_auc=float(np.mean(pairs, axis=0)[1]),
        )
        for group, pairs in by_group.items()
    ]
