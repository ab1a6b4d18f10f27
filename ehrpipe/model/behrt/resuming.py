"""The state of an unfinished training, as one file that is whole or absent.

There is no random state in it: each step seeds its generators from its own number.
"""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor

from ehrpipe.errors import UsageError

FORMAT_VERSION = 1
FILE_NAME = "checkpoint"
DIGEST_BYTES = 32

PhaseName = Literal["pretraining", "survival"]


@dataclass
class PhaseState:
    phase: PhaseName
    steps_per_epoch: int
    epoch: int = 0  # finished in this phase
    step: int = 0  # finished in the epoch under way
    loss_sum: float = 0.0  # over those steps
    loss_terms: int = 0
    best_epoch: int = 0  # from 1
    best_loss: float | None = None
    history: list[dict[str, Any]] = field(default_factory=list)  # an entry per epoch, of all phases


@dataclass(frozen=True)
class Checkpoint:
    state: PhaseState
    tensors: dict[str, Tensor]


def save_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    """A SHA-256 digest and then safetensors, one of which holds the state as JSON."""
    record = json.dumps({"format_version": FORMAT_VERSION, **asdict(checkpoint.state)})
    tensors = {name: tensor.cpu() for name, tensor in checkpoint.tensors.items()}
    tensors["progress"] = torch.frombuffer(bytearray(record.encode()), dtype=torch.uint8)
    body = safetensors.torch.save(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    aside = folder / f"{FILE_NAME}.partial"
    with aside.open("wb") as file:
        file.write(hashlib.sha256(body).digest())
        file.write(body)
        file.flush()
        os.fsync(file.fileno())
    aside.replace(folder / FILE_NAME)


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """None if it is absent or damaged: training from the start gives the same weights."""
    path = folder / FILE_NAME
    if not path.exists():
        return None
    with path.open("rb") as file:
        digest, body = file.read(DIGEST_BYTES), file.read()
    if hashlib.sha256(body).digest() != digest:
        return None
    tensors = safetensors.torch.load(body)
    record = json.loads(tensors.pop("progress").numpy().tobytes())
    if record.pop("format_version") > FORMAT_VERSION:
        raise UsageError(f"{path}: a newer ehrpipe wrote it. Upgrade ehrpipe, or delete the file.")
    return Checkpoint(PhaseState(**record), tensors)
