"""predict: a model's risks for the landmarks of some shards, as one Parquet file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.progress import progress
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import PREDICTIONS
from ehrpipe.tensors.folds import subject_hashes
from ehrpipe.tensors.labels import NOT_AT_RISK, read_outcomes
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
    """A row for each landmark and each outcome that it is at risk of, in the labels' order."""
    from ehrpipe.model.scoring import Scorer  # imports torch, which a cached run does not need

    scorer = Scorer(model, device)
    for shard_folder, label_file in partitions:
        shard, labels = open_shard(shard_folder), pq.ParquetFile(label_file).read()
        at_risk = read_outcomes(label_file, len(scorer.outcomes))[1] != NOT_AT_RISK
        if wanted.latest_only:
            is_last = np.diff(subject_hashes(labels["subject_id"]), append=-1) != 0
            labels, at_risk = labels.filter(pa.array(is_last, pa.bool_())), at_risk[is_last]
        visits, (landmark, outcome) = labels["visit_index"].to_numpy(), np.nonzero(at_risk)
        labels, risks = labels.take(landmark), scorer.all_risks(shard, visits)[at_risk]

        columns = {name: labels[name] for name in wanted.columns}
        for days, risk in zip(scorer.horizons_days, risks.T, strict=True):
            columns[f"risk_{days}d"] = pa.array(risk, pa.float64())
        columns["outcome"] = pa.array(scorer.outcomes, pa.string()).take(outcome)
        for name in labels.column_names:
            if name == "source_visit_id" or name.startswith(ATTRIBUTE):
                columns[name.removeprefix(ATTRIBUTE)] = labels[name]
        if wanted.embeddings:
            vectors = scorer.embeddings(shard, visits)[landmark]
            columns["embedding"] = pa.FixedSizeListArray.from_arrays(
                vectors.ravel(), vectors.shape[1]
            )
        yield pa.table(columns)


@stage(version=4, name="predict")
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
