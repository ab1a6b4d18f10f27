"""What a model may learn from, and how far ahead that lets it look.

With `splits.held_out_from`, the stage `earlier` makes shards and labels of what came before.
The prepared shards hold the later visits too, and how subjects fall into them follows from the size
of the whole delivery. Either would let rows from after the date move a weight, if only through the
order of batches. These shards are cut at each subject's last earlier landmark, and their number and
order follow from their own content.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.durations import in_words
from ehrpipe.engine.stage import stage
from ehrpipe.errors import DataError
from ehrpipe.evaluation.censoring import cumulative_incidence
from ehrpipe.evaluation.label_arrays import Landmarks
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS
from ehrpipe.indices import opens_run
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.folds import subject_hashes
from ehrpipe.tensors.labels import CENSORED, in_splits, integers
from ehrpipe.tensors.shards import (
    Shard,
    join_shards,
    open_shard,
    records_until,
    subjects_of,
    take_records,
    write_shard,
)

SHARD_TOKENS = 2_000_000


@dataclass(frozen=True)
class EarlierFacts:
    landmarks: int


def _earlier_labels(path: Path) -> pa.Table:
    labels = pq.ParquetFile(path).read().drop_columns("is_new_subject")
    return labels.filter(pa.array(in_splits(labels, ("train", "tuning"))))


def count_shards(data: TrainingData) -> int:
    tokens = 0
    for folder, path in zip(data.prepared.shards, data.prepared.labels, strict=True):
        visits = integers(_earlier_labels(path), "visit_index")
        tokens += len(records_until(open_shard(folder), visits)[0].codes)
    return tokens // SHARD_TOKENS + 1


@stage(version=2)
def earlier(folder: Path, data: TrainingData, shard: int, shards: int) -> EarlierFacts:
    parts: list[Shard] = []
    tables, records, places = [], [], []
    for source, path in zip(data.prepared.shards, data.prepared.labels, strict=True):
        labels = _earlier_labels(path)
        # The hash's low bits choose the folds, so the high ones choose the shard.
        is_own = (subject_hashes(labels["subject_id"]) >> 32) % shards == shard
        labels = labels.filter(pa.array(is_own, pa.bool_()))
        part, visits = records_until(open_shard(source), integers(labels, "visit_index"))
        record = subjects_of(part, visits)
        places.append(visits - part.subject_offsets[record])
        records.append(sum(len(before.split) for before in parts) + record)
        parts.append(part)
        tables.append(labels)
    joined, labels = join_shards(parts), pa.concat_tables(tables)

    # A subject's labels are in order already, and the sort is stable.
    order = np.argsort(np.array(labels["subject_id"].to_pylist(), dtype=str), kind="stable")
    labels, record = labels.take(order), np.concatenate(records)[order]
    opens = opens_run(record)
    offsets = joined.subject_offsets
    ordered = take_records(joined, offsets[record[opens]], offsets[record[opens] + 1])
    subject_index = np.cumsum(opens, dtype=np.int32) - 1
    visit_index = ordered.subject_offsets[subject_index] + np.concatenate(places)[order]
    for name, column in (("subject_index", subject_index), ("visit_index", visit_index)):
        labels = labels.set_column(labels.schema.get_field_index(name), name, pa.array(column))
    write_shard(ordered, folder)
    pq.write_table(labels.combine_chunks(), folder / "labels.parquet")
    return EarlierFacts(len(labels))


FEWEST_SHARE = 0.05  # of the subjects, where that is fewer than `FEWEST_SUBJECTS`
# Once so few are free of events, as when nearly all have left the hospital, little risk remains.
NEARLY_NONE = 0.1


def reach_days(landmarks: Landmarks, outcome: int) -> float:
    """The time for which enough subjects were followed, beyond which a model can tell nothing.

    It is infinite if no more is needed.
    """
    at_risk = landmarks[landmarks.at_risk(outcome)]
    if not len(at_risk):
        return math.inf  # an empty split has an error of its own
    at_risk = at_risk[np.argsort(-at_risk.duration_days[:, outcome], kind="stable")]
    longest = at_risk[np.sort(np.unique(at_risk.subject, return_index=True)[1])]
    days, ended = longest.duration_days[:, outcome], longest.event[:, outcome] != CENSORED
    reach = float(days[min(FEWEST_SUBJECTS, math.ceil(FEWEST_SHARE * len(days))) - 1])
    return reach if 1 - cumulative_incidence(days, ended, reach) > NEARLY_NONE else math.inf


def refuse_unreached(
    landmarks: Landmarks, outcomes: Sequence[str], horizons_days: Sequence[Sequence[float]]
) -> None:
    """`horizons_days` are each outcome's own."""
    learnt = landmarks[~landmarks.in_split("held_out")]
    for number, (name, own) in enumerate(zip(outcomes, horizons_days, strict=True)):
        if (days := reach_days(learnt, number)) < max(own):
            allowed = math.floor(days) or math.floor(24 * days) / 24
            raise DataError(
                "task.horizons_days: too few subjects of train and tuning are followed for "
                f'{in_words(max(own))}, so that risk of "{name}" would be a guess. The longest '
                f"horizon that this data allows is {in_words(allowed)}. Set task.horizons_days "
                "to no more than that, or use data with longer follow-up. Follow-up ends at "
                "source.follow_up_ends, and for training at any splits.held_out_from."
            )
