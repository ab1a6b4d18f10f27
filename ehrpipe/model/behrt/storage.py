"""A trained model on disk: its weights, its config and the vocabulary it was trained with."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.model.behrt.network import Behrt
from ehrpipe.model.file_names import CONFIG, HISTORY, WEIGHTS
from ehrpipe.model.tabular.features import Features
from ehrpipe.model.tabular.proportional import ProportionalHazards
from ehrpipe.tensors.vocabulary import Vocabulary

FORMAT_VERSION = 2
_FORMAT_1_SETTINGS = {"whole_record": False}


@dataclass(frozen=True)
class StoredModel:
    networks: tuple[Behrt, ...]  # one, or one for each fold
    settings: ModelSettings
    vocabulary: Vocabulary
    task: str
    horizons_days: tuple[int, ...]
    outcomes: tuple[str, ...]
    offsets: tuple[float, ...] | None = None  # format 1's recalibration, by cause
    linear_paths: tuple[ProportionalHazards, ...] = ()  # by network, once they have been added

    @property
    def outcome_causes(self) -> tuple[int, ...]:
        return tuple(self.networks[0].has_cause.sum(1).tolist())

    @property
    def edges_days(self) -> tuple[int, ...]:
        return tuple(self.networks[0].edges.int().tolist())


def _prefix(fold: int) -> str:
    """Of a network's weights. The first has none, like format 1's only network."""
    return f"fold{fold}." if fold else ""


def _save_weights(
    weights: dict[str, torch.Tensor], paths: Sequence[ProportionalHazards], folder: Path
) -> None:
    for fold, path in enumerate(paths):
        weights |= {f"linear{fold}.{k}": torch.tensor(array) for k, array in path.arrays.items()}
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(weights))


def add_linear_paths(folder: Path, by_fold: Sequence[ProportionalHazards]) -> None:
    """Gives each stored network the `linear` family's model that did not learn from its fold.

    They are fitted apart from the networks. A path that is learnt by a network's small steps picks
    up noise, and a network that starts from a fitted path learns nothing more.
    """
    networks = json.loads((folder / CONFIG).read_bytes())["networks"]
    paths = [by_fold[min(fold, len(by_fold) - 1)] for fold in range(networks)]
    _save_weights(safetensors.torch.load((folder / WEIGHTS).read_bytes()), paths, folder)


def save_model(
    stored: StoredModel, training: TrainingSettings, history: dict[str, Any], folder: Path
) -> None:
    """No path or time is written, so equal models are equal bytes."""
    weights = {
        name: tensor.cpu()
        for fold, network in enumerate(stored.networks)
        for name, tensor in network.state_dict(prefix=_prefix(fold)).items()
    }
    _save_weights(weights, stored.linear_paths, folder)
    stored.vocabulary.save(folder)
    config = {
        "format_version": FORMAT_VERSION,
        "task": stored.task,
        "horizons_days": stored.horizons_days,
        "bin_edges_days": stored.edges_days,
        "causes": max(stored.outcome_causes),
        "outcomes": stored.outcomes,
        "outcome_causes": stored.outcome_causes,
        "networks": len(stored.networks),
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
    if config["format_version"] == 1:
        config["model"] |= _FORMAT_1_SETTINGS
        config |= {
            "outcomes": [config["task"]],
            "outcome_causes": [config["causes"]],
            "networks": 1,
        }
    settings = ModelSettings(**config["model"])
    weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    networks = []
    with torch.random.fork_rng(devices=[]):
        for fold in range(config["networks"]):
            network = Behrt(
                settings, vocabulary, config["bin_edges_days"], config["outcome_causes"]
            )
            own = {name: weights.pop(_prefix(fold) + name) for name in network.state_dict()}
            network.load_state_dict(own)
            networks.append(network.eval())
    features, paths = Features(vocabulary), []
    for fold in range(len(networks) if weights else 0):
        names = [name for name in weights if name.startswith(f"linear{fold}.")]
        arrays = {name.partition(".")[2]: weights.pop(name).numpy() for name in names}
        paths.append(ProportionalHazards.from_arrays(arrays, features))
    if weights or not networks:
        raise ValueError("the weights are not those of the config's networks")
    return StoredModel(
        networks=tuple(networks),
        settings=settings,
        vocabulary=vocabulary,
        task=config["task"],
        horizons_days=tuple(config["horizons_days"]),
        outcomes=tuple(config["outcomes"]),
        linear_paths=tuple(paths),
        offsets=None if config["offsets"] is None else tuple(config["offsets"]),
    )
