"""A matrix that holds only its entries, row by row. SciPy's would not be on a bare GPU image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ehrpipe.indices import Indices, spans, stable_order


@dataclass(frozen=True, eq=False)
class SparseRows:
    offsets: Indices  # (rows + 1,) into the entries
    columns: NDArray[np.int32]  # (entries,)
    values: NDArray[np.float32]  # (entries,)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def of(
        cls, count: int, rows: Indices, columns: NDArray[np.int32], values: NDArray[np.float32]
    ) -> "SparseRows":
        """From entries in any order of rows. Within a row, their order is kept."""
        order = stable_order(rows)
        offsets = np.append(0, np.cumsum(np.bincount(rows, minlength=count)))
        return cls(offsets, columns[order], values[order])

    @classmethod
    def stacked(cls, parts: Sequence["SparseRows"]) -> "SparseRows":
        return cls(
            np.cumsum(np.concatenate([[0], *(part.sizes for part in parts)])),
            np.concatenate([np.empty(0, np.int32), *(part.columns for part in parts)]),
            np.concatenate([np.empty(0, np.float32), *(part.values for part in parts)]),
        )

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def rows(self) -> Indices:
        """The row of each entry."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def take(self, rows: Indices) -> "SparseRows":
        sizes = self.sizes[rows]
        entries = spans(self.offsets[rows], sizes)
        offsets = np.append(0, np.cumsum(sizes))
        return SparseRows(offsets, self.columns[entries], self.values[entries])

    def select(self, columns: NDArray[np.int32]) -> "SparseRows":
        """Only these columns, numbered by their place among them."""
        size = max(self.columns.max(initial=0), columns.max(initial=0)) + 1
        places = np.full(size, -1, np.int32)
        places[columns] = np.arange(len(columns))
        renumbered = places[self.columns]
        kept = np.flatnonzero(renumbered >= 0)
        return SparseRows(np.searchsorted(kept, self.offsets), renumbered[kept], self.values[kept])

    def transposed(self, width: int) -> "SparseRows":
        return SparseRows.of(
            width, self.columns.astype(np.int64), self.rows.astype(np.int32), self.values
        )

    def dense(self, width: int) -> NDArray[np.float32]:
        matrix = np.zeros((len(self), width), np.float32)
        matrix[self.rows, self.columns] = self.values
        return matrix
