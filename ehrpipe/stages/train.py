"""train: BEHRT, fitted on the shards. Like all later stages, it runs on a bare GPU image."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.model.behrt.distributed import under_torchrun
from ehrpipe.model.behrt.spec import TrainingSpec
from ehrpipe.model.behrt.torchrun import train_under_torchrun
from ehrpipe.model.file_names import HISTORY
from ehrpipe.store.documents import write_document
from ehrpipe.store.folder import Folder
from ehrpipe.store.training_data import TrainingData


@dataclass(frozen=True)
class Machine:
    """Where a training runs. A model is not trained again because this has changed."""

    checkpoints: Path = field(default=Path(), compare=False)
    gpus: int = field(default=1, compare=False)


@dataclass(frozen=True)
class TrainFacts:
    model: dict[str, Any]  # what the summary says of it


@contextmanager
def checkpoints(out: Folder, key: str, data: TrainingData) -> Iterator[Path]:
    """A folder that outlives a failed training. `clean` keeps it while it keeps that data."""
    folder = out.subfolder("checkpoints", key)
    addresses = [entry.address for entry in (*data.shards, *data.labels)]
    write_document(folder / "owner.json", {"data": addresses}, out.file_mode)
    yield out.subfolder("checkpoints", key, "state")
    out.discard(folder)


@stage(version=5, outlives_releases=True)
def train(
    folder: Path,
    data: TrainingData,
    model_settings: ModelSettings,
    training_settings: TrainingSettings,
    first_weights: Digested[str] | None,
    machine: Machine,
) -> TrainFacts:
    training = replace(
        training_settings, pretrained_from=first_weights.value if first_weights else None
    )
    if machine.gpus > 1 and not under_torchrun():
        spec = TrainingSpec(data.prepared, model_settings, training, machine.checkpoints)
        train_under_torchrun(spec, folder, machine.gpus)
    else:
        from ehrpipe.model.behrt import networks

        networks.train(data.prepared, model_settings, training, folder, machine.checkpoints)
    settings = {
        "from_another_model": first_weights is not None,
        "frozen_encoder": training.freeze_encoder,
    }
    return TrainFacts(json.loads((folder / HISTORY).read_bytes()) | settings)
