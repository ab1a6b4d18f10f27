"""The `linear` family's scores: a weighted sum of a landmark's features.

No sum of those can say which of two conditions came first. So each pair of a few codes adds a
column, which is 1 or -1 by their order, and 0 unless both were seen, first in different visits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ehrpipe.model.tabular.sparse import SparseRows


@dataclass(frozen=True, eq=False)
class Coefficients:
    columns: NDArray[np.int32]  # the features in use
    weights: NDArray[np.float64]  # (scores, columns + pairs) log hazard ratios
    intercepts: NDArray[np.float64]  # (scores,)
    # (codes, 2) into `columns`: "seen" and "early onset" of the codes whose order counts
    ordered: NDArray[np.int32] = field(default_factory=lambda: np.empty((0, 2), np.int32))

    def scores(self, features: SparseRows) -> NDArray[np.float64]:
        """(landmarks, scores)."""
        scores = np.tile(self.intercepts, (len(features), 1))
        for some, block in features.blocks():
            used = with_orders(block.select(self.columns), len(self.columns), self.ordered)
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
            models[0].ordered,
        )


def with_orders(matrix: SparseRows, width: int, ordered: NDArray[np.int32]) -> SparseRows:
    """The matrix, and from column `width` on, one for each pair of the `ordered` codes."""
    if len(ordered) < 2:
        return matrix
    parts, (first, second) = [], np.triu_indices(len(ordered), 1)
    for _, block in matrix.blocks():
        own = block.select(ordered.ravel()).dense(ordered.size)
        seen, early_onset = own[:, ::2], own[:, 1::2]
        earliness = np.where(early_onset > 0, early_onset, seen)  # 1 is the first visit
        orders = np.sign(earliness[:, first] - earliness[:, second])
        rows, pairs = np.nonzero(orders * seen[:, first] * seen[:, second])
        parts.append(
            SparseRows.of(
                len(block),
                np.concatenate([block.rows, rows]),
                np.concatenate([block.columns, width + pairs.astype(np.int32)]),
                np.concatenate([block.values, orders[rows, pairs]]),
            )
        )
    return SparseRows.stacked(parts)
