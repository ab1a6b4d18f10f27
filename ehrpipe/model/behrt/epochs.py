"""How any objective is trained: the optimiser's step, checkpoints, and the loop over epochs.

Pretraining and survival training each give it a `Phase`.
"""

import copy
import hashlib
import itertools
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.errors import UsageError
from ehrpipe.facts import Epoch
from ehrpipe.model.behrt.devices import (
    advice_when_out_of_memory,
    mixed_precision,
    prefetched,
    seed_generators,
)
from ehrpipe.model.behrt.distributed import TrainingSpec, World
from ehrpipe.progress import progress
from ehrpipe.tensors.loader import Loader

logger = logging.getLogger(__name__)

MOMENTUM = 0.95
# Five rounds of this odd polynomial take every singular value that is not tiny to about 1.
NEWTON_SCHULZ, ROUNDS = (3.4445, -4.775, 2.0315), 5
MUON_STEP = 0.8  # a weight's root mean square step at a rate of 1; AdamW's is about 0.2

WARM_UP_SHARE = 0.05
# Strong, since most codes say nothing about the future and a model soon memorises them.
WEIGHT_DECAY = 1.0
# A small cohort needs small batches to get enough steps; a large one fills the device.
STEPS_PER_EPOCH = 300
MIN_BATCH_TOKENS, MIN_BATCH_STEPS = 512, 64
LEARNING_RATE_TIMES_WIDTH = 0.128
# Only against blow-ups. Routine clipping would shrink the batches with most events.
MAX_GRADIENT_NORM = 5.0

CHECKPOINT_SECONDS = 300  # within an epoch; one is also saved after each
CHECKPOINT_FILE = "checkpoint"
DIGEST_BYTES = 32


# The step: Muon and AdamW on one schedule, and a running average of the weights.


def orthogonalised(matrices: Tensor) -> Tensor:
    """(count, rows, columns), each with its singular vectors kept."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    first, third, fifth = NEWTON_SCHULZ
    x = matrices / matrices.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1e-12)
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth), x, beta=first
        )
    return x


class Muon:
    """Momentum whose directions all get a step of about one size (Jordan et al., 2024).

    AdamW is slow to find the few directions that carry the outcome, and memorises codes meanwhile.
    torch's own Muon works in bf16. On a CPU that has to emulate that, a training step then takes
    1.3 to 2.4 times as long. Matrices of one shape are stacked, which spares a GPU many kernels.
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
        self.objective.load_state_dict(_under("live.", state))
        self.averaged.load_state_dict(_under("averaged.", state))
        for shape, momenta in self._muon.momenta.items():
            momenta.copy_(state[f"muon.{shape}"])
        moments: dict[int, dict[str, Tensor]] = {}
        for name, tensor in _under("adamw.", state).items():
            index, key = name.split(".")
            moments.setdefault(int(index), {})[key] = tensor
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": moments})

    def _rate_share(self, number: int) -> float:
        warm_up = min((number + 1) / (WARM_UP_SHARE * self._steps), 1)
        return warm_up * (1 + math.cos(math.pi * number / self._steps)) / 2


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


# Checkpoints: the state of an unfinished training, as one file that is whole or absent.

PhaseName = Literal["pretraining", "survival"]


@dataclass
class PhaseState:
    steps_per_epoch: int
    epoch: int = 0  # finished
    step: int = 0  # finished in the epoch under way
    loss_sum: float = 0.0  # over those steps
    loss_terms: int = 0
    best_epoch: int = 0  # from 1; 0 for the weights that it started with
    best_loss: float | None = None
    history: list[Epoch] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    """It holds no random state: each step seeds its generators from its own number."""

    state: PhaseState
    tensors: dict[str, Tensor]


def save_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """A SHA-256 digest and then safetensors, one of which holds the state as JSON."""
    record = json.dumps(asdict(checkpoint.state))
    tensors = {name: tensor.cpu() for name, tensor in checkpoint.tensors.items()}
    tensors["progress"] = torch.frombuffer(bytearray(record.encode()), dtype=torch.uint8)
    body = safetensors.torch.save(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    aside = folder / f"{CHECKPOINT_FILE}.partial"
    with aside.open("wb") as file:
        file.write(hashlib.sha256(body).digest())
        file.write(body)
        file.flush()
        os.fsync(file.fileno())
    aside.replace(folder / CHECKPOINT_FILE)


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """None if it is absent or damaged: training from the start gives the same weights."""
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    with path.open("rb") as file:
        digest, body = file.read(DIGEST_BYTES), file.read()
    if hashlib.sha256(body).digest() != digest:
        return None
    tensors = safetensors.torch.load(body)
    record = json.loads(tensors.pop("progress").numpy().tobytes())
    return Checkpoint(PhaseState(**record), tensors)


# The loop over epochs.


@dataclass(frozen=True)
class Phase:
    """What one phase learns, and from what."""

    name: PhaseName
    objective: nn.Module  # maps a batch to (summed loss, number of terms)
    train: Loader[Any]
    tuning: Loader[Any]  # in cross-validation, each network's own fold
    terms: int  # in the loss of a whole epoch
    epochs: int
    learning_rate: float
    is_fitted: bool = False  # then its first weights are kept, unless an epoch does better

    def steps_per_epoch(self, world: World) -> int:
        return -(-len(self.train) // world.size)


def batch_size(training: TrainingSettings, model: ModelSettings, places: int, full: int) -> int:
    """In places of windows, for a pass over so many."""
    least = MIN_BATCH_STEPS if model.encoder == "steps" else MIN_BATCH_TOKENS
    return training.batch_tokens or min(max(places // STEPS_PER_EPOCH, least), full)


def learning_rate(training: TrainingSettings, model: ModelSettings) -> float:
    return training.learning_rate or LEARNING_RATE_TIMES_WIDTH / model.dimensions.width


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """The caller's own random numbers go on afterwards as if nothing had been drawn."""
    with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
        seed_generators(device or torch.device("cpu"), seed)
        yield


def fit_phase(phase: Phase, spec: TrainingSpec, world: World, device: torch.device) -> PhaseState:
    """It resumes from the spec's checkpoint if it can."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with seeded(spec.training.seed, device), advice_when_out_of_memory(phase.train.batch_tokens):
        phase.objective.to(device)
        loop, checkpoint = EpochLoop(phase, spec, world), load_checkpoint(spec.checkpoints)
        # Another number of processes or kind of device changes the steps, and so the schedule.
        if checkpoint and checkpoint.state.steps_per_epoch == loop.state.steps_per_epoch:
            loop.resume(checkpoint)
        elif checkpoint and world.rank == 0:
            logger.info("The checkpoint was made on other hardware, so training starts again")
        loop.run()
    phase.objective.eval()
    return loop.state


class EpochLoop:
    def __init__(self, phase: Phase, spec: TrainingSpec, world: World) -> None:
        self._phase, self._spec, self._world = phase, spec, world
        self._device = next(phase.objective.parameters()).device
        self._best: dict[str, Tensor] = {}
        self.state = PhaseState(phase.steps_per_epoch(world))
        self._optimiser = Optimiser(
            phase.objective,
            learning_rate=phase.learning_rate,
            steps_per_epoch=self.state.steps_per_epoch,
            epochs=phase.epochs,
            distributed=world.size > 1,
        )

    def resume(self, checkpoint: Checkpoint) -> None:
        self.state = checkpoint.state
        self._optimiser.restore(checkpoint.tensors)
        self._best = _under("best.", checkpoint.tensors)
        self._log(f"Resuming {self._phase.name} after {self.state.epoch} whole epochs")

    def run(self) -> None:
        """Leaves the objective with the weights that did best on `tuning`, or else the last."""
        state, patience = self.state, self._spec.training.patience
        title = "Pretraining BEHRT" if self._phase.name == "pretraining" else "Training BEHRT"
        meter = progress(title, "steps", state.steps_per_epoch * self._phase.epochs)
        if self._phase.is_fitted and not self._best:
            self._keep_if_best(self._tuning_loss())
        with meter if self._world.rank == 0 else nullcontext(lambda _: None) as advance:
            advance(state.epoch * state.steps_per_epoch + state.step)
            while state.epoch < min(self._phase.epochs, state.best_epoch + patience):
                train_loss = self._train_epoch(advance)
                self._finish_epoch(train_loss, self._tuning_loss())
        self._phase.objective.load_state_dict(self._best)

    def _train_epoch(self, advance: Callable[[int], None]) -> float:
        """The mean loss of this rank's share."""
        state, steps = self.state, self.state.steps_per_epoch
        # A constant, and not the batch's own count: length buckets correlate with the outcome.
        scale = len(self._phase.train) / self._phase.terms
        loss_sum = torch.tensor(state.loss_sum, dtype=torch.float64, device=self._device)
        saved = time.monotonic()
        for batch, weight in prefetched(self._remaining_batches(), self._device):
            number = state.epoch * steps + state.step
            self._seed(0, number, self._world.rank)
            loss, terms = self._optimiser.step(batch, number, scale * weight)
            loss_sum += loss
            state.loss_terms += terms
            state.step += 1
            advance(1)
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                state.loss_sum = loss_sum.item()
                self._save()
                saved = time.monotonic()
        return loss_sum.item() / max(state.loss_terms, 1)

    def _remaining_batches(self) -> Iterator[tuple[Any, float]]:
        """A rank left without a batch for the last step takes it anyway, at weight 0."""
        loader, state, world = self._phase.train, self.state, self._world
        count = state.steps_per_epoch - state.step
        start = state.step * world.size + world.rank
        own = ((batch, 1.0) for batch in loader.epoch(state.epoch, start=start, step=world.size))
        spare = ((batch, 0.0) for batch in loader.epoch(state.epoch))
        return itertools.islice(itertools.chain(own, spare), count)

    @torch.no_grad()
    def _tuning_loss(self) -> float | None:
        totals = torch.zeros(2, dtype=torch.float64, device=self._device)
        self._seed(1, 0, self._world.rank)  # the same codes are hidden in every epoch
        share = self._phase.tuning.epoch(0, start=self._world.rank, step=self._world.size)
        for batch in prefetched(share, self._device):
            with mixed_precision(self._device):
                loss, terms = self._optimiser.averaged(batch)
            totals[0] += loss
            totals[1] += terms
        if self._world.size > 1:
            distributed.all_reduce(totals)
        loss_sum, count = totals.tolist()
        return loss_sum / count if count else None

    def _finish_epoch(self, train_loss: float, tuning_loss: float | None) -> None:
        state = self.state
        if not math.isfinite(train_loss + (tuning_loss or 0)):
            raise UsageError(
                "training.learning_rate: the loss is no longer finite. "
                f"Set it below {self._phase.learning_rate:g}."
            )
        state.epoch += 1
        state.step, state.loss_sum, state.loss_terms = 0, 0.0, 0
        self._keep_if_best(tuning_loss)
        state.history.append(
            {
                "phase": self._phase.name,
                "epoch": state.epoch,
                "train_loss": train_loss,
                "tuning_loss": tuning_loss,
            }
        )
        self._save()
        tuning = "" if tuning_loss is None else f", {tuning_loss:.4f} on tuning"
        self._log(f"{self._title(state.epoch)}: loss {train_loss:.4f} on train{tuning}")

    def _keep_if_best(self, tuning_loss: float | None) -> None:
        state = self.state
        if tuning_loss is None or state.best_loss is None or tuning_loss < state.best_loss:
            state.best_epoch, state.best_loss = state.epoch, tuning_loss
            weights = self._optimiser.averaged.state_dict()
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}

    def _log(self, message: str) -> None:
        if self._world.rank == 0:
            logger.info("%s", message)

    def _save(self) -> None:
        if self._world.rank == 0:
            best = {f"best.{name}": tensor for name, tensor in self._best.items()}
            checkpoint = Checkpoint(self.state, self._optimiser.state() | best)
            save_checkpoint(checkpoint, self._spec.checkpoints)

    def _seed(self, *place: int) -> None:
        entropy = [self._spec.training.seed, self._phase.name == "survival", *place]
        seed_generators(self._device, int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _title(self, epoch: int) -> str:
        name = "Pretraining epoch" if self._phase.name == "pretraining" else "Epoch"
        return f"{name} {epoch} of at most {self._phase.epochs}"
