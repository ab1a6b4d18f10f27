"""Groups of rows: neighbours that share their IDs, file and reason.

Exports mostly come in the order of subject and visit, so hashing, storing and joining the IDs once
a group saves most of that work. In a table with no such order, each row is a group.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa

from ehrpipe.indices import Indices, offsets_of, spans
from ehrpipe.store.stage_frames import enum_at

_SHARED = ("subject_id", "visit_id", "file", "reason")
_OWN, _FIRST_LINE = "own", "first_line"


def earliest_starts(stored: Iterable[pl.DataFrame], visit_ids: pl.Series) -> pl.DataFrame:
    """Of the visits' rows as `RowGroups.to_arrow` stores them: when each ID came into use."""
    starts = pl.col(_OWN).list.eval(pl.element().struct.field("start")).list.min()
    is_wanted = pl.col("visit_id").is_in(visit_ids.implode())
    wanted = pl.concat(rows.filter(is_wanted).select("visit_id", start=starts) for rows in stored)
    return wanted.group_by("visit_id").min()


def _series(name: str, cells: pa.Array) -> pl.Series:
    """A dictionary becomes an Enum, with no text looked up for each row."""
    if not isinstance(cells, pa.DictionaryArray):
        return pl.Series(name, cells)
    return enum_at(pl.Series(name, cells.dictionary), pl.Series(cells.indices))


@dataclass(frozen=True, eq=False)
class RowGroups:
    heads: pl.DataFrame  # what the rows of each group share
    sizes: Indices
    own: pl.DataFrame  # the other columns of every row, group after group

    @classmethod
    def of(cls, rows: pl.DataFrame) -> "RowGroups":
        shared = [name for name in _SHARED if name in rows]
        differs = pl.any_horizontal(pl.col(shared).ne_missing(pl.col(shared).shift()))
        starts = rows.select(pl.arg_where(differs)).to_series()  # `file` is never null
        sizes = np.diff(starts.to_numpy(), append=len(rows)).astype(np.int64)
        return cls(rows.select(shared)[starts], sizes, rows.drop(shared))

    @classmethod
    def from_arrow(cls, table: pa.Table) -> "RowGroups":
        lists = table[_OWN].combine_chunks()
        cells = pa.RecordBatch.from_struct_array(lists.flatten())
        own = pl.DataFrame(map(_series, cells.column_names, cells.columns))
        heads = pl.DataFrame(table.drop_columns(_OWN).combine_chunks())
        sizes = np.diff(np.from_dlpack(lists.offsets))
        first = np.repeat(heads.drop_in_place(_FIRST_LINE).to_numpy(), sizes)
        own = own.with_columns(line=own["line"].to_numpy() + first)
        return cls(heads, sizes, own)

    def to_arrow(self, counts: Indices) -> Iterator[pa.Table]:
        """Tables of so many groups each. A group is a row, with its own rows as a list.

        Lines count from a group's first and codes are a dictionary, so both pack small and fast.
        """
        offsets, lines = offsets_of(self.sizes), self.own["line"].to_numpy()
        first = lines[offsets[:-1]]
        own = self.own.with_columns(line=lines - np.repeat(first, self.sizes)).rechunk()
        heads = self.heads.with_columns(pl.Series(_FIRST_LINE, first)).rechunk().to_arrow()
        columns = {column.name: column.to_arrow() for column in own}
        for start, end in pairwise(offsets_of(counts)):
            cells = {
                name: column[offsets[start] : offsets[end]] for name, column in columns.items()
            }
            if "code" in cells:
                cells["code"] = cells["code"].dictionary_encode()
            lists = pa.LargeListArray.from_arrays(
                pl.Series(offsets[start : end + 1] - offsets[start]).to_arrow(),
                pa.StructArray.from_arrays(cells.values(), list(cells)),
            )
            yield heads[start:end].append_column(_OWN, lists)

    def take(self, order: Indices) -> "RowGroups":
        starts, sizes = (self.sizes.cumsum() - self.sizes)[order], self.sizes[order]
        return RowGroups(self.heads[order], sizes, self.own[spans(starts, sizes).astype(np.uint32)])

    def rows(self, heads: pl.DataFrame | None = None) -> pl.DataFrame:
        """`heads` may be given with columns added or changed."""
        group = np.repeat(np.arange(len(self.sizes), dtype=np.uint32), self.sizes)
        return (self.heads if heads is None else heads)[group].hstack(self.own)
