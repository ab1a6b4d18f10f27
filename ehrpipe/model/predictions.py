"""A model's risks for the landmarks of some shards, as the table that users get."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.durations import risk_column
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.model.scoring import Scorer
from ehrpipe.progress import progress
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import PREDICTIONS
from ehrpipe.tensors.folds import subject_hashes
from ehrpipe.tensors.labels import NOT_AT_RISK, in_splits, integers, outcome_columns
from ehrpipe.tensors.shards import Shard, open_shard


@dataclass(frozen=True)
class Wanted:
    columns: tuple[str, ...]  # of the labels; a risk for each horizon follows them
    latest_only: bool = False
    embeddings: bool = False


@dataclass(frozen=True)
class ScoreFacts:
    rows: int


def risk_table(scorer: Scorer, shard: Shard, labels: pa.Table, wanted: Wanted) -> pa.Table:
    """A row for each landmark and each outcome that it is at risk of, in the labels' order."""
    events = [integers(labels, outcome_columns(n)[1]) for n in range(len(scorer.outcomes))]
    at_risk = np.stack(events, axis=1) != NOT_AT_RISK
    if wanted.latest_only:
        is_last = np.diff(subject_hashes(labels["subject_id"]), append=-1) != 0
        labels, at_risk = labels.filter(pa.array(is_last, pa.bool_())), at_risk[is_last]
    visits, (landmark, outcome) = labels["visit_index"].to_numpy(), np.nonzero(at_risk)
    labels, risks = labels.take(landmark), scorer.all_risks(shard, visits)[at_risk]

    columns = {name: labels[name] for name in wanted.columns}
    for days, risk in zip(scorer.horizons_days, risks.T, strict=True):
        columns[risk_column(days)] = pa.array(risk, pa.float64(), mask=np.isnan(risk))
    columns["outcome"] = pa.array(scorer.outcomes, pa.string()).take(outcome)
    for name in labels.column_names:
        if name == "source_visit_id" or name.startswith(ATTRIBUTE):
            columns[name.removeprefix(ATTRIBUTE)] = labels[name]
    if wanted.embeddings:
        vectors = scorer.embeddings(shard, visits)[landmark]
        columns["embedding"] = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return pa.table(columns)


@stage(version=6)
def predict(
    folder: Path,
    model: Digested[Path],
    shards: Sequence[Entry[Any]],
    labels: Sequence[Entry[Any]],
    columns: Wanted,
    device: str,
) -> ScoreFacts:
    scorer, rows = Scorer(model.value, device), 0
    parts = (
        (open_shard(shard.folder), pq.ParquetFile(entry.file("labels.parquet")).read())
        for shard, entry in zip(shards, labels, strict=True)
    )
    tables = (risk_table(scorer, *part, columns) for part in parts)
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


@stage(version=1, name="predict")
def out_of_fold(folder: Path, by_fold: Sequence[Entry[Any]]) -> ScoreFacts:
    """The tables have the same rows. Each is taken from the fold that held it out."""
    parts, places = [], []
    for number, entry in enumerate(by_fold, 1):
        table = pq.ParquetFile(entry.file(PREDICTIONS)).read()
        places.append(np.flatnonzero(in_splits(table, ["held_out"])))
        table = table.take(places[-1])
        if "fold" not in table.column_names:  # as an attribute of the user's may be
            table = table.append_column("fold", pa.repeat(number, len(table)))
        parts.append(table)
    pooled = pa.concat_tables(parts).take(np.argsort(np.concatenate(places)))
    pq.write_table(pooled, folder / PREDICTIONS)
    return ScoreFacts(len(pooled))
