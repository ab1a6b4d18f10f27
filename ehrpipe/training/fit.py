"""From prepared shards and labels to a stored model."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.model.storage import StoredModel, save_model
from ehrpipe.tensors.prepared import Prepared
from ehrpipe.training.distributed import start_workers
from ehrpipe.training.spec import TrainingSpec
from ehrpipe.training.trainer import Trainer

logger = logging.getLogger(__name__)


def train(
    prepared: Prepared,
    model: ModelSettings,
    training: TrainingSettings,
    folder: Path,
    checkpoints: Path,
) -> None:
    """Write a model into `folder`. Training resumes from `checkpoints`, this spec's own folder."""
    spec = TrainingSpec(prepared, model, training, checkpoints)
    trainer = Trainer(spec)
    device = trainer.device
    # With these settled, no follower can decide otherwise.
    settled = replace(
        training,
        device="cuda" if device.type == "cuda" else "cpu",
        batch_tokens=trainer.batch_tokens,
        learning_rate=trainer.learning_rate,
    )
    world = start_workers(replace(spec, training=settled))

    parameters = sum(weight.numel() for weight in trainer.model.parameters())
    where = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "the CPU"
    why = " (no GPU found)" if training.device == "auto" and device.type == "cpu" else ""
    processes = f" in {world.size} processes" if world.size > 1 else ""
    logger.info("Training %s parameters on %s%s%s", f"{parameters:,}", where, why, processes)
    state = trainer.fit(world)
    recalibration = trainer.recalibration()

    stored = StoredModel(
        model=trainer.model,
        settings=model,
        vocabulary=trainer.vocabulary,
        task=prepared.task,
        horizons_days=prepared.horizons_days,
        offsets=recalibration.offsets,
    )
    history = {
        "device": device.type,
        "parameters": parameters,
        "best_epoch": state.best_epoch,
        "recalibration": asdict(recalibration),
        "epochs": state.history,
    }
    save_model(stored, settled, history, folder)
