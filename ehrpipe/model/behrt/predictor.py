"""A trained BEHRT: how it is stored, and how it scores a shard in the windows of its training."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.indices import Indices, spans
from ehrpipe.model.behrt.devices import choose_device, full_batch_tokens, window_rule
from ehrpipe.model.behrt.network import Behrt, ReadTarget
from ehrpipe.model.stored_files import CONFIG, HISTORY, WEIGHTS, damage_in, read_model_files
from ehrpipe.store.documents import versioned
from ehrpipe.tensors.batch import Inputs, send
from ehrpipe.tensors.shards import Shard, records_until
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.tensors.windows import length_buckets, pad_windows, plan_windows


def _by_fold(networks: Sequence[Behrt]) -> nn.Module:
    return nn.ModuleDict({f"fold{fold}": network for fold, network in enumerate(networks)})


def save_networks(
    networks: Sequence[Behrt],
    settings: ModelSettings,
    vocabulary: Vocabulary,
    training: TrainingSettings,
    history: dict[str, Any],
    folder: Path,
) -> None:
    """No path or time is written, so equal models are equal bytes."""
    weights = {name: tensor.cpu() for name, tensor in _by_fold(networks).state_dict().items()}
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(weights))
    vocabulary.save(folder)
    reading = networks[0].reading
    config = {
        "bin_edges_days": networks[0].edges_days,
        "read": [asdict(target) for target in reading.targets] if reading else [],
        "outcome_causes": networks[0].has_cause.sum(1).tolist(),
        "networks": len(networks),
        "vocabulary_digest": vocabulary.digest,
        "model": asdict(settings),
        "training": {k: v for k, v in asdict(training).items() if k != "pretrained_from"},
    }
    (folder / CONFIG).write_text(versioned(config), encoding="utf-8")
    (folder / HISTORY).write_text(json.dumps(history, indent=2) + "\n", encoding="utf-8")


@dataclass(frozen=True, eq=False)
class BehrtPredictor:
    """It scores in float32. `visit_index` counts the shard's visits, and may come in any order."""

    networks: Sequence[Behrt]  # one, or one for each fold. Network k did not learn from fold k
    settings: ModelSettings
    vocabulary: Vocabulary
    device: torch.device

    @classmethod
    def load(cls, folder: Path, device: str = "auto") -> Self:
        with damage_in(folder):
            return cls.from_files(read_model_files(folder), Vocabulary.load(folder), device)

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], vocabulary: Vocabulary, device: str) -> Self:
        config = json.loads(files[CONFIG])
        if vocabulary.digest != config["vocabulary_digest"] or not config["networks"]:
            raise ValueError("no network was trained with this vocabulary")
        settings, chosen = ModelSettings(**config["model"]), choose_device(device)
        read = [ReadTarget(**target) for target in config.get("read", ())]
        shape = config["bin_edges_days"], config["outcome_causes"]
        try:
            with torch.random.fork_rng(devices=[]):
                networks = [
                    Behrt(settings, vocabulary, *shape, read) for _ in range(config["networks"])
                ]
            _by_fold(networks).load_state_dict(safetensors.torch.load(files[WEIGHTS]))
        except RuntimeError:
            raise ValueError("the weights are not those of the config's networks") from None
        return cls(
            [network.eval().to(chosen) for network in networks], settings, vocabulary, chosen
        )

    def of_fold(self, fold: int) -> Self:
        return replace(self, networks=[self.networks[fold]])

    @torch.inference_mode()
    def logits(self, shard: Shard, visit_index: Indices) -> NDArray[np.float32]:
        """(visits, outcomes, bins, causes): the networks' mean."""
        outcomes, causes = self.networks[0].has_cause.shape
        shape = (len(visit_index), outcomes, len(self.networks[0].edges) - 1, causes)
        logits = torch.empty(shape, device=self.device)
        for places, inputs, rows, visit_ids in self._batches(shard, visit_index):
            each = [network(inputs, rows, visit_ids) for network in self.networks]
            logits[self._send(places)] = torch.stack(each).mean(0)
        return logits.cpu().numpy()

    @torch.inference_mode()
    def embeddings(self, shard: Shard, visit_index: Indices) -> NDArray[np.float32]:
        """(visits, width): what the first network's hazard head reads."""
        width = self.settings.dimensions.width
        embedded = torch.empty(len(visit_index), width, device=self.device)
        for places, inputs, rows, visit_ids in self._batches(shard, visit_index):
            embedded[self._send(places)] = self.networks[0].embed(inputs, rows, visit_ids)
        return embedded.cpu().numpy()

    def _batches(
        self, shard: Shard, visit_index: Indices
    ) -> Iterator[tuple[Indices, Inputs, Tensor, Tensor]]:
        """Some places in `visit_index`, their windows, and the row and visit ID of each."""
        shard, visit_index = records_until(shard, visit_index)
        windows = plan_windows(shard, window_rule(self.settings, self.device))
        scoring, visit_ids = windows.scoring(visit_index)
        order = np.argsort(scoring, kind="stable")
        needed, starts, counts = np.unique(scoring[order], return_index=True, return_counts=True)
        batch_tokens = full_batch_tokens(self.settings, self.device)
        for bucket in length_buckets(windows.rule.padded(windows.costs[needed]), batch_tokens):
            inputs = Inputs.of(pad_windows(shard, windows, needed[bucket])).to(self.device)
            places = order[spans(starts[bucket], counts[bucket])]
            rows = np.repeat(np.arange(len(bucket)), counts[bucket])
            yield places, inputs, self._send(rows), self._send(visit_ids[places])

    def _send(self, index: Indices) -> Tensor:
        return send(torch.from_numpy(index), self.device)
