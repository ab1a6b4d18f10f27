"""The training step: Muon and AdamW on one schedule, and a running average of the weights."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ehrpipe.model.behrt.devices import mixed_precision
from ehrpipe.model.behrt.muon import Muon

WARM_UP_SHARE = 0.05
# Strong, since most codes say nothing about the outcome and a model soon memorises them.
WEIGHT_DECAY = 1.0
# Only against blow-ups. Routine clipping would shrink the batches with most events.
MAX_GRADIENT_NORM = 5.0


class Optimiser:
    """Trains `objective`, a module that maps a batch to (summed loss, number of terms).

    Batches of one length have unlike outcomes, so the mean risk swings from step to step.
    `averaged` smooths that over about half an epoch; it is what is evaluated and kept.
    """

    def __init__(
        self,
        objective: nn.Module,
        *,
        learning_rate: float,
        steps_per_epoch: int,
        epochs: int,
        distributed: bool = False,
    ) -> None:
        self.objective = objective
        self.averaged = copy.deepcopy(objective).requires_grad_(False).eval()
        self._peak_rate = learning_rate
        self._steps_per_epoch = steps_per_epoch
        self._steps = steps_per_epoch * epochs

        trained = {name: p for name, p in objective.named_parameters() if p.requires_grad}
        self._weights: list[Tensor] = list(trained.values())
        self._averages: list[Tensor] = [self.averaged.get_parameter(name) for name in trained]
        self._device = self._weights[0].device
        in_blocks = [name for name in trained if ".blocks." in name and trained[name].ndim == 2]
        self._muon = Muon([trained.pop(name) for name in in_blocks])
        groups: dict[float, list[Tensor]] = {}
        for name, weight in trained.items():
            decays = weight.ndim > 1 and not name.endswith("baseline")
            groups.setdefault(WEIGHT_DECAY * decays, []).append(weight)
        self._adamw = torch.optim.AdamW(
            [{"params": weights, "weight_decay": decay} for decay, weights in groups.items()],
            fused=True,
        )
        self._forward = DistributedDataParallel(objective) if distributed else objective

    def step(self, batch: object, number: int, scale: float) -> tuple[Tensor, int]:
        """Step `number`, from 0, on the batch's loss times `scale`. It never waits for a GPU."""
        with mixed_precision(self._device):
            loss, count = self._forward(batch)
        (loss * scale).backward()
        nn.utils.clip_grad_norm_(self._weights, MAX_GRADIENT_NORM, foreach=True)
        rate = self._peak_rate * self._rate_share(number)
        for group in self._adamw.param_groups:
            group["lr"] = rate
        self._adamw.step()
        self._muon.step(rate, WEIGHT_DECAY)
        self.objective.zero_grad()
        memory = max(min(number / 4, self._steps_per_epoch / 2), 1)
        with torch.no_grad():
            torch._foreach_lerp_(self._averages, self._weights, 1 / memory)
        return loss.detach(), count

    def state(self) -> dict[str, Tensor]:
        moments = self._adamw.state_dict()["state"]
        return {
            **self.objective.state_dict(prefix="live."),
            **self.averaged.state_dict(prefix="averaged."),
            **{f"adamw.{i}.{key}": moments[i][key] for i in moments for key in moments[i]},
            **{f"muon.{shape}": momenta for shape, momenta in self._muon.momenta.items()},
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        self.objective.load_state_dict(under("live.", state))
        self.averaged.load_state_dict(under("averaged.", state))
        for shape, momenta in self._muon.momenta.items():
            momenta.copy_(state[f"muon.{shape}"])
        moments: dict[int, dict[str, Tensor]] = {}
        for name, tensor in under("adamw.", state).items():
            index, key = name.split(".")
            moments.setdefault(int(index), {})[key] = tensor
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": moments})

    def _rate_share(self, number: int) -> float:
        warm_up = min((number + 1) / (WARM_UP_SHARE * self._steps), 1)
        return warm_up * (1 + math.cos(math.pi * number / self._steps)) / 2


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
