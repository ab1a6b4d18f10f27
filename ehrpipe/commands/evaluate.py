"""`evaluate`: a frozen model on labelled tables. It is `predict` with outcomes, kept as a run."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

import polars as pl

from ehrpipe.commands.checking import check_delivery
from ehrpipe.commands.predict import plan_with_model
from ehrpipe.commands.recording import Recording, recording
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.plan import Plan, Planned
from ehrpipe.engine.request import EvaluateRequest, LabelledRequest
from ehrpipe.engine.scoring_plan import early_settings
from ehrpipe.engine.stage import Digested
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.facts import Evaluated
from ehrpipe.graphs import serving
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry.model_copy import find_model
from ehrpipe.registry.unseen import learnt_subjects
from ehrpipe.results.summary import Summary
from ehrpipe.results.wording import describe_overlap
from ehrpipe.store import records
from ehrpipe.store.folder import MARKER, Folder

logger = logging.getLogger(__name__)

_MODEL_COPY = ".ehrpipe-model"  # a name that no user's folder has, since it is removed


def _refuse_folder_of_training(root: Path) -> None:
    """Its latest delivery would become this one, in which there is nothing to train on."""
    if not (root / MARKER).is_file():
        return
    runs = records.newest_first(Folder.open(root), skip_damaged=True)
    if other := next((run for run in runs if run.summary["command"] != "evaluate"), None):
        raise UsageError(
            f"--out {root}: holds a run of `ehrpipe {other.summary['command']}`. "
            "Give the evaluation a folder of its own."
        )


@contextmanager
def planned_in(out: Folder, request: LabelledRequest) -> Iterator[Plan]:
    """Inside the folder's lock."""
    # Always the same place, since a crosswalk's path is part of a stage's key.
    shutil.rmtree(out.root / "work" / _MODEL_COPY, ignore_errors=True)
    folder = out.subfolder("work", _MODEL_COPY)
    try:
        yield plan_with_model(request, out, folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def planned(request: EvaluateRequest) -> Iterator[Planned[Summary]]:
    find_model(request.model)  # before any folder is made
    output = early_settings(request)[0]
    _refuse_folder_of_training(request.out)
    out = Folder.create(request.out, shared=output.shared_with_group)
    with out.locked("evaluate", output.wait_seconds), planned_in(out, request) as plan:
        yield Planned(plan, partial(_evaluate, request, plan, out))


def _learnt_subjects(model: Scorer) -> Digested[pl.DataFrame] | None:
    try:
        return learnt_subjects(*model.origin) if model.origin else None
    except (DamagedOutputError, FileNotFoundError):  # cleaned away meanwhile, or a partial copy
        return None


def _describe(plan: Plan, seen: int | None, total: int) -> Evaluated:
    warnings = describe_overlap(seen, total, borrowed=plan.scorer.about["from_another_model"])
    start = plan.from_date.isoformat() if plan.from_date and plan.from_date > datetime.min else None
    return {"from": start, "learnt_from": seen, "warnings": warnings}


def scored_with_outcomes(run: Recording, plan: Plan) -> serving.Labelled:
    """Checks the delivery against the model's training data, and scores every landmark."""
    model = plan.scorer
    logger.info("Using the model of run %s", model.about["run"])
    checked, refusal = check_delivery(run, plan, None)
    if refusal:
        raise refusal
    labelled = serving.scoring_with_outcomes(run.executor, plan, checked, _learnt_subjects(model))
    run.summary = replace(
        run.summary,
        model=model.about | {"folder": f"store/{labelled.model.address}", "promotion": None},
        evaluated=_describe(plan, labelled.learnt_from, run.summary.landmarks or 0),
    )
    return labelled


def _evaluate(request: EvaluateRequest, plan: Plan, out: Folder, runner: Runner) -> Summary:
    with recording(out, "evaluate", plan.config, runner, request.out) as run:
        labelled = scored_with_outcomes(run, plan)
        metrics = serving.evaluating(run.executor, plan, labelled, run.record())
        run.summary = replace(run.summary, metrics=metrics)
    return run.summary
