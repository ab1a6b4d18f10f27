"""What a stored model predicts, and which families' logits it averages to do so.

A model of one family is a blend with one member.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ehrpipe.errors import UsageError
from ehrpipe.indices import Indices
from ehrpipe.model.file_names import BLEND
from ehrpipe.model.hazards import cumulative_incidence
from ehrpipe.tensors.shards import Shard

FORMAT_VERSION = 2

Logits = NDArray[np.floating[Any]]  # (landmarks, outcomes, bins, causes)


class Predictor(Protocol):
    """All that a family must do. Its logits may depend on nothing after each visit."""

    def logits(self, shard: Shard, visit_index: Indices) -> Logits: ...


@dataclass(frozen=True)
class Blend:
    outcomes: tuple[str, ...]
    horizons_days: tuple[int, ...]
    bin_edges_days: tuple[int, ...]
    vocabulary_digest: str
    members: tuple[str, ...]  # the families that are stored
    in_use: tuple[str, ...]  # those of them that are averaged

    def save(self, folder: Path) -> None:
        document = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / BLEND).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Blend":
        document = json.loads((folder / BLEND).read_bytes())
        if (version := document.pop("format_version")) > FORMAT_VERSION:
            raise UsageError(
                f"{folder / BLEND}: has format {version}, and this ehrpipe reads up to "
                f"{FORMAT_VERSION}. Upgrade ehrpipe."
            )
        digest = document.pop("vocabulary_digest")
        return cls(vocabulary_digest=digest, **{k: tuple(v) for k, v in document.items()})


def mean_logits(by_member: Sequence[Logits]) -> Logits:
    """Equal weights: on real cohorts, weights fitted to `tuning` did no better."""
    return np.asarray(np.mean(by_member, axis=0))


def risks_of(
    logits: Logits, edges: Sequence[int], horizons_days: Sequence[int]
) -> NDArray[np.float64]:
    """(landmarks, outcomes, horizons): the cumulative incidence of each outcome."""
    bins = [edges.index(days) - 1 for days in horizons_days]
    incidence = cumulative_incidence(torch.tensor(logits).flatten(0, 1))[:, bins, 0]
    return incidence.numpy().reshape(*logits.shape[:2], len(bins))
