"""The `linear` family's scores: a weighted sum of a landmark's features."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ehrpipe.model.sparse import SparseRows


@dataclass(frozen=True, eq=False)
class Coefficients:
    columns: NDArray[np.int32]  # the features in use
    weights: NDArray[np.float64]  # (scores, columns) log hazard ratios
    intercepts: NDArray[np.float64]  # (scores,)

    def scores(self, features: SparseRows) -> NDArray[np.float64]:
        """(landmarks, scores)."""
        scores = np.tile(self.intercepts, (len(features), 1))
        for some, block in features.blocks():
            used = block.select(self.columns)
            rows = used.rows
            for score, weights in enumerate(self.weights):
                terms = used.values * weights[used.columns]
                scores[some, score] += np.bincount(rows, terms, len(used))
        return scores

    @classmethod
    def mean(cls, models: Sequence["Coefficients"]) -> "Coefficients":
        """Of models with the same columns."""
        return cls(
            models[0].columns,
            np.mean([model.weights for model in models], axis=0),
            np.mean([model.intercepts for model in models], axis=0),
        )
