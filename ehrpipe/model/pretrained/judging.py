"""How well the pretrained network foretells each group of targets on `tuning`.

The measure is the AUC for a first occurrence within one horizon, among the steps that are followed
for that long or until death. Beside it stands that of age, sex and prior use, fitted to those very steps.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata
from torch import Tensor
from torch.nn import functional

from ehrpipe.facts import GroupSkill
from ehrpipe.model.behrt.devices import moved
from ehrpipe.model.behrt.step_encoder import Steps
from ehrpipe.model.pretrained.heads import FIRST, Pretrained, follow_targets
from ehrpipe.model.pretrained.targets import Future

MOST_STEPS = 20_000  # more are sampled
FEWEST_EACH_WAY = 20  # steps with the target and without it
LONGEST_DAYS = 365


def horizon_days(network: Pretrained) -> float:
    """The last bin is followed to its end for few steps."""
    edges = network.targets.edges_days
    return min(edges[max(len(edges) - 2, 1)], LONGEST_DAYS)


def _of_batch(network: Pretrained, future: Future, share: float) -> list[Tensor]:
    """For some steps: their vectors, their prior use, and by target 1, 0, or -1 if not at risk."""
    inputs, days, count = future.inputs, horizon_days(network), len(network.baseline)
    steps = Steps.of(inputs, network.encoder.base_ids)
    own = follow_targets(future, steps.clock_days, len(network.targets.codes))
    # A step that is followed for less could only be a case, so it would reward knowing the date.
    is_known = (future.followed_days >= days) | future.dies
    rows, visits = (is_known & (torch.rand_like(steps.clock_days) < share)).nonzero().T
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


def _auc(scores: NDArray[Any], is_case: NDArray[np.bool_]) -> float:
    cases = int(is_case.sum())
    above = rankdata(scores)[is_case].sum() - cases * (cases + 1) / 2
    return float(above / cases / (len(is_case) - cases))


@torch.no_grad()
def judge(network: Pretrained, batches: Iterable[Future], steps: int) -> list[GroupSkill]:
    """`batches` have so many steps. A group is the text before a code's first `//`."""
    device, share = network.baseline.device, MOST_STEPS / max(steps, 1)
    parts = [_of_batch(network.eval(), moved(future, device), share) for future in batches]
    if not parts:
        return []
    vectors, features, outcomes = (torch.cat(own) for own in zip(*parts, strict=True))
    by_group: dict[str, list[tuple[float, float]]] = {}
    weights = network.weights()[:, FIRST].cpu()
    for name, weight, outcome in zip(
        network.targets.names, weights, outcomes.T.numpy(), strict=True
    ):
        if min((outcome == 0).sum(), (outcome == 1).sum()) >= FEWEST_EACH_WAY:
            known, is_case = features.numpy()[outcome >= 0], outcome[outcome >= 0] == 1
            prior_use = known @ np.linalg.lstsq(known, is_case, rcond=None)[0]
            scores = functional.linear(vectors, weight).numpy()[outcome >= 0]
            pair = _auc(scores, is_case), _auc(prior_use, is_case)
            by_group.setdefault(name.partition("//")[0], []).append(pair)
    return [
        GroupSkill(
            group=group,
            targets=len(pairs),
            auc=float(np.mean(pairs, axis=0)[0]),
            prior_use_auc=float(np.mean(pairs, axis=0)[1]),
        )
        for group, pairs in by_group.items()
    ]
