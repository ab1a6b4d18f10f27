"""A model's risks for the landmarks of some shards, as Arrow tables."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.model.scoring import Scorer
from ehrpipe.tensors.shards import open_shard


def risk_tables(
    model: Path,
    device: str,
    partitions: Iterable[tuple[Path, Path]],
    columns: Sequence[str],
    *,
    latest_only: bool = False,
    embeddings: bool = False,
) -> Iterator[pa.Table]:
    """One table for each (shard, label file): these label columns, then a risk per horizon."""
    scorer = Scorer(model, device)
    for shard_folder, label_file in partitions:
        shard, labels = open_shard(shard_folder), pq.ParquetFile(label_file).read()
        if latest_only:
            owners = labels["subject_index"].to_numpy()
            labels = labels.filter(pa.array(np.diff(owners, append=-1) != 0, pa.bool_()))
        visits = labels["visit_index"].to_numpy()
        table = labels.select(columns)
        for days, risks in zip(scorer.horizons_days, scorer.risks(shard, visits).T, strict=True):
            table = table.append_column(f"risk_{days}d", pa.array(risks, pa.float64()))
        if embeddings:
            vectors = scorer.embeddings(shard, visits)
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            table = table.append_column("embedding", column)
        yield table
