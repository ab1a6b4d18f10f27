"""The label files, and where a task's shards, labels and vocabulary lie.

Each shard has a label file: Parquet, with a row per landmark in the order of `visit_index`. Each
outcome has a column of durations and one of events. The first outcome's have no suffix.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ehrpipe.errors import DamagedOutputError
from ehrpipe.indices import Indices

CENSORED, OCCURRED, COMPETING = range(3)  # the values of `event`
NOT_AT_RISK = -1  # of this outcome; the duration is 0, and the landmark counts for another outcome

Files = Path | Sequence[Path]


def outcome_columns(outcome: int) -> tuple[str, str]:
    """The names of an outcome's duration and event, by its position in the task."""
    suffix = f"_{outcome}" if outcome else ""
    return f"duration_days{suffix}", f"event{suffix}"


def read_outcomes(files: Files, outcomes: int) -> tuple[NDArray[np.float64], NDArray[np.int8]]:
    """Durations in days and events, each of shape (landmarks, outcomes)."""
    durations, events = zip(*map(outcome_columns, range(outcomes)), strict=True)
    table = read_labels(files, [*durations, *events])
    days, event = (
        np.column_stack([table[n].to_numpy() for n in own]) for own in (durations, events)
    )
    return days.astype(np.float64), event.astype(np.int8)


def integers(labels: pa.Table, column: str) -> Indices:
    return np.array(labels[column].to_numpy(), np.int64)


def in_splits(labels: pa.Table, splits: Sequence[str]) -> NDArray[np.bool_]:
    names = labels["split"].cast(pa.string())
    return np.array(pc.is_in(names, pa.array(splits, pa.string())).to_numpy(), dtype=bool)


def is_split_by_date(path: Path) -> bool:
    """Then a record's landmarks need not be in the split that its shard gives it."""
    return "is_new_subject" in label_columns(path)


def count_labels(path: Path) -> int:
    with _opened(path) as file:
        return int(file.metadata.num_rows)


def label_columns(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file.schema_arrow.names)


def read_labels(files: Files, columns: Sequence[str]) -> pa.Table:
    """The one reader of labels that needs no Polars. Several files are laid end to end."""
    tables = []
    for path in [files] if isinstance(files, Path) else files:
        with _opened(path) as file:
            tables.append(file.read(columns, use_threads=False).select(columns))
    return pa.concat_tables(tables)


@dataclass(frozen=True)
class LabelKeys:
    """Each label's subject and time. They are read when first asked for, since few loops do."""

    files: Sequence[Path]

    @cached_property
    def _table(self) -> pa.Table:
        return read_labels(self.files, ["subject_id", "prediction_time"]).combine_chunks()

    def at(self, label_index: Indices) -> pa.Table:
        """Null for -1, which only fills a batch."""
        return self._table.take(pa.array(label_index, mask=label_index < 0))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (OSError, KeyError, pa.ArrowException):
        raise DamagedOutputError(
            f"{path}: is missing or is not a label file. Run `ehrpipe prepare` again to repair it."
        ) from None


@dataclass(frozen=True)
class Prepared:
    """All that training needs to know of one task."""

    shards: tuple[Path, ...]  # folders
    labels: tuple[Path, ...]  # a file for each shard
    vocabulary: Path  # folder
    task: str
    horizons_days: tuple[float, ...]  # of any outcome
    outcomes: tuple[str, ...]  # in the order of the label columns
    outcome_causes: tuple[int, ...]  # by outcome: 2 where anything competes with it, else 1
    cause_names: tuple[tuple[str, ...], ...] = ()  # as the task's; by default, no two are alike
    outcome_horizons: tuple[tuple[float, ...], ...] = ()  # by default, every outcome has them all

    def horizons_of(self, outcome: int) -> tuple[float, ...]:
        return self.outcome_horizons[outcome] if self.outcome_horizons else self.horizons_days

    def cause_name(self, outcome: int, cause: int) -> str:
        return self.cause_names[outcome][cause] if self.cause_names else f"{outcome}/{cause}"
