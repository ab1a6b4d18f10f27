"""One step of training: Muon and AdamW on one schedule, and a running average of the weights."""

import copy
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.adamw import adamw

from ehrpipe.model.behrt.devices import has_bf16, mixed_precision

MOMENTUM = 0.95
# Five rounds of this odd polynomial take every singular value that is not tiny to about 1.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.775, 2.0315), 5
MUON_STEP = 0.8  # a weight's root mean square step at a rate of 1; AdamW's is about 0.2

WARM_UP_SHARE = 0.05
# Strong, since most codes say nothing about the future and a model soon memorises them.
WEIGHT_DECAY = 1.0
# Only against blow-ups. Routine clipping would shrink the batches with most events.
MAX_GRADIENT_NORM = 5.0


def orthogonalised(matrices: Tensor) -> Tensor:
    """(count, rows, columns), each with its singular vectors kept."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    first, third, fifth = NEWTON_SCHULZ
    x = matrices / matrices.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
    x = x.bfloat16() if has_bf16(x.device) else x
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first
        )
    return x.to(matrices.dtype)


class Muon:
    """Momentum whose directions all get a step of about one size (Jordan et al., 2024).

    AdamW is slow to find the few directions that carry the outcome, and memorises codes meanwhile.
    torch's own Muon always works in bf16. On a CPU that has to emulate that, a step then takes
    1.3 to 2.4 times as long. Matrices of one shape are stacked, which spares many kernels.
    """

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
            size = rate * MUON_STEP * max(weights[0].shape) ** 0.5
            torch._foreach_mul_(weights, 1 - rate * weight_decay)
            torch._foreach_add_(weights, orthogonalised(ahead).unbind(), alpha=-size)


class AdamW:
    """torch's fused step. Its class would import the compiler, which takes a second."""

    def __init__(self, weights: Sequence[Tensor], weight_decay: float) -> None:
        self._weights, self._weight_decay = list(weights), weight_decay
        self.means, self.squares = ([torch.zeros_like(w) for w in weights] for _ in range(2))
        self.steps = [weight.new_zeros(()) for weight in weights]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        used = [n for n, weight in enumerate(self._weights) if weight.grad is not None]
        weights, means, squares, steps = (
            [each[n] for n in used]
            for each in (self._weights, self.means, self.squares, self.steps)
        )
        adamw(
            weights,
            [cast(Tensor, weight.grad) for weight in weights],
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )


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
        self._adamws = [AdamW(weights, decay) for decay, weights in groups.items()]
        self._forward = DistributedDataParallel(objective) if distributed else objective

    def step(self, batch: object, number: int, scale: float) -> tuple[Tensor, int]:
        """Step `number`, from 0, on the batch's loss times `scale`. It never waits for a GPU."""
        with mixed_precision(self._device):
            loss, count = self._forward(batch)
        (loss * scale).backward()
        nn.utils.clip_grad_norm_(self._weights, MAX_GRADIENT_NORM, foreach=True)
        rate = self._peak_rate * self._rate_share(number)
        for group in self._adamws:
            group.step(rate)
        self._muon.step(rate, WEIGHT_DECAY)
        for weight in self._weights:
            weight.grad = None
        memory = max(min(number / 4, self._steps_per_epoch / 2), 1)
        with torch.no_grad():
            torch._foreach_lerp_(self._averages, self._weights, 1 / memory)
        return loss.detach(), count

    def state(self) -> dict[str, Tensor]:
        """The tensors themselves, and no copies."""
        moments = (t for own in self._adamws for t in (*own.means, *own.squares, *own.steps))
        return {
            **self.objective.state_dict(prefix="live."),
            **self.averaged.state_dict(prefix="averaged."),
            **{f"adamw.{number}": tensor for number, tensor in enumerate(moments)},
            **{f"muon.{shape}": momenta for shape, momenta in self._muon.momenta.items()},
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])

    def _rate_share(self, number: int) -> float:
        warm_up = min((number + 1) / (WARM_UP_SHARE * self._steps), 1)
        return warm_up * (1 + math.cos(math.pi * number / self._steps)) / 2
