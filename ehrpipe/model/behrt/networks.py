"""From prepared shards and labels to the stored networks of BEHRT."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.model.behrt.distributed import start_workers
from ehrpipe.model.behrt.spec import TrainingSpec
from ehrpipe.model.behrt.storage import StoredModel, save_model
from ehrpipe.model.behrt.training import Trainer
from ehrpipe.tensors.labels import Prepared

logger = logging.getLogger(__name__)


def train(
    prepared: Prepared,
    model: ModelSettings,
    training: TrainingSettings,
    folder: Path,
    checkpoints: Path,
) -> None:
    """Writes the networks into `folder`, resuming from `checkpoints`, this spec's own folder."""
    spec = TrainingSpec(prepared, model, training, checkpoints)
    trainer = Trainer(spec)
    device = trainer.device
    # With these settled, no follower can decide otherwise.
    settled = replace(
        training,
        device="cuda" if device.type == "cuda" else "cpu",
        learning_rate=trainer.learning_rate,
        cross_validate=len(trainer.networks) > 1,
    )
    # The batch size follows from them. A follower that was given it would judge in batches of that
    # size, and the processes would then not share out the same batches of `tuning`.
    world = start_workers(replace(spec, training=settled))

    parameters = sum(weight.numel() for weight in trainer.networks[0].parameters())
    where = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU"
    why = " (no GPU found)" if training.device == "auto" and device.type == "cpu" else ""
    processes = f" in {world.size} processes" if world.size > 1 else ""
    logger.info("Training %s parameters on %s%s%s", f"{parameters:,}", where, why, processes)
    if len(trainer.networks) > 1:
        logger.info("Cross-validating: a network for each of %s folds", len(trainer.networks))
    state = trainer.fit(world)

    stored = StoredModel(
        networks=tuple(trainer.networks),
        settings=model,
        vocabulary=trainer.vocabulary,
        task=prepared.task,
        horizons_days=prepared.horizons_days,
        outcomes=prepared.outcomes,
    )
    history = {
        "device": device.type,
        "parameters": parameters,
        "best_epoch": state.best_epoch,
        "networks": len(trainer.networks),
        "epochs": state.history,
    }
    save_model(stored, replace(settled, batch_tokens=trainer.batch_tokens), history, folder)
