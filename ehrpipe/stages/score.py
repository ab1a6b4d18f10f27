"""predict: a model's risks for the landmarks of some shards, as one Parquet file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.engine.stage import Digested, stage
from ehrpipe.progress import progress
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import PREDICTIONS
from ehrpipe.tensors.shards import open_shard


@dataclass(frozen=True)
class Wanted:
    columns: tuple[str, ...]  # of the labels; a risk for each horizon follows them
    latest_only: bool = False
    embeddings: bool = False


@dataclass(frozen=True)
class ScoreFacts:
    rows: int


def _risk_tables(
    model: Path, device: str, partitions: Sequence[tuple[Path, Path]], wanted: Wanted
) -> Iterator[pa.Table]:
    from ehrpipe.model.scoring import Scorer  # imports torch, which a cached run does not need

    scorer = Scorer(model, device)
    for shard_folder, label_file in partitions:
        shard, labels = open_shard(shard_folder), pq.ParquetFile(label_file).read()
        if wanted.latest_only:
            owners = labels["subject_index"].to_numpy()
            labels = labels.filter(pa.array(np.diff(owners, append=-1) != 0, pa.bool_()))
        visits = labels["visit_index"].to_numpy()
        table = labels.select(wanted.columns)
        for days, risks in zip(scorer.horizons_days, scorer.risks(shard, visits).T, strict=True):
            table = table.append_column(f"risk_{days}d", pa.array(risks, pa.float64()))
        if wanted.embeddings:
            vectors = scorer.embeddings(shard, visits)
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            table = table.append_column("embedding", column)
        yield table


@stage(version=2, name="predict")
def score(
    folder: Path,
    model: Digested[Path],
    shards: Sequence[Entry[Any]],
    labels: Sequence[Entry[Any]],
    columns: Wanted,
    device: str,
) -> ScoreFacts:
    partitions = [(s.folder, e.file("labels.parquet")) for s, e in zip(shards, labels, strict=True)]
    tables, rows = _risk_tables(model.value, device, partitions, columns), 0
    first = next(tables)
    with (
        pq.ParquetWriter(folder / PREDICTIONS, first.schema) as writer,
        progress("predict", "landmarks") as advance,
    ):
        for table in chain([first], tables):
            writer.write_table(table)
            rows += len(table)
            advance(len(table))
    return ScoreFacts(rows)
