"""The files that `predict` writes: the scores, and beside them a summary, a report and bad rows."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import polars as pl

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.report.page import render_report
from ehrpipe.results.summary import Summary
from ehrpipe.store.documents import copy_file, read_document, to_json, write_text
from ehrpipe.store.entries import file_digest
from ehrpipe.store.folder import MARKER, OWN_NAMES
from ehrpipe.store.frames import for_spreadsheets


def write_scores(rows: pl.DataFrame, path: Path, model: str) -> None:
    if path.suffix.lower() != ".csv":
        rows.write_parquet(path, metadata={"ehrpipe_model": model})
        return
    texts = [name for name, kind in rows.schema.items() if kind == pl.String]
    rows = rows.with_columns(map(for_spreadsheets, texts))
    if isinstance(kind := rows.schema.get("embedding"), pl.Array):
        parts = (pl.col("embedding").arr.get(i).alias(f"embedding_{i}") for i in range(kind.size))
        rows = rows.with_columns(parts).drop("embedding")
    rows.write_csv(path)


def _starts_like_scores(path: Path) -> bool:
    with suppress(pl.exceptions.PolarsError, OSError):
        scan = pl.scan_csv if path.suffix.lower() == ".csv" else pl.scan_parquet
        names = scan(path, glob=False).collect_schema().names()
        has_risks = any(name.startswith("risk_") for name in names[2:3])
        return names[:2] == ["subject_id", "prediction_time"] and has_risks
    return False


@dataclass(frozen=True)
class ScoreFiles:
    scores: Path

    @property
    def summary(self) -> Path:
        return self.scores.with_suffix(".summary.json")

    @property
    def report(self) -> Path:
        return self.scores.with_suffix(".report.html")

    @property
    def faulty_rows(self) -> Path:
        return self.scores.with_suffix(".faulty_rows.csv")

    @property
    def named_day(self) -> date | None:
        """The last date in the file's name, as in `ward-2024-03-01.csv` or `ward_20240301.csv`."""
        with suppress(ValueError, IndexError):
            days = re.findall(r"(?<!\d)(2[0-2]\d\d)[-_.]?(\d\d)[-_.]?(\d\d)", self.scores.stem)
            return date(*map(int, days[-1]))
        return None

    @property
    def failed_rerun(self) -> "ScoreFiles":
        """Where a failure is reported, if the scores of an earlier command must keep their own."""
        return ScoreFiles(self.scores.with_stem(f"{self.scores.stem}.failed"))

    @property
    def _companions(self) -> tuple[Path, ...]:
        return self.faulty_rows, self.report, self.summary

    def hold_a_result(self) -> bool:
        earlier = self.earlier()
        if not (earlier and earlier.status == "passed"):
            return False
        return any(self.scores.with_name(n).exists() for n in earlier.written or [self.scores.name])

    def earlier(self) -> Summary | None:
        with suppress(DamagedOutputError, KeyError, TypeError):
            summary = Summary.from_dict(read_document(self.summary))
            return summary if summary.command == "predict" else None
        return None

    def refuse_files_of_others(self) -> None:
        """The summary shows which of these files an earlier `predict` wrote."""
        to, earlier = self.scores, self.earlier()
        if to.suffix.lower() not in (".parquet", ".csv") or to.is_dir():
            raise UsageError(f"--to {to}: give a file that ends in .parquet or .csv.")
        if to.name in OWN_NAMES and (to.parent / MARKER).exists():
            raise UsageError(f"--to {to}: that file belongs to the run. Choose another name.")
        ours = [p for p in (to, *self._companions) if earlier and self._wrote(earlier, p)]
        if (failure := self.failed_rerun.earlier()) and not failure.written:
            ours += self.failed_rerun._companions
        for path in (to, *self._companions, *self.failed_rerun._companions):
            if path.exists() and path not in ours:
                raise UsageError(
                    f"--to {to}: {path.name} is not as ehrpipe wrote it, and will not be replaced. "
                    "Move that file, or choose another name."
                )

    def _wrote(self, earlier: Summary, path: Path) -> bool:
        if path != self.scores or not path.exists():
            return True
        digests = (earlier.written or {}).get(path.name)
        if digests is None:  # format 1 lists no digests
            return _starts_like_scores(path)
        return file_digest(path) in digests

    def publish(
        self, summary: Summary, scores: Path | None, faulty: Path | None, mode: int
    ) -> None:
        """At no moment does the summary describe other scores than those beside it."""
        earlier = self.earlier()
        written = (earlier and earlier.written) or {}
        if scores:
            name, new = self.scores.name, [file_digest(scores)]
            old = [file_digest(self.scores)] if self.scores.exists() else []
            unsure = replace(summary, status="unfinished", finished=None, scored=None)
            self._write(replace(unsure, written=written | {name: old + new}), mode)
            copy_file(scores, self.scores, mode)
            for path in self.failed_rerun._companions:
                path.unlink(missing_ok=True)
            summary = replace(summary, scores_from_run=summary.run, written=written | {name: new})
        else:
            left = earlier.scores_from_run if earlier and self.scores.exists() else None
            summary = replace(summary, scores_from_run=left, written=written)
        if faulty:
            if not self.summary.exists():
                self._write(replace(summary, status="unfinished", finished=None), mode)
            copy_file(faulty, self.faulty_rows, mode)
        else:
            self.faulty_rows.unlink(missing_ok=True)  # those of an earlier delivery
        self._write(summary, mode)

    def _write(self, summary: Summary, mode: int) -> None:
        report = render_report(summary)
        write_text(self.summary, to_json(summary.to_dict()), mode)
        write_text(self.report, report, mode)
