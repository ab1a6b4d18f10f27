"""compare: a new model against the current one, on landmarks that neither has learnt from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrpipe.config.convert import to_tree
from ehrpipe.config.mapping import CROSSWALK
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.evaluation.comparison import Result, compare_models
from ehrpipe.evaluation.label_arrays import predicted_risks, read_landmarks
from ehrpipe.registry import history
from ehrpipe.registry.seen_landmarks import Learnt
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.labels import NOT_AT_RISK, read_labels


@dataclass(frozen=True)
class CompareFacts:
    result: Result
    landmarks: int
    gains: list[str]
    by_stored_risks: bool


def reads_alike(out: Folder, new: Record, current: Record) -> bool:
    """Whether the new run's records are those that the current model would read from its tables.

    Any key of a mapping can change them, but for those that only give labels and splits.
    Records that an older release prepared cannot be tokenised again.
    """
    from ehrpipe.tables.ingest import ingest

    def reading(record: Record) -> tuple[dict[str, Any], dict[str, str | None]]:
        mapping = to_tree(history.config_of(record).source)
        walks = {entry.label: entry.files.get(CROSSWALK) for entry in record.entries(out, "read")}
        walks = {label: digest for label, digest in walks.items() if digest}
        return mapping | {"follow_up_ends": None, "splits": None}, walks

    versions = {entry.inputs.get("stage version") for entry in new.entries(out, "ingest")}
    is_recent = versions == {digest_of(ingest.version)}
    return is_recent and reading(new) == reading(history.trainer_of(out, current))


def _who_and_when(data: TrainingData) -> pa.Table:
    columns = ["subject_id", "prediction_time"]
    return pa.concat_tables(read_labels(path, columns) for path in data.prepared.labels)


def _keys(landmarks: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*(c.cast(pa.string()) for c in landmarks.columns), " ")


@stage(version=2)
def compare(
    folder: Path,
    data: TrainingData,
    new_risks: Entry[Any],
    current_risks: Entry[Any],
    learnt: Digested[Learnt],
    margin: float,
    current_data: TrainingData | None = None,
) -> CompareFacts:
    """With `current_data`, the current model's risks are for that delivery's landmarks.

    No risk sees its future, so those of a landmark that both deliveries have can be paired.
    """
    prepared, scored = data.prepared, current_data or data
    ours, theirs = read_landmarks(prepared), read_landmarks(scored.prepared)
    named = _who_and_when(data)
    places = pc.index_in(_keys(named), value_set=_keys(_who_and_when(scored)))
    twin = places.fill_null(-1).to_numpy()
    unseen = ~learnt.value.includes(*named.columns)
    rows = np.flatnonzero(ours.in_split("held_out") & unseen & (twin >= 0))
    at_risk_alike = (ours.event[rows] == NOT_AT_RISK) == (theirs.event[twin[rows]] == NOT_AT_RISK)
    rows = rows[at_risk_alike.all(axis=1)]
    new = predicted_risks(new_risks, prepared, ours)[rows]
    current = predicted_risks(current_risks, scored.prepared, theirs)[twin[rows]]
    result, gains = compare_models(
        ours[rows], new, current, prepared.outcomes, prepared.horizons_days, margin
    )
    return CompareFacts(result, len(rows), list(map(str, gains)), current_data is not None)
