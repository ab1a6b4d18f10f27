"""rejects: the file, line and reason of every row that was set aside."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from ehrpipe.engine.stage import stage
from ehrpipe.sources.reasons import FAULTS
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import FAULTY_ROWS, REJECTS
from ehrpipe.store.frames import for_spreadsheets, scan_frame


@stage(version=1)
def rejects(folder: Path, rows_set_aside: Sequence[Entry[None]]) -> None:
    rows = pl.concat(scan_frame(entry, "set_aside") for entry in rows_set_aside)
    rows.sink_parquet(folder / REJECTS, row_group_size=2**18)
    faulty = rows.filter(pl.col("reason").is_in(FAULTS)).sort("table", "file", "line")
    faulty.with_columns(map(for_spreadsheets, ("table", "file"))).sink_csv(folder / FAULTY_ROWS)
