"""`evaluate`: a frozen model on labelled tables. It is `predict` with outcomes, kept as a run."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.commands.checking import check_delivery
from ehrpipe.commands.recording import Recording, recording
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.plan import Plan
from ehrpipe.engine.request import Evaluating, Request
from ehrpipe.engine.scoring_plan import (
    early_settings,
    plan_scoring,
    scoring_layers,
    states_follow_up,
)
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.results import history
from ehrpipe.results.learnt import learnt_from
from ehrpipe.results.model_copy import ModelCopy, find_model, keep_from_clean, take_model
from ehrpipe.results.summary import Summary
from ehrpipe.stages import graph
from ehrpipe.store import records
from ehrpipe.store.folder import MARKER, Folder
from ehrpipe.store.frames import read_frame, verified_frame

logger = logging.getLogger(__name__)

_LANDMARK = ["subject_id", "prediction_time"]
_MODEL_COPY = ".ehrpipe-model"  # a name that no user's folder has, since it is removed
_PERSON = ["subject_id", "birth"]


@dataclass(frozen=True)
class PlannedEvaluation:
    plan: Plan
    asked: Evaluating
    out: Folder  # locked
    model: ModelCopy
    follow_up_is_stated: bool  # for this delivery, and not just by the model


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
def planned_in(out: Folder, request: Request, asked: Evaluating) -> Iterator[PlannedEvaluation]:
    """Inside the folder's lock."""
    layers = scoring_layers(request, with_outcomes=True)
    named_run = early_settings(layers)[1]
    # Always the same place, since a crosswalk's path is part of a stage's key.
    shutil.rmtree(out.root / "work" / _MODEL_COPY, ignore_errors=True)
    folder = out.subfolder("work", _MODEL_COPY)
    try:
        model = take_model(find_model(asked.model), named_run, folder)
        out.protect(folder)
        plan = plan_scoring(request, layers, model.frozen, asked.since or datetime.min)
        if named_run:
            keep_from_clean(model)
        yield PlannedEvaluation(plan, asked, out, model, states_follow_up(plan, layers))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def planned(request: Request, asked: Evaluating) -> Iterator[PlannedEvaluation]:
    find_model(asked.model)
    output = early_settings(scoring_layers(request, with_outcomes=True))[0]
    _refuse_folder_of_training(asked.to)
    out = Folder.create(asked.to, shared=output.shared_with_group)
    with out.locked("evaluate", output.wait_seconds), planned_in(out, request, asked) as job:
        yield job


def _overlap(model: ModelCopy, checked: graph.Validation) -> tuple[int | None, int]:
    """How many of these landmarks the model learnt from, or None if that is unknown, and how many
    others are of the same subjects and years, and so share their history and outcomes.

    Two sites may use the same IDs, so the landmark's time or the subject's birth must match too.
    """
    if model.origin is None:
        return None, 0
    assert checked.outputs
    out, record = model.origin
    try:
        learnt = learnt_from(out, record)
        ingested = history.trainer_of(out, record).entries(out, "ingest")
        people = pl.concat(verified_frame(entry, "subjects").select(_PERSON) for entry in ingested)
    except (DamagedOutputError, FileNotFoundError):  # cleaned away meanwhile, or a partial copy
        return None, 0
    ours = pl.concat(
        read_frame(part.labels, "labels", *_LANDMARK).join(
            read_frame(part.records, "subjects", *_PERSON), "subject_id"
        )
        for part in checked.outputs.partitions
    )
    others = ours.join(pl.DataFrame(learnt.landmarks), _LANDMARK, "anti")
    # After its training data, a known subject's landmark is what the model was made for.
    related = others.join(people, _PERSON, "semi").filter(
        pl.col("prediction_time") <= learnt.last_landmark
    )
    includes = learnt.includes(*(related[name].to_arrow() for name in _LANDMARK))
    return len(ours) - len(others), int(includes.sum())


def _describe(job: PlannedEvaluation, checked: graph.Validation, total: int) -> dict[str, Any]:
    (seen, related), since, warnings = _overlap(job.model, checked), job.asked.since, []
    if seen or related:
        hides_counts = job.plan.config.report.min_count > 1  # the report shows this as it is
        some = "some of these" if hides_counts else f"{seen or related:,} of these {total:,}"
        warnings.append(
            f"The model learnt from {'' if seen else 'the subjects of '}{some} landmarks, so the "
            "figures are too good. Use other subjects, or give --from a date after its training "
            "data."
        )
    elif seen is None or job.model.about["from_another_model"]:
        why = "It began as another model" if seen == 0 else "The model comes with no list of IDs"
        warnings.append(
            f"{why}, so ehrpipe cannot tell whether it learnt from any of these landmarks. "
            "If it did, the figures are too good."
        )
    ends = job.plan.config.source.follow_up_ends
    last_day = ends.at if ends.rule == "date" else ends.until
    if last_day and not job.follow_up_is_stated:
        warnings.append(
            f"Follow-up is taken to end on {last_day}, as in the training data. If this "
            "delivery's outcomes are known until another day, set source.follow_up_ends."
        )
    return {"from": since and since.isoformat(), "learnt_from": seen, "warnings": warnings}


def scored_with_outcomes(run: Recording, job: PlannedEvaluation) -> graph.Labelled:
    """Checks the delivery against the model's training data, and scores every landmark."""
    model, plan = job.model, job.plan
    run.executor.runner.refuse_unusable(plan.config.execution)
    logger.info("Using the model of run %s", model.about["run"])
    checked, refusal = check_delivery(run, plan, None)
    if refusal:
        raise refusal
    labelled = graph.scoring_with_outcomes(run.executor, plan, checked)
    run.summary = replace(
        run.summary,
        model=model.about | {"folder": f"store/{labelled.model.address}", "promotion": None},
        evaluated=_describe(job, checked, run.summary.landmarks or 0),
    )
    return labelled


def evaluate(job: PlannedEvaluation, runner: Runner) -> Summary:
    with recording(job.out, "evaluate", job.plan.config, runner, job.asked.to) as run:
        metrics = graph.evaluating(run.executor, job.plan, scored_with_outcomes(run, job))
        run.summary = replace(run.summary, metrics=metrics)
    return run.summary
