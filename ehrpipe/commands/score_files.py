"""The files that `predict` leaves among a user's own."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from ehrpipe.destinations.files import ENDINGS
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.report.page import render_report
from ehrpipe.results.summary import Summary
from ehrpipe.store.documents import read_document, to_json, write_text
from ehrpipe.store.folder import MARKER, OWN_NAMES, Folder
from ehrpipe.store.publish import publish, refuse_files_of_others
from ehrpipe.store.upgrade.old_records import holds_scores


@dataclass(frozen=True)
class ScoreFiles:
    """The scores, and beside them a summary, a report and the rows that were faulty."""

    scores: Path
    are_elsewhere: bool = False  # in a table or a bucket, so that only the companions are written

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
            read_document(self.summary)  # refuses a newer format, but leaves the version out
            summary = Summary.from_dict(json.loads(self.summary.read_bytes()))
            return summary if summary.command == "predict" else None
        return None

    def refuse_files_of_others(self) -> None:
        to = self.scores
        if to.suffix.lower() not in ENDINGS or to.is_dir():
            raise UsageError(f"--to {to}: give a file that ends in .parquet or .csv.")
        if to.name in OWN_NAMES and (to.parent / MARKER).exists():
            raise UsageError(f"--to {to}: that file belongs to the run. Choose another name.")
        ours = self._ours()
        if (failure := self.failed_rerun.earlier()) and not failure.written:
            ours |= dict.fromkeys(path.name for path in self.failed_rerun._companions)
        paths = (to, *self._companions, *self.failed_rerun._companions)
        refuse_files_of_others(to.parent, [path.name for path in paths], ours)

    def _ours(self) -> dict[str, list[str] | None]:
        """The summary shows which of these files an earlier `predict` wrote."""
        if not (earlier := self.earlier()):
            return {}
        ours: dict[str, list[str] | None] = dict.fromkeys(path.name for path in self._companions)
        digests = (earlier.written or {}).get(self.scores.name)
        if digests or holds_scores(self.scores):
            ours[self.scores.name] = digests
        return ours

    def publish(
        self, summary: Summary, scores: Path | None, faulty: Path | None, work: Folder
    ) -> None:
        """At no moment does the summary describe other scores than those beside it."""
        earlier, name = self.earlier(), self.scores.name
        written = dict((earlier and earlier.written) or {})  # also of scores with another ending
        files = {name: scores, self.faulty_rows.name: faulty}
        replaced = files if scores else [self.faulty_rows.name]

        def note(listed: dict[str, list[str]]) -> None:
            if scores:
                written[name] = listed[name]
            if scores or not earlier:
                self.report.unlink(missing_ok=True)
                unsure = replace(summary, status="unfinished", finished=None, scored=None)
                self._write(replace(unsure, written=written, checks=[], model=None), work.file_mode)

        publish(
            Folder(self.scores.parent, work.shared),
            {file: path for file, path in files.items() if path},
            {file: digests for file, digests in self._ours().items() if file in replaced},
            note,
        )
        if scores:
            for path in self.failed_rerun._companions:
                path.unlink(missing_ok=True)
        are_left = self.scores.exists() or self.are_elsewhere
        left = earlier.scores_from_run if earlier and are_left else None
        from_run = summary.run if summary.status == "passed" else left
        summary = replace(summary, scores_from_run=from_run, written=written)
        report = render_report(summary)
        self._write(summary, work.file_mode)
        write_text(self.report, report, work.file_mode)

    def _write(self, summary: Summary, mode: int) -> None:
        write_text(self.summary, to_json(summary.to_dict()), mode)
