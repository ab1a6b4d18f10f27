"""Starts a network from a stored one: this folder's pretraining, or another site's model.

The two may have different vocabularies, so the rows of their tables are matched by name.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ehrpipe.config.model import ModelSettings
from ehrpipe.errors import UsageError
from ehrpipe.model.behrt.network import Encoder
from ehrpipe.model.behrt.step_encoder import (
    FIRST_GAIN,
    StepEncoder,
    code_vectors,
    row_names,
    tracked_codes,
)
from ehrpipe.model.pretrained.heads import Pretrained
from ehrpipe.model.stored_files import (
    CONFIG,
    PRETRAINED,
    PRETRAINED_WEIGHTS,
    WEIGHTS,
    damage_in,
    read_model_files,
)
from ehrpipe.tensors.vocabulary import PAD, Vocabulary


def by_name(rows: Tensor, theirs: Sequence[str], ours: Sequence[str], start: Tensor) -> Tensor:
    """`start`, with their row wherever they have one of that name."""
    place = {name: number for number, name in enumerate(theirs)}
    found = torch.tensor([place.get(name, -1) for name in ours], dtype=torch.int64)
    return start.index_put((found >= 0,), rows[found[found >= 0]])


def own_parts(sums: Tensor, is_known: Tensor, lineage: Tensor, padding: int) -> Tensor:
    """Rows that give these sums with their ancestors'. An unknown code is just its ancestors."""
    own, depth = sums.new_zeros(len(sums) + 1, sums.shape[1]), (lineage != padding).sum(1)
    above = torch.where(lineage == padding, len(sums), lineage)[:, 1:]
    for level in torch.unique(depth):
        rows = (is_known & (depth == level)).nonzero()[:, 0]
        own[rows] = sums[rows] - own[above[rows]].sum(1)
    return own[:-1]


def _with_ancestors_by_name(
    sums: Tensor, theirs: Sequence[str], ours: Sequence[str], lineage: Tensor, padding: int
) -> Tensor:
    ours_sums = by_name(sums, theirs, ours, sums.new_zeros(len(ours), sums.shape[1]))
    return own_parts(ours_sums, torch.from_numpy(np.isin(ours, theirs)), lineage, padding)


@dataclass(frozen=True, eq=False)
class Source:
    settings: ModelSettings
    vocabulary: Vocabulary
    encoder: Mapping[str, Tensor]
    pretrained: Pretrained | None  # if it has heads for the time to each code

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Of a model that was pretrained and then trained, the first: its heads fit its encoder."""
        with damage_in(folder):
            files, vocabulary = read_model_files(folder), Vocabulary.load(folder)
            names = (PRETRAINED, PRETRAINED_WEIGHTS) if PRETRAINED in files else (CONFIG, WEIGHTS)
            document, weights = json.loads(files[names[0]]), safetensors.torch.load(files[names[1]])
            encoder = {
                name.partition("encoder.")[2]: weight
                for name, weight in weights.items()
                if name.startswith(("encoder.", "fold0.encoder."))
            }
            heads = Pretrained.from_files(files, vocabulary) if "targets" in document else None
            return cls(ModelSettings(**document["model"]), vocabulary, encoder, heads)

    def adopted(self, wanted: ModelSettings) -> ModelSettings:
        """Ours, with its size and attention where we left those open."""
        theirs = self.settings
        size = theirs.size if wanted.size == "auto" else wanted.size
        settings = replace(wanted, size=size, attention=wanted.attention or theirs.encoder)
        ours = asdict(settings)
        for name, value in asdict(theirs).items():
            gains = value is False and ours[name] is True  # an embedding that the other lacked
            if name not in ("dropout", "kind") and value != ours[name] and not gains:
                raise UsageError(
                    f"training.pretrained_from: that model was built with another model.{name}. "
                    f"Set model.{name}={str(value).lower()}."
                )
        return settings

    @torch.no_grad()
    def lend_encoder(self, encoder: Encoder, vocabulary: Vocabulary) -> set[str]:
        """Returns the names of the weights that it lacked. They start at 0, and so add nothing."""
        nothing = {name: torch.zeros_like(w) for name, w in encoder.state_dict().items()}
        weights = {name: weight for name, weight in self.encoder.items() if name in nothing}
        if self.vocabulary.digest != vocabulary.digest:
            if not isinstance(encoder, StepEncoder):
                raise UsageError(
                    "training.pretrained_from: that model has another vocabulary, and tokens that "
                    "attend. Point vocabulary.from at that model too."
                )
            theirs, ours = row_names(self.vocabulary), row_names(vocabulary)
            for name in weights.keys() & ours.keys():
                names = theirs[name], ours[name]
                if name == "codes.vectors":
                    lineages = [torch.from_numpy(v.lineage) for v in (self.vocabulary, vocabulary)]
                    sums = code_vectors(weights[name], weights["codes.gains"], lineages[0])
                    weights["codes.gains"] = nothing["codes.gains"] + FIRST_GAIN
                    weights[name] = _with_ancestors_by_name(sums, *names, lineages[1], PAD)
                else:
                    weights[name] = by_name(weights[name], *names, nothing[name])
        encoder.load_state_dict(nothing | weights)
        return nothing.keys() - weights.keys()

    @torch.no_grad()
    def lend_to(self, network: Pretrained) -> None:
        """The encoder, and the heads of any targets and values that the two have in common."""
        self.lend_encoder(network.encoder, network.vocabulary)
        if (other := self.pretrained) is None:
            return
        names, count = (other.targets.names, network.targets.names), len(network.baseline)
        sums = other.weights().flatten(1)
        network.own_weight.copy_(_with_ancestors_by_name(sums, *names, network.lineage, count))
        network.per_count.copy_(by_name(other.per_count, *names, network.per_count))
        # Each of our bins takes the rate of theirs in which it ends.
        bins = torch.bucketize(network.edges[1:], other.edges[1:-1])
        network.baseline.copy_(by_name(other.baseline[..., bins], *names, network.baseline))
        if other.values is not None and network.values is not None:
            codes = tracked_codes(self.vocabulary), tracked_codes(network.vocabulary)
            network.values.weight.copy_(by_name(other.values.weight, *codes, network.values.weight))

    def on(self, vocabulary: Vocabulary, settings: ModelSettings) -> Pretrained | None:
        """Its pretrained network, for our vocabulary."""
        if self.pretrained is None:
            return None
        network = Pretrained(settings, vocabulary, self.pretrained.targets.known_to(vocabulary))
        self.lend_to(network)
        return network.eval()
