"""The `boosted` family's scores: sums over decision trees, which are held as plain arrays.

Every tree is complete and of one depth. Node 0 is its root, and the children of node i are
2i + 1 and 2i + 2. Where the fitted tree ended sooner, all the leaves below hold the same value.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ehrpipe.model.tabular.sparse import SparseRows

CELLS_PER_BLOCK = 500_000  # landmarks times trees or columns: small enough to stay in the cache


@dataclass(frozen=True, eq=False)
class Trees:
    columns: NDArray[np.int32]  # the features in use
    splits: NDArray[np.int32]  # (trees, nodes) into `columns`
    thresholds: NDArray[np.float64]  # (trees, nodes) a larger value goes to the second child
    leaves: NDArray[np.float64]  # (trees, nodes + 1)
    targets: NDArray[np.int64]  # (trees,) the score that each adds to
    intercepts: NDArray[np.float64]  # (scores,)

    def scores(self, features: SparseRows) -> NDArray[np.float64]:
        """(landmarks, scores)."""
        used, width = features.select(self.columns), max(len(self.columns), 1)
        scores = np.tile(self.intercepts, (len(used), 1))
        step = max(CELLS_PER_BLOCK // max(len(self.leaves), width), 1)
        for start in range(0, len(used), step):
            rows = np.arange(start, min(start + step, len(used)))
            by_tree = self._leaves_reached(used.take(rows).dense(width))
            for score in range(len(self.intercepts)):
                scores[rows, score] += by_tree.compress(self.targets == score, axis=1).sum(axis=1)
        return scores

    @classmethod
    def mean(cls, models: Sequence["Trees"]) -> "Trees":
        features = np.concatenate([model.columns[model.splits] for model in models])
        columns, splits = np.unique(features, return_inverse=True)
        return cls(
            columns=columns,
            splits=splits.reshape(features.shape).astype(np.int32),
            thresholds=np.concatenate([model.thresholds for model in models]),
            leaves=np.concatenate([model.leaves for model in models]) / len(models),
            targets=np.concatenate([model.targets for model in models]),
            intercepts=np.mean([model.intercepts for model in models], axis=0),
        )

    def _leaves_reached(self, matrix: NDArray[np.float32]) -> NDArray[np.float64]:
        """(landmarks, trees)."""
        trees, nodes = self.splits.shape
        tree, row_start = np.arange(trees), np.arange(len(matrix))[:, None] * matrix.shape[1]
        node = np.zeros(trees, np.int64)
        for _ in range(nodes.bit_length()):
            place = tree * nodes + node
            is_larger = matrix.take(row_start + self.splits.take(place)) > self.thresholds.take(
                place
            )
            node = 2 * node + 1 + is_larger
        return np.asarray(self.leaves.take(tree * (nodes + 1) + node - nodes))
