"""`predict`: new tables through a frozen model's mapping, vocabulary and gate, to scores."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

import polars as pl

from ehrpipe.cohort.worklist import ranked_by
from ehrpipe.commands.checking import check_delivery
from ehrpipe.commands.recording import Recording, ending
from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.engine.plan import Plan, Planned, early_settings, plan_scoring
from ehrpipe.engine.request import ModelRequest, PredictRequest
from ehrpipe.engine.stage import Digested
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.graphs import serving
from ehrpipe.graphs.memory import checked_risks
from ehrpipe.model.predictions import Wanted
from ehrpipe.registry.model_copy import find_model, keep_from_clean, take_model
from ehrpipe.report.page import render_report
from ehrpipe.results.summary import Summary
from ehrpipe.schemas.contracts import validated
from ehrpipe.store.documents import read_document, to_json, write_text
from ehrpipe.store.folder import FAULTY_ROWS, MARKER, OWN_NAMES, PREDICTIONS, Folder, hidden_folder
from ehrpipe.store.publish import publish, refuse_files_of_others
from ehrpipe.store.stage_frames import for_spreadsheets
from ehrpipe.store.upgrade.old_records import holds_scores

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    rows: pl.DataFrame
    summary: Summary


def _write_scores(rows: pl.DataFrame, path: Path, model: str) -> None:
    if path.suffix.lower() != ".csv":
        rows.write_parquet(path, metadata={"ehrpipe_model": model})
        return
    texts = [name for name, kind in rows.schema.items() if kind == pl.String]
    rows = rows.with_columns(map(for_spreadsheets, texts))
    if isinstance(kind := rows.schema.get("embedding"), pl.Array):
        parts = (pl.col("embedding").arr.get(i).alias(f"embedding_{i}") for i in range(kind.size))
        rows = rows.with_columns(parts).drop("embedding")
    rows.write_csv(path)


@dataclass(frozen=True)
class ScoreFiles:
    """The scores, and beside them a summary, a report and the rows that were faulty."""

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
            read_document(self.summary)  # refuses a newer format, but leaves the version out
            summary = Summary.from_dict(json.loads(self.summary.read_bytes()))
            return summary if summary.command == "predict" else None
        return None

    def refuse_files_of_others(self) -> None:
        to = self.scores
        if to.suffix.lower() not in (".parquet", ".csv") or to.is_dir():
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
                unsure = replace(summary, status="unfinished", finished=None, scored=None)
                self._write(replace(unsure, written=written), work.file_mode)

        publish(
            Folder(self.scores.parent, work.shared),
            {file: path for file, path in files.items() if path},
            {file: digests for file, digests in self._ours().items() if file in replaced},
            note,
        )
        if scores:
            for path in self.failed_rerun._companions:
                path.unlink(missing_ok=True)
        left = earlier.scores_from_run if earlier and self.scores.exists() else None
        from_run = summary.run if scores else left
        self._write(replace(summary, scores_from_run=from_run, written=written), work.file_mode)

    def _write(self, summary: Summary, mode: int) -> None:
        report = render_report(summary)
        write_text(self.summary, to_json(summary.to_dict()), mode)
        write_text(self.report, report, mode)


def work_folder(to: Path, request: ModelRequest, command: str) -> AbstractContextManager[Folder]:
    output = early_settings(request)[0]
    shared = bool(output.shared_with_group)
    return hidden_folder(to, command, shared=shared, wait_seconds=output.wait_seconds)


def plan_with_model(request: ModelRequest, work: Folder, folder: Path) -> Plan:
    """Copies the model into `folder`, so that no `train` or `clean` can change it under us."""
    named_run = early_settings(request)[1]
    model = take_model(find_model(request.model), named_run, folder, request.task)
    work.protect(folder)
    plan = plan_scoring(request, model)
    if named_run:
        keep_from_clean(model)
    return plan


@contextmanager
def planned(request: PredictRequest) -> Iterator[Planned[Scores]]:
    files = ScoreFiles(request.to.resolve())
    find_model(request.model)  # before any folder is made
    with work_folder(files.scores, request, "predict") as work:
        files.refuse_files_of_others()
        plan = plan_with_model(request, work, work.workspace())
        if request.worklist:
            ranked_by(request.worklist, plan.config.task)  # refuses names that the model lacks
            plan = replace(plan, worklist=replace(request.worklist, named_day=files.named_day))
        yield Planned(plan, partial(_predict, request, plan, work))


def _fits_in_memory(request: PredictRequest, plan: Plan, runner: Runner) -> bool:
    """Frames of one partition, whose caller wants only the rows, need no store."""
    is_flow = type(runner) is not Runner  # which shows each stage as a task
    is_plain = not (request.keeps_files or plan.worklist or is_flow)
    return is_plain and isinstance(request.data, Mapping) and plan.partitions == 1


def _stored_risks(run: Recording, plan: Plan, wanted: Wanted) -> pl.DataFrame:
    checked, refusal = check_delivery(run, plan, None)
    run.summary = replace(run.summary, outcomes=None)
    if checked.study and (shortlist := checked.study.shortlist):
        run.summary = replace(run.summary, as_of=shortlist.as_of.isoformat())
    if refusal:
        raise refusal
    model = Digested(plan.scorer.address, plan.scorer.folder)
    risks = serving.scoring(run.executor, plan, checked, model, wanted)
    return pl.read_parquet(risks.file(PREDICTIONS), glob=False, hive_partitioning=False)


def _predict(request: PredictRequest, plan: Plan, work: Folder, runner: Runner) -> Scores:
    model = plan.scorer
    logger.info("Using the model of run %s", model.about["run"])
    files, scores = ScoreFiles(request.to.resolve()), None
    on_failure = files.failed_rerun if files.hold_a_result() else files
    summary = replace(Summary.begin(model.about["run"], "predict", plan.config), model=model.about)
    run = Recording(summary, Executor(work, runner, workers=plan.config.execution.workers))

    def keep(summary: Summary) -> None:
        if not request.keeps_files:
            return
        rejects = run.executor.outputs.get("rejects")
        faulty = work.root / "store" / rejects / FAULTY_ROWS if rejects else None
        target, passed = (files, scores) if summary.status == "passed" else (on_failure, None)
        target.publish(summary, passed, faulty, work)
        run.summary = target.earlier() or summary

    with ending(run, keep, on_failure.report if request.keeps_files else None):
        columns = ("subject_id", "prediction_time")
        wanted = Wanted(columns, request.latest_only, request.embeddings)
        if _fits_in_memory(request, plan, runner):
            rows, checks = checked_risks(plan, wanted, work.workspace())
            run.summary = replace(run.summary, checks=checks)
        else:
            rows = _stored_risks(run, plan, wanted)
        validated("predictions", rows)
        rows = rows.sort("rank" if plan.worklist else "subject_id", maintain_order=True).select(
            pl.exclude("embedding"),
            pl.lit(f"{model.about['run']}-{model.address[-8:]}").alias("model"),
            pl.col("^embedding$"),
        )
        if request.keeps_files:
            scores = work.workspace() / files.scores.name
            _write_scores(rows, scores, model.address)
        run.summary = replace(run.summary, scored=len(rows))
    return Scores(rows, run.summary)
