"""The labels of a prepared folder as arrays, with no subject ID."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ehrpipe.evaluation.outcomes import Flags, Floats, Integers, Outcomes
from ehrpipe.tensors.labels import read_labels
from ehrpipe.tensors.prepared import Prepared
from ehrpipe.tensors.shards import SEXES, SPLITS

_COLUMNS = ("subject_index", "visit_index", "duration_days", "event", "split", "age", "sex")


@dataclass(frozen=True, eq=False)
class Landmarks:
    """In the order of the label files: by shard, then subject, then time."""

    shard: Integers
    visit_index: Integers  # into the shard's visits
    subject: Integers  # distinct across shards
    duration_days: Floats
    event: Integers
    split: Integers  # into SPLITS
    age_years: Integers
    sex: Integers  # into SEXES

    def __len__(self) -> int:
        return len(self.event)

    def __getitem__(self, rows: Flags | Integers | slice) -> "Landmarks":
        return Landmarks(*(getattr(self, field.name)[rows] for field in fields(self)))

    def in_split(self, name: str) -> Flags:
        return np.equal(self.split, SPLITS.index(name))

    def outcomes(self, horizon_days: float) -> Outcomes:
        return Outcomes(self.duration_days, self.event, horizon_days)


def read_landmarks(prepared: Prepared) -> Landmarks:
    files = [_label_arrays(path) for path in prepared.labels]

    def column(name: str, dtype: type[np.generic] = np.int64) -> NDArray[Any]:
        return np.concatenate([np.empty(0, dtype), *(file[name].astype(dtype) for file in files)])

    shard = np.repeat(np.arange(len(files)), [len(file["event"]) for file in files])
    return Landmarks(
        shard=shard,
        visit_index=column("visit_index"),
        subject=shard << 32 | column("subject_index"),
        duration_days=column("duration_days", np.float64),
        event=column("event"),
        split=column("split"),
        age_years=column("age"),
        sex=column("sex"),
    )


def _label_arrays(path: Path) -> dict[str, NDArray[Any]]:
    columns = dict(zip(_COLUMNS, read_labels(path, _COLUMNS).columns, strict=True))
    for name, words in (("split", SPLITS), ("sex", SEXES)):
        columns[name] = pc.index_in(columns[name].cast(pa.string()), value_set=pa.array(words))
    return {name: column.to_numpy() for name, column in columns.items()}
