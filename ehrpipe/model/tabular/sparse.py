"""A matrix that holds only its entries, row by row. SciPy's would not be on a bare GPU image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ehrpipe.indices import Indices, offsets_of, opens_run, spans, stable_order

ENTRIES_PER_BLOCK = 1_000_000  # work goes block by block, as its temporary arrays are large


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
        offsets = offsets_of(np.bincount(rows, minlength=count))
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

    def blocks(self) -> Iterator[tuple[slice, "SparseRows"]]:
        """Views of some rows at a time."""
        for rows in _slices(self.offsets):
            offsets = self.offsets[rows.start : rows.stop + 1]
            entries = slice(offsets[0], offsets[-1])
            yield (
                rows,
                SparseRows(offsets - offsets[0], self.columns[entries], self.values[entries]),
            )

    def take(self, rows: Indices) -> "SparseRows":
        sizes = self.sizes[rows]
        offsets = offsets_of(sizes)
        taken = SparseRows(offsets, *(np.empty(offsets[-1], t) for t in (np.int32, np.float32)))
        for some, block in taken.blocks():
            entries = spans(self.offsets[rows[some]], sizes[some])
            block.columns[:], block.values[:] = self.columns[entries], self.values[entries]
        return taken

    def select(self, columns: NDArray[np.int32]) -> "SparseRows":
        """Only these columns, numbered by their place among them."""
        size = max(self.columns.max(initial=0), columns.max(initial=0)) + 1
        places, parts = np.full(size, -1, np.int32), []
        places[columns] = np.arange(len(columns))
        for _, block in self.blocks():
            renumbered = places[block.columns]
            kept = np.flatnonzero(renumbered >= 0)
            offsets = np.searchsorted(kept, block.offsets)
            parts.append(SparseRows(offsets, renumbered[kept], block.values[kept]))
        return SparseRows.stacked(parts)

    def column_sums(
        self, by_row: NDArray[np.float64], width: int, power: int
    ) -> NDArray[np.float64]:
        """Of each entry's value to that power, times the factor of its row."""
        sums = np.zeros(width)
        for rows, block in self.blocks():
            terms = by_row[rows].repeat(block.sizes) * block.values**power
            sums += np.bincount(block.columns, terms, width)
        return sums

    def transposed(self, width: int) -> "SparseRows":
        counts = self.column_sums(np.ones(len(self)), width, power=0).astype(np.int64)
        whole = SparseRows(offsets_of(counts), np.empty_like(self.columns), self.values.copy())
        filled = whole.offsets[:-1].copy()
        for some, block in self.blocks():
            rows = (some.start + block.rows).astype(np.int32)
            part = SparseRows.of(width, block.columns.astype(np.int64), rows, block.values)
            entries = spans(filled, part.sizes)
            whole.columns[entries], whole.values[entries] = part.columns, part.values
            filled += part.sizes
        return whole

    def dense(self, width: int) -> NDArray[np.float32]:
        matrix = np.zeros((len(self), width), np.float32)
        matrix[self.rows, self.columns] = self.values
        return matrix


def _slices(offsets: Indices) -> Iterator[slice]:
    starts = np.flatnonzero(opens_run(offsets[:-1] // ENTRIES_PER_BLOCK)).tolist()
    return map(slice, starts, [*starts[1:], len(offsets) - 1])
