"""Where BEHRT's training starts: the stages `pretrain` and `train`, and torchrun's ranks.

It runs on a bare GPU image. torch is imported late, since a cached run does not need it.
"""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.facts import Pretraining
from ehrpipe.model.behrt.distributed import (
    TrainingSpec,
    assignments,
    is_follower,
    leading,
    reporting_to_parent,
    run_under_torchrun,
    under_torchrun,
    with_followers,
)
from ehrpipe.model.pretrained.corpus import as_prepared
from ehrpipe.model.stored_files import HISTORY
from ehrpipe.store.documents import write_document
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.training_data import TrainingData

if TYPE_CHECKING:
    from ehrpipe.model.behrt.survival import Trainer
    from ehrpipe.model.pretrained.trainer import Pretrainer

logger = logging.getLogger("ehrpipe.model.behrt.training")  # a rank runs this file as __main__


def _trainer(spec: TrainingSpec) -> "Trainer | Pretrainer":
    from ehrpipe.model.behrt.survival import Trainer
    from ehrpipe.model.pretrained.trainer import Pretrainer

    return Pretrainer(spec) if spec.pretrains else Trainer(spec)


def train_networks(spec: TrainingSpec, folder: Path) -> None:
    """Rank 0's part. It writes into `folder`, and resumes from the spec's checkpoints if it can."""
    trainer = _trainer(spec)
    # With the device settled, no follower can decide anything otherwise.
    training = replace(spec.training, device="cuda" if trainer.device.type == "cuda" else "cpu")
    with with_followers(replace(spec, training=training)) as world:
        if trainer.phase.epochs:
            _announce(trainer, spec, world.size)
        state = trainer.fit(world)
    trainer.save(state, folder)


def _announce(trainer: "Trainer | Pretrainer", spec: TrainingSpec, processes: int) -> None:
    import torch

    networks = getattr(trainer, "networks", [trainer.phase.objective])
    parameters = sum(weight.numel() for weight in networks[0].parameters())
    where = "the CPU (no GPU found)" if spec.training.device == "auto" else "the CPU"
    if trainer.device.type == "cuda":
        where = f"cuda ({torch.cuda.get_device_name(trainer.device)})"
    shared = f" in {processes} processes" if processes > 1 else ""
    verb = "Pretraining" if spec.pretrains else "Training"
    logger.info("%s %s parameters on %s%s", verb, f"{parameters:,}", where, shared)
    if len(networks) > 1:
        logger.info("Cross-validating: a network for each of %s folds", len(networks))


def follow() -> None:
    """Takes part in each of rank 0's trainings."""
    for spec, world in assignments():
        _trainer(spec).fit(world)


def _run_rank(spec_json: str, folder: str) -> None:
    """The process that started torchrun keeps the lock and makes the record."""
    with reporting_to_parent():
        if is_follower():
            follow()
        else:
            with leading():
                train_networks(TrainingSpec.from_json(spec_json), Path(folder))


@dataclass(frozen=True)
class Machine:
    """Where a training runs. A model is not trained again because this has changed."""

    checkpoints: Path = field(default=Path(), compare=False)
    gpus: int = field(default=1, compare=False)


@dataclass(frozen=True)
class TrainFacts:
    model: dict[str, Any]  # what the summary says of it


@contextmanager
def checkpoints(out: Folder, key: str, data: Sequence[Entry[Any]]) -> Iterator[Path]:
    """A folder that outlives a failed training. `clean` keeps it while it keeps that data."""
    folder = out.subfolder("checkpoints", key)
    addresses = [entry.address for entry in data]
    write_document(folder / "owner.json", {"data": addresses}, out.file_mode)
    yield out.subfolder("checkpoints", key, "state")
    out.discard(folder)


def _trained(spec: TrainingSpec, gpus: int, folder: Path) -> Any:
    """Returns the history that was written beside the weights."""
    if gpus > 1 and not under_torchrun():
        run_under_torchrun(gpus, __name__, spec.to_json(), str(folder))
    else:
        train_networks(spec, folder)
    return json.loads((folder / HISTORY).read_bytes())


@dataclass(frozen=True)
class PretrainFacts:
    pretraining: Pretraining


@stage(version=3, outlives_releases=True)
def pretrain(
    folder: Path,
    corpus: Entry[None],
    vocabulary: Entry[Any],
    model_settings: ModelSettings,
    training_settings: TrainingSettings,
    first_weights: Digested[Path] | None,
    machine: Machine,
) -> PretrainFacts:
    prepared, start = (
        as_prepared(corpus.folder, vocabulary.folder),
        first_weights.value if first_weights else None,
    )
    spec = TrainingSpec(
        prepared,
        model_settings,
        training_settings,
        machine.checkpoints,
        start=start,
        pretrains=True,
    )
    return PretrainFacts(_trained(spec, machine.gpus, folder))


@stage(version=9, outlives_releases=True)
def train(
    folder: Path,
    data: TrainingData,
    model_settings: ModelSettings,
    training_settings: TrainingSettings,
    first_weights: Entry[Any] | Digested[Path] | None,
    machine: Machine,
) -> TrainFacts:
    """`first_weights` are this folder's pretraining, or another model."""
    start, is_borrowed = None, False
    if isinstance(first_weights, Digested):
        start, is_borrowed = first_weights.value, True
    elif first_weights:
        start, is_borrowed = (
            first_weights.folder,
            first_weights.facts.pretraining["from_another_model"],
        )
    settings = model_settings, training_settings
    spec = TrainingSpec(data.prepared, *settings, machine.checkpoints, data.task, start)
    about = {"from_another_model": is_borrowed, "frozen_encoder": training_settings.freeze_encoder}
    return TrainFacts(_trained(spec, machine.gpus, folder) | about)


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
