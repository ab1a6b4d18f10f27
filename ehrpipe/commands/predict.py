"""`predict`: new tables through a frozen model's mapping, vocabulary and gate, to scores."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl

from ehrpipe.commands.checking import check_delivery
from ehrpipe.commands.recording import Recording, ending
from ehrpipe.commands.score_files import ScoreFiles, write_scores
from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.engine.plan import Plan, Planned
from ehrpipe.engine.request import ModelRequest, PredictRequest
from ehrpipe.engine.scoring_plan import early_settings, plan_scoring
from ehrpipe.engine.stage import Digested
from ehrpipe.graphs import serving
from ehrpipe.registry.model_copy import ModelCopy, find_model, keep_from_clean, take_model
from ehrpipe.results.summary import Summary
from ehrpipe.stages.score import Wanted
from ehrpipe.stages.worklist import ranked_by
from ehrpipe.store.folder import FAULTY_ROWS, PREDICTIONS, Folder
from ehrpipe.store.scratch import hidden_folder
from ehrpipe.validation.contracts import validated

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scores:
    rows: pl.DataFrame
    summary: Summary


def work_folder(to: Path, request: ModelRequest, command: str) -> AbstractContextManager[Folder]:
    output = early_settings(request)[0]
    shared = bool(output.shared_with_group)
    return hidden_folder(to, command, shared=shared, wait_seconds=output.wait_seconds)


def plan_with_model(request: ModelRequest, work: Folder, folder: Path) -> tuple[Plan, ModelCopy]:
    """Copies the model into `folder`, so that no `train` or `clean` can change it under us."""
    named_run = early_settings(request)[1]
    model = take_model(find_model(request.model), named_run, folder)
    work.protect(folder)
    plan = plan_scoring(request, model.frozen)
    if named_run:
        keep_from_clean(model)
    return plan, model


@contextmanager
def planned(request: PredictRequest) -> Iterator[Planned[Scores]]:
    files = ScoreFiles(request.to.resolve())
    find_model(request.model)  # before any folder is made
    with work_folder(files.scores, request, "predict") as work:
        files.refuse_files_of_others()
        plan, model = plan_with_model(request, work, work.workspace())
        if request.worklist:
            ranked_by(request.worklist, plan.config.task)  # refuses names that the model lacks
            plan = replace(plan, worklist=replace(request.worklist, named_day=files.named_day))
        yield Planned(plan, partial(_predict, request, plan, work, model))


def _predict(
    request: PredictRequest, plan: Plan, work: Folder, copy: ModelCopy, runner: Runner
) -> Scores:
    model = copy.about
    assert plan.model
    runner.refuse_unusable(plan.config.execution)
    logger.info("Using the model of run %s", model["run"])
    files, scores = ScoreFiles(request.to.resolve()), None
    on_failure = files.failed_rerun if files.hold_a_result() else files
    summary = replace(Summary.begin(model["run"], "predict", plan.config), model=model)
    run = Recording(summary, Executor(work, runner, workers=plan.config.execution.workers))

    def publish(summary: Summary) -> None:
        if not request.keeps_files:
            return
        rejects = run.executor.outputs.get("rejects")
        faulty = work.root / "store" / rejects / FAULTY_ROWS if rejects else None
        target, passed = (files, scores) if summary.status == "passed" else (on_failure, None)
        target.publish(summary, passed, faulty, work.file_mode)
        run.summary = target.earlier() or summary

    with ending(run, publish, on_failure.report if request.keeps_files else None):
        checked, refusal = check_delivery(run, plan, None)
        run.summary = replace(run.summary, outcomes=None)
        if checked.outputs and (shortlist := checked.outputs.shortlist):
            run.summary = replace(run.summary, as_of=shortlist.as_of.isoformat())
        if refusal:
            raise refusal
        columns = ("subject_id", "prediction_time")
        wanted = Wanted(columns, request.latest_only, request.embeddings)
        predictor = Digested(copy.address, plan.model.folder)
        risks = serving.scoring(run.executor, plan, checked, predictor, wanted)
        rows = pl.read_parquet(risks.file(PREDICTIONS), glob=False, hive_partitioning=False)
        validated("predictions", rows)
        rows = rows.sort("rank" if plan.worklist else "subject_id", maintain_order=True).select(
            pl.exclude("embedding"),
            pl.lit(f"{model['run']}-{copy.address[-8:]}").alias("model"),
            pl.col("^embedding$"),
        )
        scores = work.workspace() / files.scores.name
        write_scores(rows, scores, copy.address)
        run.summary = replace(run.summary, scored=len(rows))
    return Scores(rows, run.summary)
