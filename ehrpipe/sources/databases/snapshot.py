"""Parts whose rows have no digest and may change between two reads: tables, queries and frames.

A command reads each of them once, into an `Extract` on the disk, and its stages read that.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, TypeVar, cast
from uuid import uuid4

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.config.mapping import Source
from ehrpipe.errors import UsageError
from ehrpipe.sources.cells.typed_columns import text_array, typed_cells
from ehrpipe.sources.parts import ROWS_PER_BLOCK, Header, Part
from ehrpipe.store.entries import digest_of
from ehrpipe.store.folder import hidden_folder, temporary_name

T = TypeVar("T")


@dataclass(frozen=True)
class Limits:
    """Of each query."""

    timeout_minutes: float = Source.timeout_minutes
    max_extract_gb: float = Source.max_extract_gb

    def exceeded_by(self, name: str) -> UsageError:
        return UsageError(
            f"{name}: stopped at source.max_extract_gb, which is {self.max_extract_gb:g}. If this "
            "is a query, look for a join that multiplies its rows. Otherwise raise the setting."
        )


class Snapshot(ExitStack):
    """One reading of the data. Its parts share a transaction and the files made on the way."""

    def __init__(self, folder: Path | None = None, limits: Limits | None = None) -> None:
        super().__init__()
        self._folder = folder
        self.limits = limits or Limits()
        self._made: dict[Hashable, Any] = {}
        self._numbers = count()

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._made:
            self._made[key] = make()
        return cast(T, self._made[key])

    def new_path(self) -> Path:
        if self._folder is None:  # then the files end with the snapshot
            self._folder = self.enter_context(hidden_folder(temporary_name(), "read")).workspace()
        return self._folder / f"extract-{next(self._numbers)}"


class LivePart(ABC):
    """A `Part` that knows only its columns until it is extracted."""

    name: str
    columns: tuple[str, ...]
    size = 0
    has_row_order = False

    @abstractmethod
    def batches(self, columns: Sequence[str], snapshot: Snapshot) -> Iterator[pa.RecordBatch]:
        """These columns of every row. All batches have one schema."""

    def header(self, wanted: Collection[str] = (), encoding: str | None = None) -> Header:
        return Header(self.columns)

    def cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        with Snapshot() as snapshot:
            yield from cells_within(snapshot, self, header, keys, missing_values)

    def fingerprint(self) -> str:
        return uuid4().hex  # nothing that was read from it directly may be reused

    def stamp(self) -> str:
        return "live"


def cells_within(
    snapshot: Snapshot, part: Part, header: Header, keys: Sequence[str], missing: Sequence[str]
) -> Iterator[pl.DataFrame]:
    """As `Part.cells`, but those of a live part agree with all else that the snapshot reads."""
    if isinstance(part, LivePart):
        return typed_cells(part.name, part.batches(header.names_of(keys), snapshot), missing)
    return part.cells(header, keys, missing)


@dataclass(frozen=True, eq=False)
class Frame(LivePart):
    has_row_order = True

    name: str
    columns: tuple[str, ...]
    frame: Any = field(repr=False)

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


@dataclass(frozen=True)
class Extract:
    """A live part's mapped columns as a Parquet file. It holds no address and no password."""

    name: str
    path: Path
    columns: tuple[str, ...]
    rows: int
    size: int
    digest: str

    def header(self, wanted: Collection[str] = (), encoding: str | None = None) -> Header:
        return Header(self.columns, self.rows)

    def cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        with pq.ParquetFile(self.path, pre_buffer=False) as parquet:  # or it holds the whole file
            batches = parquet.iter_batches(ROWS_PER_BLOCK, columns=header.names_of(keys))
            yield from typed_cells(self.name, batches, missing_values)

    def fingerprint(self) -> str:
        return self.digest

    def stamp(self) -> str:
        return self.digest


def extract(part: LivePart, columns: Sequence[str], snapshot: Snapshot) -> Extract:
    batches, path = part.batches(columns, snapshot), snapshot.new_path()
    rows = total = 0
    first = next(batches, None)
    if first is None:
        first = pa.record_batch({name: pa.array([], pa.string()) for name in columns})
    with pq.ParquetWriter(path, first.schema, write_statistics=False) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
            total += sum_of_row_hashes(batch, rows if part.has_row_order else None)
            rows += len(batch)
    digest = digest_of([str(first.schema), rows, total % 2**64, pl.__version__])
    return Extract(part.name, path, tuple(columns), rows, path.stat().st_size, digest)


def sum_of_row_hashes(batch: pa.RecordBatch, first_row: int | None = None) -> int:
    """A sum is the same in any order, unless the rows' numbers are hashed with them."""
    rows = pl.DataFrame(batch)
    if first_row is not None:
        rows = rows.with_row_index("\0row", first_row)
    hashes = rows.hash_rows().to_numpy(writable=True)
    # Polars' hash is close to linear in each cell, so two rows could trade a cell unnoticed.
    # This is the mixing step of SplitMix64.
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return int(hashes.sum())
