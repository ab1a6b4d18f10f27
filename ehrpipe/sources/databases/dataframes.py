"""Tables that a Python program holds: a dict of Polars or pandas frames."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl
import pyarrow as pa

from ehrpipe.errors import UsageError
from ehrpipe.sources.cells.text import text_array
from ehrpipe.sources.databases.snapshot import LivePart, Snapshot
from ehrpipe.sources.parts import ROWS_PER_BLOCK


@dataclass(frozen=True, eq=False)
class Frame(LivePart):
    has_row_order = True

    name: str
    columns: tuple[str, ...]
    frame: Any = field(repr=False)

    @classmethod
    def of_batches(
        cls, name: str, columns: Sequence[str], batches: Iterable[pa.RecordBatch]
    ) -> "Frame":
        empty = pl.DataFrame(schema=dict.fromkeys(columns, pl.String))
        return cls(name, tuple(columns), pl.concat([*map(pl.DataFrame, batches)] or [empty]).lazy())

    def rows_at(self, positions: pl.Series) -> "Frame":
        if isinstance(self.frame, pl.LazyFrame):
            return replace(self, frame=self.frame.select(pl.all().gather(positions)))
        return replace(self, frame=self.frame.iloc[positions.to_numpy()])

    def batches(self, columns: Sequence[str], snapshot: Snapshot) -> Iterator[pa.RecordBatch]:
        if isinstance(self.frame, pl.LazyFrame):
            table = self.frame.select(pl.selectors.by_name(columns)).collect().to_arrow()
        else:
            cells = [_from_pandas(self.frame.iloc[:, self.columns.index(name)]) for name in columns]
            table = pa.table(cells, names=list(columns))
        yield from table.to_batches(ROWS_PER_BLOCK)


def _from_pandas(column: Any) -> pa.Array:
    if column.dtype.name in ("object", "category") or column.dtype.name.startswith("period"):
        # Such a column can hold numbers, text and dates side by side.
        return text_array(column.astype(object).where(column.notna(), None))
    return pa.array(column, from_pandas=True)


def list_frames(frames: Mapping[str, Any]) -> list[Frame]:
    parts = []
    for name, frame in frames.items():
        if isinstance(frame, pl.DataFrame | pl.LazyFrame):
            parts.append(Frame(str(name), tuple(frame.collect_schema()), frame.lazy()))
        elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
            levels = [level for level in frame.index.names if level and level not in frame.columns]
            flat = frame.reset_index(levels) if levels else frame
            parts.append(Frame(str(name), tuple(map(str, flat.columns)), flat))
        else:
            raise UsageError(
                f'data["{name}"] is a {type(frame).__name__}. Give a Polars or pandas frame.'
            )
    return parts
