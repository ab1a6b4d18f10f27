"""The loop over epochs that pretraining and survival training share."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from ehrpipe.errors import UsageError
from ehrpipe.model.behrt.devices import mixed_precision, prefetched, seed_generators
from ehrpipe.model.behrt.optimiser import Optimiser, under
from ehrpipe.model.behrt.resuming import Checkpoint, PhaseName, PhaseState, save_checkpoint
from ehrpipe.model.behrt.spec import TrainingSpec, World
from ehrpipe.progress import progress
from ehrpipe.tensors.loader import Loader

logger = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 300  # within an epoch; one is also saved after each


@dataclass(frozen=True)
class Phase:
    """What one phase learns, and from what."""

    name: PhaseName
    objective: nn.Module  # maps a batch to (summed loss, number of terms)
    train: Loader[Any]
    tuning: Loader[Any]  # in cross-validation, each network's own fold
    terms: float  # in the loss of a whole epoch
    epochs: int
    learning_rate: float

    def steps_per_epoch(self, world: World) -> int:
        return -(-len(self.train) // world.size)


class EpochLoop:
    def __init__(self, phase: Phase, spec: TrainingSpec, world: World) -> None:
        self._phase, self._spec, self._world = phase, spec, world
        self._device = next(phase.objective.parameters()).device
        self._best: dict[str, Tensor] = {}
        self.state = PhaseState(phase.name, phase.steps_per_epoch(world))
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
        self._best = under("best.", checkpoint.tensors)
        self._log(f"Resuming {self._phase.name} after {self.state.epoch} whole epochs")

    def run(self) -> None:
        """Leaves the objective with the weights that did best on `tuning`, or else the last."""
        state, patience = self.state, self._spec.training.patience
        title = "Pretraining BEHRT" if self._phase.name == "pretraining" else "Training BEHRT"
        meter = progress(title, "steps", state.steps_per_epoch * self._phase.epochs)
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
        if tuning_loss is None or state.best_loss is None or tuning_loss < state.best_loss:
            state.best_epoch, state.best_loss = state.epoch, tuning_loss
            weights = self._optimiser.averaged.state_dict()
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        state.history.append(
            {
                "phase": state.phase,
                "epoch": state.epoch,
                "train_loss": train_loss,
                "tuning_loss": tuning_loss,
            }
        )
        self._save()
        tuning = "" if tuning_loss is None else f", {tuning_loss:.4f} on tuning"
        self._log(f"{self._title(state.epoch)}: loss {train_loss:.4f} on train{tuning}")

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
