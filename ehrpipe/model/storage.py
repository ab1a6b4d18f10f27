"""A trained model on disk: its weights, its config and the vocabulary it was trained with."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.model.behrt import Behrt
from ehrpipe.model.file_names import CONFIG, HISTORY, WEIGHTS
from ehrpipe.tensors.vocabulary import Vocabulary

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StoredModel:
    model: Behrt
    settings: ModelSettings
    vocabulary: Vocabulary
    task: str
    horizons_days: tuple[int, ...]
    offsets: tuple[float, ...] | None  # added to the logits, by cause


def save_model(
    stored: StoredModel, training: TrainingSettings, history: dict[str, Any], folder: Path
) -> None:
    """No path or time is written, so equal models are equal bytes."""
    weights = {name: tensor.cpu() for name, tensor in stored.model.state_dict().items()}
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(weights))
    stored.vocabulary.save(folder)
    config = {
        "format_version": FORMAT_VERSION,
        "task": stored.task,
        "horizons_days": stored.horizons_days,
        "bin_edges_days": stored.model.edges.int().tolist(),
        "causes": stored.model.head.baseline.shape[1],
        "offsets": stored.offsets,
        "vocabulary_digest": stored.vocabulary.digest,
        "model": asdict(stored.settings),
        "training": {k: v for k, v in asdict(training).items() if k != "pretrained_from"},
        "from_another_model": training.pretrained_from is not None,
    }
    for name, document in ((CONFIG, config), (HISTORY, history)):
        (folder / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def load_model(folder: Path) -> StoredModel:
    """On the CPU, in eval mode."""
    if not (folder / CONFIG).is_file():
        raise UsageError(f"{folder}: holds no model. Train one with `ehrpipe train`.")
    try:
        return _read(folder)
    except (FileNotFoundError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError):
        raise DamagedOutputError(
            f"{folder}: the model's files are damaged or do not belong together. Train it again."
        ) from None


def _read(folder: Path) -> StoredModel:
    config = json.loads((folder / CONFIG).read_bytes())
    if config["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{folder / CONFIG}: has format {config['format_version']}, and this ehrpipe reads up "
            f"to {FORMAT_VERSION}. Upgrade ehrpipe."
        )
    vocabulary = Vocabulary.load(folder)
    if vocabulary.digest != config["vocabulary_digest"]:
        raise DamagedOutputError(
            f"{folder}: its vocabulary is not the one the model was trained with. Train it again."
        )
    settings = ModelSettings(**config["model"])
    with torch.random.fork_rng(devices=[]):
        model = Behrt(settings, len(vocabulary), config["bin_edges_days"], config["causes"])
    model.load_state_dict(safetensors.torch.load((folder / WEIGHTS).read_bytes()))
    return StoredModel(
        model=model.eval(),
        settings=settings,
        vocabulary=vocabulary,
        task=config["task"],
        horizons_days=tuple(config["horizons_days"]),
        offsets=None if config["offsets"] is None else tuple(config["offsets"]),
    )
