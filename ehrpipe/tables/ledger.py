"""What became of each line of a table: kept, or set aside for a reason."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.engine.stage import stage
from ehrpipe.schemas.reasons import FAULTS, IS_KEPT, NAMES, Reason
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import FAULTY_ROWS, REJECTS
from ehrpipe.store.stage_frames import for_spreadsheets, scan_frame

LINE = ["file", "line"]


@dataclass(frozen=True)
class Lines:
    kept: pl.DataFrame  # file, line
    set_aside: pl.DataFrame  # file, line, reason

    @classmethod
    def of(cls, rows: pl.DataFrame) -> "Lines":
        rows = rows.select(*LINE, "reason")
        return cls(rows.filter(IS_KEPT).drop("reason"), rows.filter(~IS_KEPT))

    def __add__(self, other: "Lines") -> "Lines":
        kept, set_aside = (self.kept, other.kept), (self.set_aside, other.set_aside)
        return Lines(pl.concat(kept), pl.concat(set_aside))

    def once_each(self) -> "Lines":
        """A line with several codes is kept if any of them is."""
        kept = self.kept.unique()
        # An empty first cell says nothing about the codes beside it.
        reason, no_code = pl.col("reason"), Reason.NO_CODE.value
        telling = reason.filter(reason != no_code).min().fill_null(no_code)
        return Lines(kept, self.set_aside.join(kept, LINE, "anti").group_by(LINE).agg(telling))

    def counts(self) -> dict[str, Any]:
        reasons = sorted(self.set_aside["reason"].value_counts().rows())
        return {"kept": len(self.kept), "set_aside": {NAMES[r]: n for r, n in reasons}}

    def spelled_out(self, table: str, files: Sequence[str]) -> pl.DataFrame:
        """The lines set aside, with the names of their files and reasons."""
        aside = self.set_aside.sort(pl.col("file").cast(pl.UInt64) * 2**32 + pl.col("line"))
        return pl.DataFrame(
            {
                "table": pl.repeat(table, len(aside), dtype=pl.String, eager=True),
                "file": pl.Series(files, dtype=pl.String).gather(aside["file"]),
                "line": aside["line"],
                "reason": pl.Series(NAMES).gather(aside["reason"]),
            }
        )


def kept_once(lines: Mapping[str, Lines], files: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """The lines kept of each set of files, under the name of the first table that reads it.

    In MEDS one file gives subjects, deaths and events. Its line is kept if any of them keeps it.
    """
    readers: dict[tuple[str, ...], list[str]] = {}
    for table in lines:
        readers.setdefault(tuple(files[table]), []).append(table)
    return {
        first: pl.concat(lines[table].kept for table in (first, *others)).n_unique()
        if others
        else len(lines[first].kept)
        for first, *others in readers.values()
    }


def with_cohort_table(counts: dict[str, Any], of_table: dict[str, Any]) -> dict[str, Any]:
    """A partition's counts from `ingest`, and those from the stage `cohort_table`, as one."""
    kept = Counter(counts["kept_once"])
    kept.update(of_table["kept_once"])
    return counts | {"ledger": counts["ledger"] | of_table["ledger"], "kept_once": dict(kept)}


@stage(version=1)
def rejects(folder: Path, rows_set_aside: Sequence[Entry[None]]) -> None:
    """The file, line and reason of every row that was set aside."""
    rows = pl.concat(scan_frame(entry, "set_aside") for entry in rows_set_aside)
    rows.sink_parquet(folder / REJECTS, row_group_size=2**18)
    faulty = rows.filter(pl.col("reason").is_in(FAULTS)).sort("table", "file", "line")
    faulty.with_columns(map(for_spreadsheets, ("table", "file"))).sink_csv(folder / FAULTY_ROWS)
