"""The labels of a prepared folder as arrays, with no subject ID."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ehrpipe.durations import risk_column
from ehrpipe.evaluation.censoring import Flags, Floats, Integers, Outcomes
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import PREDICTIONS
from ehrpipe.tensors.folds import person_hashes, subject_hashes
from ehrpipe.tensors.labels import (
    NOT_AT_RISK,
    Prepared,
    count_labels,
    integers,
    is_split_by_date,
    read_labels,
    read_outcomes,
)
from ehrpipe.tensors.shards import SEXES, SPLITS


@dataclass(frozen=True, eq=False)
class Landmarks:
    """In the order of the label files: by shard, then subject, then time."""

    shard: Integers
    visit_index: Integers  # into the shard's visits
    subject: Integers  # a hash of the ID, so it does not depend on how subjects fell into shards
    person: Integers  # the same, but shared by the subjects that `splits.by` says are one patient
    duration_days: Floats  # (landmarks, outcomes)
    event: NDArray[np.int8]  # (landmarks, outcomes)
    split: Integers  # into SPLITS
    age_years: Integers
    sex: Integers  # into SEXES
    is_new_subject: Flags  # false where a split by date leaves the subject on both sides

    def __len__(self) -> int:
        return len(self.event)

    def __getitem__(self, rows: Flags | Integers | slice) -> "Landmarks":
        return Landmarks(*(getattr(self, field.name)[rows] for field in fields(self)))

    def in_split(self, name: str) -> Flags:
        return np.equal(self.split, SPLITS.index(name))

    def at_risk(self, outcome: int) -> Flags:
        return np.not_equal(self.event[:, outcome], NOT_AT_RISK)

    def outcomes(self, outcome: int, horizon_days: float) -> Outcomes:
        """All of these landmarks must be at risk of it."""
        event = self.event[:, outcome].astype(np.int64)
        return Outcomes(self.duration_days[:, outcome], event, horizon_days)


def read_landmarks(prepared: Prepared) -> Landmarks:
    files = prepared.labels
    table = read_labels(files, ["subject_id", "visit_index", "split", "age", "sex"])
    subject = subject_hashes(table["subject_id"])
    duration_days, event = read_outcomes(files, len(prepared.outcomes))
    is_new_subject = np.ones(len(table), bool)
    if is_split_by_date(files[0]):
        is_new_subject = read_labels(files, ["is_new_subject"])["is_new_subject"].to_numpy()

    def index_in(column: str, words: tuple[str, ...]) -> Integers:
        index = pc.index_in(table[column].cast(pa.string()), value_set=pa.array(words))
        return np.array(index.to_numpy(), np.int64)

    return Landmarks(
        shard=np.repeat(np.arange(len(files)), [count_labels(path) for path in files]),
        visit_index=integers(table, "visit_index"),
        subject=subject,
        person=person_hashes(files, subject),
        duration_days=duration_days,
        event=event,
        split=index_in("split", SPLITS),
        age_years=integers(table, "age"),
        sex=index_in("sex", SEXES),
        is_new_subject=is_new_subject,
    )


def predicted_risks(predictions: Entry[Any], prepared: Prepared, landmarks: Landmarks) -> Floats:
    """(landmarks, outcomes, horizons), from the file's row for each outcome that is at risk."""
    names = [risk_column(days) for days in prepared.horizons_days]
    table = pq.ParquetFile(predictions.file(PREDICTIONS)).read(names)
    risks = np.zeros((*landmarks.event.shape, len(names)))
    risks[landmarks.event != NOT_AT_RISK] = np.column_stack([table[n].to_numpy() for n in names])
    return risks


def landmark_keys(prepared: Prepared) -> pa.ChunkedArray:
    """A text for each landmark, by which it is found in another run. It holds the subject's ID."""
    columns = read_labels(prepared.labels, ["subject_id", "prediction_time"]).columns
    return pc.binary_join_element_wise(*(c.cast(pa.string()) for c in columns), " ")
