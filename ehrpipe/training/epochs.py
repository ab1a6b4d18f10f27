"""The loop over epochs that pretraining and survival training share."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, distributed, nn

from ehrpipe.errors import UsageError
from ehrpipe.model.devices import mixed_precision, prefetched, seed_generators
from ehrpipe.tensors.batch import Batch
from ehrpipe.tensors.loader import Loader
from ehrpipe.training.checkpoints import Checkpoint, PhaseName, Progress, save_checkpoint
from ehrpipe.training.optimiser import Optimiser, under
from ehrpipe.training.spec import TrainingSpec, World

CHECKPOINT_SECONDS = 300  # within an epoch; one is also saved after each
REPORT_SECONDS = 60


@dataclass(frozen=True)
class Phase:
    """What one phase learns, and from what."""

    phase: PhaseName
    objective: nn.Module  # maps a batch to (summed loss, number of terms)
    train: Loader
    tuning: Loader
    terms: float  # in the loss of a whole epoch
    epochs: int
    learning_rate: float

    def steps_per_epoch(self, world: World) -> int:
        return -(-len(self.train) // world.size)


class EpochLoop:
    def __init__(
        self, course: Phase, spec: TrainingSpec, world: World, say: Callable[[str], None]
    ) -> None:
        self._course, self._spec, self._world, self._say = course, spec, world, say
        self._device = next(course.objective.parameters()).device
        self._best: dict[str, Tensor] = {}
        self.progress = Progress(course.phase, course.steps_per_epoch(world))
        self._optimiser = Optimiser(
            course.objective,
            learning_rate=course.learning_rate,
            steps_per_epoch=self.progress.steps_per_epoch,
            epochs=course.epochs,
            distributed=world.size > 1,
        )

    def resume(self, checkpoint: Checkpoint) -> None:
        self.progress = checkpoint.progress
        self._optimiser.restore(checkpoint.tensors)
        self._best = under("best.", checkpoint.tensors)
        self._say(f"Resuming {self._course.phase} after {self.progress.epoch} whole epochs")

    def run(self) -> None:
        """Leaves the objective with the weights that did best on `tuning`, or else the last."""
        progress, patience = self.progress, self._spec.training.patience
        while progress.epoch < min(self._course.epochs, progress.best_epoch + patience):
            train_loss = self._train_epoch()
            self._finish_epoch(train_loss, self._tuning_loss())
        self._course.objective.load_state_dict(self._best)

    def _train_epoch(self) -> float:
        """The mean loss of this rank's share."""
        progress, steps = self.progress, self.progress.steps_per_epoch
        # A constant, and not the batch's own count: length buckets correlate with the outcome.
        scale = len(self._course.train) / self._course.terms
        loss_sum = torch.tensor(progress.loss_sum, dtype=torch.float64, device=self._device)
        saved = reported = time.monotonic()
        for batch, weight in prefetched(self._remaining_batches(), self._device):
            number = progress.epoch * steps + progress.step
            self._seed(0, number, self._world.rank)
            loss, terms = self._optimiser.step(batch, number, scale * weight)
            loss_sum += loss
            progress.loss_terms += terms
            progress.step += 1
            if time.monotonic() - reported >= REPORT_SECONDS:
                self._say(f"{self._title(progress.epoch + 1)}: step {progress.step} of {steps}")
                reported = time.monotonic()
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                progress.loss_sum = loss_sum.item()
                self._save()
                saved = time.monotonic()
        return loss_sum.item() / max(progress.loss_terms, 1)

    def _remaining_batches(self) -> Iterator[tuple[Batch, float]]:
        """A rank left without a batch for the last step takes it anyway, at weight 0."""
        loader, progress, world = self._course.train, self.progress, self._world
        count = progress.steps_per_epoch - progress.step
        start = progress.step * world.size + world.rank
        own = ((batch, 1.0) for batch in loader.epoch(progress.epoch, start=start, step=world.size))
        spare = ((batch, 0.0) for batch in loader.epoch(progress.epoch))
        return itertools.islice(itertools.chain(own, spare), count)

    @torch.no_grad()
    def _tuning_loss(self) -> float | None:
        totals = torch.zeros(2, dtype=torch.float64, device=self._device)
        self._seed(1, 0, self._world.rank)  # the same codes are hidden in every epoch
        share = self._course.tuning.epoch(0, start=self._world.rank, step=self._world.size)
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
        progress = self.progress
        if not math.isfinite(train_loss + (tuning_loss or 0)):
            raise UsageError(
                "training.learning_rate: the loss is no longer finite. "
                f"Set it below {self._course.learning_rate:g}."
            )
        progress.epoch += 1
        progress.step, progress.loss_sum, progress.loss_terms = 0, 0.0, 0
        if tuning_loss is None or progress.best_loss is None or tuning_loss < progress.best_loss:
            progress.best_epoch, progress.best_loss = progress.epoch, tuning_loss
            weights = self._optimiser.averaged.state_dict()
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        progress.history.append(
            {
                "phase": progress.phase,
                "epoch": progress.epoch,
                "train_loss": train_loss,
                "tuning_loss": tuning_loss,
            }
        )
        self._save()
        tuning = "" if tuning_loss is None else f", {tuning_loss:.4f} on tuning"
        self._say(f"{self._title(progress.epoch)}: loss {train_loss:.4f} on train{tuning}")

    def _save(self) -> None:
        if self._world.rank == 0:
            best = {f"best.{name}": tensor for name, tensor in self._best.items()}
            checkpoint = Checkpoint(self.progress, self._optimiser.state() | best)
            save_checkpoint(checkpoint, self._spec.checkpoints)

    def _seed(self, *place: int) -> None:
        entropy = [self._spec.training.seed, self._course.phase == "survival", *place]
        seed_generators(self._device, int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def _title(self, epoch: int) -> str:
        name = "Pretraining epoch" if self._course.phase == "pretraining" else "Epoch"
        return f"{name} {epoch} of at most {self._course.epochs}"
