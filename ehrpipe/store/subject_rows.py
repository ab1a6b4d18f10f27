"""Finds some subjects' rows in a table that ehrpipe wrote, and writes that table without them."""

from collections.abc import Collection
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.store.arrow import STREAM, column_names, read_table, write_table
from ehrpipe.store.stage_frames import for_spreadsheets

UNREADABLE = (OSError, pa.ArrowException, pl.exceptions.PolarsError)

# Where a table has its subjects. A `landmark` is an ID, a date and a time, with spaces between.
_ID_COLUMNS = {
    "subject_id": pl.col("subject_id").cast(pl.String),
    "landmark": pl.col("landmark").cast(pl.String).str.replace(r" \S+ \S+$", ""),
}


def _read_csv(path: Path) -> pl.LazyFrame:
    return pl.scan_csv(path, infer_schema=False, glob=False)


def _columns(path: Path) -> list[str]:
    if path.suffix.lower() == ".csv":
        return _read_csv(path).collect_schema().names()
    if path.suffix.lower() == ".parquet":
        return list(pq.read_schema(path).names)
    return column_names(path) if path.suffix in (".arrow", STREAM) else []


def _whose(path: Path, ids: Collection[str]) -> pl.Series:
    """By row, one of the IDs or null. Empty for a file that is no table of subjects."""
    columns, wanted = _columns(path), pl.DataFrame({"id": list(ids)}, {"id": pl.String})
    name = next((name for name in _ID_COLUMNS if name in columns), None)
    if name is None:
        return pl.Series(dtype=pl.String)
    spellings = {one: one for one in ids}
    if path.suffix.lower() == ".csv":
        rows = _read_csv(path).select(name).collect()
        spellings |= zip(wanted.select(for_spreadsheets("id")).to_series(), ids, strict=True)
    elif path.suffix.lower() == ".parquet":
        rows = pl.DataFrame(pq.ParquetFile(path).read([name]))
    else:
        rows = pl.DataFrame(read_table(path, [name]))
    whose = _ID_COLUMNS[name].replace_strict(spellings, default=None, return_dtype=pl.String)
    return rows.select(whose).to_series()


def held(path: Path, ids: Collection[str]) -> set[str]:
    """Those of the IDs that have a row there."""
    return set(_whose(path, ids).drop_nulls().unique())


def holds_no_other(path: Path, ids: Collection[str]) -> bool:
    whose = _whose(path, ids)
    return not (whose.is_empty() or whose.has_nulls())


def write_without(path: Path, ids: Collection[str], to: Path) -> None:
    """In the format of `path`, with its types and its footer."""
    is_kept = _whose(path, ids).is_null()
    if path.suffix.lower() == ".csv":
        _read_csv(path).collect().filter(is_kept).write_csv(to)
    elif path.suffix.lower() == ".parquet":
        with pq.ParquetFile(path) as file:
            footer = {k: v for k, v in (file.metadata.metadata or {}).items() if b"ARROW" not in k}
            rows = file.read().filter(is_kept.to_arrow()).replace_schema_metadata(footer)
        pq.write_table(rows, to, compression="zstd")
    else:  # through Polars, since Arrow's own filter can leave a row's text in a shared buffer
        write_table(pl.DataFrame(read_table(path)).filter(is_kept).to_arrow(), to)
