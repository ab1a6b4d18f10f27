"""earlier: with `splits.held_out_from`, the shards and labels that a model may learn from.

The prepared shards hold the later visits too, and how subjects fall into them follows from the size
of the whole delivery. Either would let rows from after the date move a weight, if only through the
order of batches. These shards are cut at each subject's last earlier landmark, and their number and
order follow from their own content.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.engine.stage import stage
from ehrpipe.indices import opens_run
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.folds import subject_hashes
from ehrpipe.tensors.labels import in_splits, integers, record_ranges
from ehrpipe.tensors.shards import Shard, join_shards, open_shard, take_records, write_shard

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
        _, first, end = record_ranges(_earlier_labels(path))
        offsets = open_shard(folder).visit_offsets
        tokens += int((offsets[end] - offsets[first]).sum())
    return tokens // SHARD_TOKENS + 1


@stage(version=1)
def earlier(folder: Path, data: TrainingData, shard: int, shards: int) -> EarlierFacts:
    parts: list[Shard] = []
    tables, records = [], []
    for source, path in zip(data.prepared.shards, data.prepared.labels, strict=True):
        labels = _earlier_labels(path)
        # The hash's low bits choose the folds, so the high ones choose the shard.
        is_own = (subject_hashes(labels["subject_id"]) >> 32) % shards == shard
        labels = labels.filter(pa.array(is_own, pa.bool_()))
        record, first, end = record_ranges(labels)
        before = sum(len(part.split) for part in parts)
        records.append(before + record)
        parts.append(take_records(open_shard(source), first, end))
        tables.append(labels)
    joined, labels = join_shards(parts), pa.concat_tables(tables)

    # A subject's labels are in order already, and the sort is stable.
    order = np.argsort(np.array(labels["subject_id"].to_pylist(), dtype=str), kind="stable")
    labels, record = labels.take(order), np.concatenate(records)[order]
    opens = opens_run(record)
    offsets = joined.subject_offsets
    ordered = take_records(joined, offsets[record[opens]], offsets[record[opens] + 1])
    subject_index = np.cumsum(opens, dtype=np.int32) - 1
    visit_index = ordered.subject_offsets[subject_index] + integers(labels, "visit_id")
    for name, column in (("subject_index", subject_index), ("visit_index", visit_index)):
        labels = labels.set_column(labels.schema.get_field_index(name), name, pa.array(column))
    write_shard(ordered, folder)
    pq.write_table(labels.combine_chunks(), folder / "labels.parquet")
    return EarlierFacts(len(labels))
