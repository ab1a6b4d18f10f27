"""Groups of rows: neighbours that share their IDs, file and reason.

Exports mostly come in the order of subject and visit, so hashing, storing and joining the IDs once
a group saves most of that work. In a table with no such order, each row is a group.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from ehrpipe.indices import Indices, offsets_of, spans

_SHARED = ("subject_id", "visit_id", "file", "reason")
_OWN, _FIRST_LINE = "own", "first_line"


def earliest_starts(stored: pl.LazyFrame, visit_ids: pl.Series) -> pl.DataFrame:
    """Of the visits' rows as `RowGroups.to_arrow` stores them: when each ID came into use."""
    starts = pl.col(_OWN).list.eval(pl.element().struct.field("start")).list.min()
    wanted = stored.filter(pl.col("visit_id").is_in(visit_ids.implode()))
    return wanted.select("visit_id", start=starts).group_by("visit_id").min().collect()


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
        own = pl.DataFrame(pa.RecordBatch.from_struct_array(lists.flatten()))
        heads = pl.DataFrame(table.drop_columns(_OWN).combine_chunks())
        sizes = np.diff(np.from_dlpack(lists.offsets))
        if _FIRST_LINE in heads:  # format 1 stored whole line numbers
            first = np.repeat(heads.drop_in_place(_FIRST_LINE).to_numpy(), sizes)
            own = own.with_columns(line=own["line"].to_numpy() + first)
        return cls(heads, sizes, own)

    def to_arrow(self) -> pa.Table:
        """A row a group, with its own rows as a list. Lines count from its first: they pack."""
        offsets, lines = offsets_of(self.sizes), self.own["line"].to_numpy()
        first = lines[offsets[:-1]]
        own = self.own.with_columns(line=lines - np.repeat(first, self.sizes))
        rows = own.rechunk().to_arrow().to_struct_array().combine_chunks()
        lists = pa.LargeListArray.from_arrays(pl.Series(offsets).to_arrow(), rows)
        heads = self.heads.with_columns(pl.Series(_FIRST_LINE, first))
        return heads.rechunk().to_arrow().append_column(_OWN, lists)

    def take(self, order: Indices) -> "RowGroups":
        starts, sizes = (self.sizes.cumsum() - self.sizes)[order], self.sizes[order]
        return RowGroups(self.heads[order], sizes, self.own[spans(starts, sizes).astype(np.uint32)])

    def rows(self, heads: pl.DataFrame | None = None) -> pl.DataFrame:
        """`heads` may be given with columns added or changed."""
        group = np.repeat(np.arange(len(self.sizes), dtype=np.uint32), self.sizes)
        return (self.heads if heads is None else heads)[group].hstack(self.own)
