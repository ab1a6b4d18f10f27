"""A family whose scores multiply a baseline hazard: what `linear` and `boosted` share.

Each cause of each outcome has a score, which it may share, unless it had too few events.
Scoring needs numpy alone.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ehrpipe.indices import Indices
from ehrpipe.model.tabular.features import Features
from ehrpipe.model.tabular.linear import Coefficients
from ehrpipe.model.tabular.sparse import SparseRows
from ehrpipe.model.tabular.trees import Trees
from ehrpipe.tensors.shards import Shard

# A bin's cumulative hazard stays between these, which are as good as never and as certain.
LOG_HAZARD_RANGE = (-30.0, 5.0)


@dataclass(frozen=True, eq=False)
class ProportionalHazards:
    features: Features
    scorer: Coefficients | Trees
    log_baseline: NDArray[np.float64]  # (outcomes, bins, causes) of each bin's cumulative hazard
    slopes: NDArray[np.float64]  # (scores, outcomes, bins, causes) each score's effect on its log

    def logits(self, shard: Shard, visit_index: Indices) -> NDArray[np.float32]:
        """(landmarks, outcomes, bins, causes)."""
        logits = np.empty((len(visit_index), *self.log_baseline.shape), np.float32)
        for places, rows in self.features.blocks(shard, visit_index):
            logits[places] = self.logits_of(rows)
        return logits

    def logits_of(self, rows: SparseRows) -> NDArray[np.float64]:
        effects = np.einsum("ls,sobc->lobc", self.scorer.scores(rows), self.slopes)
        hazards = np.exp(np.clip(self.log_baseline + effects, *LOG_HAZARD_RANGE))
        return np.asarray(hazards + np.log(-np.expm1(-hazards)))  # the inverse of softplus

    @property
    def parameters(self) -> int:
        fitted = self.scorer.leaves if isinstance(self.scorer, Trees) else self.scorer.weights
        return fitted.size + self.log_baseline.size

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = vars(self.scorer) | {"log_baseline": self.log_baseline, "slopes": self.slopes}
        return {key: np.ascontiguousarray(array) for key, array in arrays.items()}

    def save(self, folder: Path, name: str) -> None:
        (folder / f"{name}.safetensors").write_bytes(safetensors.numpy.save(self.arrays))

    @classmethod
    def load(cls, folder: Path, name: str, features: Features) -> "ProportionalHazards":
        arrays = safetensors.numpy.load((folder / f"{name}.safetensors").read_bytes())
        return cls.from_arrays(arrays, features)

    @classmethod
    def from_arrays(
        cls, arrays: dict[str, NDArray[Any]], features: Features
    ) -> "ProportionalHazards":
        log_baseline, slopes = arrays.pop("log_baseline"), arrays.pop("slopes")
        scorer = Trees(**arrays) if "leaves" in arrays else Coefficients(**arrays)
        return cls(features, scorer, log_baseline, slopes)
