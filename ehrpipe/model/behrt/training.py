"""Where BEHRT's training starts: the stage `train`, and each rank that torchrun runs for it.

It runs on a bare GPU image. torch is imported late, since a cached run does not need it.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.model.behrt.distributed import (
    TrainingSpec,
    following,
    is_follower,
    leading,
    reporting_to_parent,
    run_under_torchrun,
    under_torchrun,
)
from ehrpipe.model.stored_files import HISTORY
from ehrpipe.store.documents import write_document
from ehrpipe.store.folder import Folder
from ehrpipe.store.training_data import TrainingData


def train_networks(spec: TrainingSpec, folder: Path) -> None:
    """Writes the networks into `folder`, and resumes from the spec's checkpoints if it can."""
    from ehrpipe.model.behrt.survival import Trainer

    Trainer(spec).lead(folder)


def follow() -> None:
    """Takes part in rank 0's training, if it has one."""
    from ehrpipe.model.behrt.survival import Trainer

    with following() as (spec, world):
        if spec is not None:
            Trainer(spec).fit(world)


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
def checkpoints(out: Folder, key: str, data: TrainingData) -> Iterator[Path]:
    """A folder that outlives a failed training. `clean` keeps it while it keeps that data."""
    folder = out.subfolder("checkpoints", key)
    addresses = [entry.address for entry in (*data.shards, *data.labels)]
    write_document(folder / "owner.json", {"data": addresses}, out.file_mode)
    yield out.subfolder("checkpoints", key, "state")
    out.discard(folder)


@stage(version=6, outlives_releases=True)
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
    spec = TrainingSpec(data.prepared, model_settings, training, machine.checkpoints)
    if machine.gpus > 1 and not under_torchrun():
        run_under_torchrun(machine.gpus, __name__, spec.to_json(), str(folder))
    else:
        train_networks(spec, folder)
    settings = {
        "from_another_model": first_weights is not None,
        "frozen_encoder": training.freeze_encoder,
    }
    return TrainFacts(json.loads((folder / HISTORY).read_bytes()) | settings)


if __name__ == "__main__":
    _run_rank(*sys.argv[1:])
