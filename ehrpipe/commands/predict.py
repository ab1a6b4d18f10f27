"""`predict`: new tables through a frozen model's mapping, vocabulary and gate, to scores."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import polars as pl

from ehrpipe.cohort.worklist import ranked_by
from ehrpipe.commands.checking import check_delivery
from ehrpipe.commands.recording import Recording, ending
from ehrpipe.commands.score_files import ScoreFiles
from ehrpipe.destinations.files import write_file
from ehrpipe.destinations.urls import check_destination, write_to
from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.engine.plan import Plan, Planned
from ehrpipe.engine.request import ModelRequest, PredictRequest
from ehrpipe.engine.scoring_plan import early_settings, plan_scoring
from ehrpipe.errors import UsageError
from ehrpipe.graphs import serving
from ehrpipe.graphs.memory import checked_risks
from ehrpipe.locations import as_parameter, shown
from ehrpipe.model.predictions import Wanted
from ehrpipe.registry.issued import keep_issued, model_name
from ehrpipe.registry.model_copy import find_model, keep_from_clean, take_model
from ehrpipe.results.summary import Summary
from ehrpipe.schemas.contracts import validated
from ehrpipe.store.folder import FAULTY_ROWS, Folder, hidden_folder, temporary_name
from ehrpipe.store.issues import Kind
from ehrpipe.store.stage_frames import read_frame

logger = logging.getLogger(__name__)

_DELIVERED = "delivered"  # the folder for the reports on scores that go to a URL
_TIME = pl.col("prediction_time")


@dataclass(frozen=True)
class Scores:
    rows: pl.DataFrame
    summary: Summary


def files_of(request: PredictRequest) -> ScoreFiles:
    """Those of a table or an object lie in the model's folder or beside its zip, or else here."""
    if not isinstance(request.to, str):
        return ScoreFiles((request.to or temporary_name().with_suffix(".parquet")).resolve())
    url = shown(request.to)
    table = re.search(r"[?&]table=([^&]*)", url)
    words = re.findall(r"\w+", table[1] if table else Path(url.partition("?")[0]).stem)
    name = f"{'-'.join(words)[:60]}_x{hashlib.sha256(url.encode()).hexdigest()[:7]}.parquet"
    home = request.model.parent if request.model.is_file() else request.model
    home = home if os.access(home, os.W_OK) else Path()
    return ScoreFiles((home / _DELIVERED / name).resolve(), are_elsewhere=True)


@contextmanager
def work_folder(to: Path, request: ModelRequest, command: str) -> Iterator[Folder]:
    """A `forget` in the model's folder waits until it is left."""
    home, output = find_model(request.model), early_settings(request)[0]
    shared = bool(output.shared_with_group)
    with (
        home.scoring() if isinstance(home, Folder) else nullcontext(),
        hidden_folder(to, command, shared=shared, wait_seconds=output.wait_seconds) as work,
    ):
        yield work


def plan_with_model(request: ModelRequest, work: Folder, folder: Path) -> Plan:
    """Copies the model into `folder`, so that no `train` or `clean` can change it under us."""
    if request.opened:  # a `Model` has its own copy, whose members stay built between calls
        return plan_scoring(request, request.opened)
    named_run = early_settings(request)[1]
    model = take_model(find_model(request.model), named_run, folder, request.task)
    work.protect(folder)
    plan = plan_scoring(request, model)
    if named_run:
        keep_from_clean(model)
    return plan


def addressed(plan: Plan, request: PredictRequest) -> Plan:
    """For this request's list or scores. Refuses, before any work, a place that it may not fill."""
    files, asked = files_of(request), request.worklist
    files.refuse_files_of_others()
    if isinstance(request.to, str):
        check_destination(request.to, plan.config.source.timeout_minutes)
    earlier = files.earlier() if request.subject else None
    if earlier and (earlier.subjects or 0) > 1 and (files.are_elsewhere or files.hold_a_result()):
        raise UsageError(
            f"--to {shown(request.to)}: one subject's risks would replace those of all. "
            "Choose another name, or leave out --to."
        )
    if asked:
        ranked_by(asked, plan.config.task)  # refuses names that the model lacks
        asked = replace(asked, named_day=files.named_day)
    return replace(plan, request=request, worklist=asked)


@contextmanager
def planned(request: PredictRequest) -> Iterator[Planned[Scores]]:
    with work_folder(files_of(request).scores, request, "predict") as work:
        plan = addressed(plan_with_model(request, work, work.workspace()), request)
        yield Planned(plan, lambda runner: deliver(begin(plan, work, runner), request, plan))


def begin(plan: Plan, work: Folder, runner: Runner) -> Recording:
    about = plan.scorer.about
    logger.info("Using the model of run %s", about["run"])
    summary = replace(Summary.begin(about["run"], "predict", plan.config), model=about)
    return Recording(summary, Executor(work, runner, workers=plan.config.execution.workers))


def _fits_in_memory(request: PredictRequest, plan: Plan, runner: Runner) -> bool:
    """Frames of one partition or one subject need no store, if only the rows are wanted."""
    is_flow = type(runner) is not Runner  # which shows each stage as a task
    is_plain = not (request.to or plan.worklist or is_flow)
    is_small = isinstance(request.data, Mapping) or plan.is_one_subject
    return is_plain and is_small and plan.partitions == 1


def _stored_risks(
    run: Recording, plan: Plan, wanted: Wanted
) -> tuple[pl.DataFrame, pl.DataFrame | None]:
    """The rows to deliver. With a worklist, also every risk from which it was chosen."""
    checked, refusal = check_delivery(run, plan, None)
    run.summary = replace(run.summary, outcomes=None)
    if checked.study and (shortlist := checked.study.shortlist):
        run.summary = replace(run.summary, as_of=shortlist.as_of.isoformat())
    if refusal:
        raise refusal
    risks, listed = serving.scoring(run.executor, plan, checked, wanted)
    scored = read_frame(risks, "predictions")
    return (read_frame(listed, "predictions"), scored) if listed else (scored, None)


def as_delivered(rows: pl.DataFrame, plan: Plan) -> pl.DataFrame:
    validated("predictions", rows)
    return rows.sort("rank" if plan.worklist else "subject_id", maintain_order=True).select(
        pl.exclude("embedding"),
        pl.lit(model_name(plan.scorer)).alias("model"),
        pl.col("^embedding$"),
    )


def _kind(request: PredictRequest, plan: Plan) -> Kind:
    if request.worklist:
        return "worklist"
    if request.subject or plan.is_one_subject:
        return "subject"
    return "latest" if request.latest_only else "scores"


def deliver(
    run: Recording, request: PredictRequest, plan: Plan, until: datetime | None = None
) -> Scores:
    """Leaves out landmarks after `until`. Whatever leaves has been kept first."""
    model, to, work = plan.scorer, request.to, run.executor.out
    files, written = files_of(request), None
    on_failure = files.failed_rerun if files.hold_a_result() else files

    def publish(summary: Summary) -> None:
        if to is None:
            return
        rejects = run.executor.outputs.get("rejects")
        faulty = work.root / "store" / rejects / FAULTY_ROWS if rejects else None
        target, scores = (files, written) if summary.status == "passed" else (on_failure, None)
        target.publish(summary, scores, faulty, work)
        run.summary = target.earlier() or summary

    with ending(run, publish, on_failure.report if to else None):
        columns, scored = ("subject_id", "prediction_time"), None
        wanted = Wanted(columns, request.latest_only and not until, request.embeddings)
        if _fits_in_memory(request, plan, run.executor.runner):
            rows, steps = checked_risks(plan, wanted, work.workspace())
            run.summary = replace(run.summary, checks=steps.checks, files=steps.digests)
        else:
            rows, scored = _stored_risks(run, plan, wanted)
        if until:
            rows = rows.filter(_TIME.le(until))
            if request.latest_only:
                rows = rows.filter(_TIME.eq(_TIME.max().over("subject_id")))
        rows = as_delivered(rows, plan)
        run.summary = replace(run.summary, scored=len(rows))
        if isinstance(to, Path):
            written = work.workspace() / files.scores.name
            write_file(rows, written, model.address)

        facts = replace(run.summary, as_of=until.isoformat()) if until else run.summary
        kind, place = _kind(request, plan), as_parameter(to) if to else None
        keep_issued(model, facts, plan.config.output, rows, kind, scored=scored, to=place)
        if isinstance(to, str):
            files.publish(run.ended_as("unfinished"), None, None, work)  # which a kill leaves
            write_to(to, rows, model.address, plan.config.source.timeout_minutes)
    return Scores(rows, run.summary)
