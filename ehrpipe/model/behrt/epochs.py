"""How any objective is trained: its checkpoints, and the loop over epochs.

Pretraining and survival training each give it a `Phase`.
"""

import hashlib
import itertools
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, distributed, nn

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
from ehrpipe.model.behrt.optimiser import Optimiser
from ehrpipe.progress import progress
from ehrpipe.tensors.loader import Loader

logger = logging.getLogger(__name__)

# A small cohort needs small batches to get enough steps; a large one fills the device.
STEPS_PER_EPOCH = 300
MIN_BATCH_TOKENS, MIN_BATCH_STEPS = 512, 64
LEARNING_RATE_TIMES_WIDTH = 0.128

CHECKPOINT_SECONDS = 300  # within an epoch; one is also saved after each
CHECKPOINT_FILE = "checkpoint"
DIGEST_BYTES = 32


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


def batch_size(
    training: TrainingSettings,
    model: ModelSettings,
    places: int,
    full: int,
    steps: int = STEPS_PER_EPOCH,
) -> int:
    """In places of windows, for a pass over so many in about so many steps."""
    least = MIN_BATCH_STEPS if model.encoder == "steps" else MIN_BATCH_TOKENS
    return training.batch_tokens or min(max(places // steps, least), full)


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
        self._best = {
            name.removeprefix("best."): tensor
            for name, tensor in checkpoint.tensors.items()
            if name.startswith("best.")
        }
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
