"""Scores as a Parquet or a CSV file."""

from pathlib import Path
from typing import IO

import polars as pl

from ehrpipe.store.stage_frames import for_spreadsheets

ENDINGS = (".parquet", ".csv")


def flattened(rows: pl.DataFrame) -> pl.DataFrame:
    """With a column for each number of the embedding, since a CSV file or a table has no arrays."""
    if not isinstance(kind := rows.schema.get("embedding"), pl.Array):
        return rows
    parts = (pl.col("embedding").arr.get(i).alias(f"embedding_{i}") for i in range(kind.size))
    return rows.with_columns(parts).drop("embedding")


def write_as(ending: str, rows: pl.DataFrame, target: Path | IO[bytes], model: str) -> None:
    if ending.lower() == ".csv":
        texts = [name for name, kind in rows.schema.items() if kind == pl.String]
        flattened(rows.with_columns(map(for_spreadsheets, texts))).write_csv(target)
    else:
        rows.write_parquet(target, metadata={"ehrpipe_model": model})


def write_file(rows: pl.DataFrame, path: Path, model: str) -> None:
    write_as(path.suffix, rows, path, model)
