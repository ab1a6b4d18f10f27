"""The flows. Commands and deployments run the same ones.

Each flow spells out its parameters, even where they repeat, as Prefect makes its forms from them.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from prefect import Flow, flow
from prefect.runtime import deployment, flow_run
from pydantic import Field

from ehrpipe.commands import evaluate as evaluate_command
from ehrpipe.commands import predict as predict_command
from ehrpipe.commands import recalibrate as recalibrate_command
from ehrpipe.commands import train as train_command
from ehrpipe.commands.evaluate import PlannedEvaluation
from ehrpipe.commands.monitor import Limits, days_overdue, find_breaches, watched
from ehrpipe.commands.prepare import Command, run_pipeline
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Evaluating, Request, Scoring, Worklist, asked_worklist, start_of
from ehrpipe.engine.scoring_plan import early_settings, scoring_layers
from ehrpipe.errors import DataError, UsageError
from ehrpipe.locations import as_data, shown
from ehrpipe.registry import history
from ehrpipe.report.performance import not_in_use
from ehrpipe.results.run import Run
from ehrpipe.results.summary import Summary
from ehrpipe.store import records
from ehrpipe.store.folder import REPORT, Folder
from ehrpipe.store.records import Record

from .executors import runner_for
from .handoff import Patience, train_elsewhere
from .liveness import beating
from .parameters import (
    AcceptDrift,
    ConfigFile,
    Data,
    FromDate,
    Model,
    Out,
    Overrides,
    Preset,
    ScoreAnyway,
    Task,
    Wait,
)
from .passwords import hide_in_parameters, with_password
from .planned import current_handover
from .project import TRAIN_DEPLOYMENT, pin_name
from .reporting import name_run, reporting
from .tasks import TaskRunner

logger = logging.getLogger(__name__)

_PIN_MARGIN_SECONDS = 3600  # for clocks that differ, and a child that is slow to stop


def _waiting(wait_seconds: float | None, overrides: Sequence[str]) -> tuple[str, ...]:
    wait = [] if wait_seconds is None else [f"output.wait_seconds={wait_seconds}"]
    return (*wait, *overrides)


def _request_for_model(
    data: str,
    preset: str | None,
    config: Path | None,
    overrides: Sequence[str],
    wait_seconds: float | None,
    accept_drift: bool,
) -> Request:
    """For a delivery that a frozen model is to score. The model brings its own task."""
    settings = _waiting(wait_seconds, overrides)
    return Request(as_data(data), preset, config, None, settings, accept_drift)


def _refuse_relative(**paths: object) -> None:
    """A worker starts each run in a folder that nobody chose."""
    for name, path in paths.items():
        if deployment.id and isinstance(path, Path) and not path.is_absolute():
            raise UsageError(f'{name}: "{path}" is relative. Give a deployment absolute paths.')


def _first_name() -> str:
    """Of the data, or else of the output folder. The task is added once it is known."""
    parameters = flow_run.parameters
    return Path(shown(parameters.get("data") or parameters["out"])).name


def _run_pipeline(
    command: Command, request: Request, out: Path, on_passed: Callable[[str], None] = lambda _: None
) -> tuple[Record, TaskRunner]:
    _refuse_relative(data=request.data, out=out, config=request.config)
    handover = current_handover.get()
    plan = handover.plan if handover else make_plan(with_password(request))
    name_run(f"{_first_name()}, {plan.config.task.name}")
    with runner_for(plan, on_passed) as runner:
        return run_pipeline(command, plan, out, runner), runner


def _processing_flow(command: Command, description: str) -> Flow[..., Record]:
    @flow(
        name=f"ehrpipe-{command}",
        description=description,
        flow_run_name=_first_name,
        persist_result=False,
    )
    def on_delivery(
        data: Data,
        out: Out,
        preset: Preset = None,
        config: ConfigFile = None,
        task: Task = None,
        overrides: Overrides = (),
        accept_drift: AcceptDrift = False,
        data_docs: Annotated[bool, Field(description="Also build the Data Docs.")] = False,
        wait_seconds: Wait = None,
    ) -> Record:
        settings = _waiting(wait_seconds, overrides)
        request = Request(as_data(data), preset, config, task, settings, accept_drift, data_docs)
        with reporting():
            return _run_pipeline(command, request, out)[0]

    return on_delivery


validate = _processing_flow("validate", "Check a delivery and write the report.")
prepare = _processing_flow("prepare", "Validate, then write shards and labels.")
run = _processing_flow("run", "Validate, prepare, train and evaluate, in one process.")


@flow(name="ehrpipe-pipeline", flow_run_name=_first_name, persist_result=False)
def pipeline(
    data: Data,
    out: Out,
    preset: Preset = None,
    config: ConfigFile = None,
    task: Task = None,
    overrides: Overrides = (),
    accept_drift: AcceptDrift = False,
    wait_seconds: Wait = None,
    train_deployment: Annotated[str, Field(description="As FLOW/NAME.")] = TRAIN_DEPLOYMENT,
    train_timeout_hours: Annotated[float, Field(gt=0, description="Queueing included.")] = 48,
    worker_silence_minutes: Annotated[
        float, Field(gt=0, description="After which the GPU worker is taken for dead.")
    ] = 5,
) -> None:
    """Prepare here. Then the GPU pool trains BEHRT, while the other models are fitted here."""
    request = Request(
        as_data(data), preset, config, task, _waiting(wait_seconds, overrides), accept_drift
    )
    with reporting(), ExitStack() as pins:

        def pin(run_id: str) -> None:
            """Under the lock, so that no `clean` comes between. It lapses if this process dies."""
            folder, name = Folder.open(out), pin_name(flow_run.id)
            records.pin(folder, name, run_id, train_timeout_hours * 3600 + _PIN_MARGIN_SECONDS)
            pins.callback(records.unpin, folder, name)

        prepared, runner = _run_pipeline("prepare", request, out, pin)
        fit_here = partial(train_command.fit_ahead, Folder.open(out), prepared, runner.continued())
        patience = Patience(train_timeout_hours, worker_silence_minutes)
        train_elsewhere(train_deployment, out, prepared.id, patience, fit_here)
        trained = history.latest_trained(Folder.open(out))
        if kept_out := trained and not_in_use(history.summary_of(trained)):
            logger.warning("warning: %s", kept_out)


@flow(name="ehrpipe-train", flow_run_name=_first_name, persist_result=False)
def train(
    out: Out,
    run: Annotated[str | None, Field(description="A prepared run. Default: the latest.")] = None,
    overrides: Overrides = (),
    wait_seconds: Wait = None,
) -> Record:
    """Train and evaluate on a prepared folder."""
    with reporting():
        _refuse_relative(out=out)
        prepared = history.latest_passed(Folder.open(out), "shards", run)
        name_run(f"{_first_name()} run {prepared.id}, {history.config_of(prepared).task.name}")
        with beating(Folder.open(out), flow_run.id):
            return train_command.train(out, _waiting(wait_seconds, overrides), run, TaskRunner())


def _score(request: Request, asked: Scoring) -> dict[str, Any]:
    handover = current_handover.get()
    with reporting(), ExitStack() as stack:
        _refuse_relative(data=request.data, model=asked.model, to=asked.to, config=request.config)
        job = (handover and handover.scoring) or stack.enter_context(
            predict_command.planned(with_password(request), asked)
        )
        name_run(f"{_first_name()}, {job.plan.config.task.name}")
        scores = predict_command.predict(job, stack.enter_context(runner_for(job.plan)))
        if handover:
            handover.scores = scores
        return scores.summary.to_dict()


@flow(name="ehrpipe-score", flow_run_name=_first_name, persist_result=False)
def score(
    data: Data,
    model: Model,
    to: Annotated[Path, Field(description="The .parquet or .csv file to write.")],
    latest_only: Annotated[bool, Field(description="Only each subject's last landmark.")] = False,
    embeddings: Annotated[bool, Field(description="Add the visit embeddings.")] = False,
    preset: Preset = None,
    config: ConfigFile = None,
    overrides: Overrides = (),
    wait_seconds: Wait = None,
    accept_drift: ScoreAnyway = False,
) -> dict[str, Any]:
    """Score tables with the current model, or with that of the run named by scoring.model."""
    request = _request_for_model(data, preset, config, overrides, wait_seconds, accept_drift)
    return _score(request, Scoring(model, to, latest_only, embeddings))


@flow(name="ehrpipe-worklist", flow_run_name=_first_name, persist_result=False)
def worklist(
    data: Data,
    model: Model,
    folder: Annotated[Path, Field(description="Where each day's list is kept, as DATE.csv.")],
    as_of: Annotated[str | None, Field(description="Default: the end of the data.")] = None,
    top: Annotated[int | None, Field(ge=1, description="List only so many subjects.")] = None,
    reasons: Annotated[int, Field(ge=0, description="For each subject.")] = 3,
    outcome: Annotated[str | None, Field(description="To rank by. Default: the first.")] = None,
    horizon: Annotated[int | None, Field(description="Days. Default: the longest.")] = None,
    preset: Preset = None,
    config: ConfigFile = None,
    overrides: Overrides = (),
    accept_drift: ScoreAnyway = False,
    wait_seconds: Wait = None,
    max_age_days: Annotated[
        int, Field(ge=0, description="Fail if the data ends longer before the list's day.")
    ] = Worklist.max_age_days,
) -> dict[str, Any]:
    """Rank the living who are still at risk, with the current model."""
    request = _request_for_model(data, preset, config, overrides, wait_seconds, accept_drift)
    asked = asked_worklist(True, as_of, top, reasons, outcome, horizon)
    assert asked
    asked = replace(asked, max_age_days=max_age_days)
    day = asked.as_of or flow_run.scheduled_start_time
    return _score(request, Scoring(model, folder / f"{day:%Y-%m-%d}.csv", worklist=asked))


def _on_labelled_delivery(
    planned: Callable[[Request, Evaluating], AbstractContextManager[PlannedEvaluation]],
    act: Callable[[PlannedEvaluation, Runner], Summary],
    request: Request,
    asked: Evaluating,
) -> dict[str, Any]:
    _refuse_relative(data=request.data, model=asked.model, to=asked.to, config=request.config)
    handover = current_handover.get()
    with ExitStack() as stack:
        job = (handover and handover.evaluation) or stack.enter_context(
            planned(with_password(request), asked)
        )
        name_run(f"{_first_name()}, {job.plan.config.task.name}")
        return act(job, stack.enter_context(runner_for(job.plan))).to_dict()


_evaluate = partial(_on_labelled_delivery, evaluate_command.planned, evaluate_command.evaluate)
_recalibrate = partial(
    _on_labelled_delivery, recalibrate_command.planned, recalibrate_command.recalibrate
)


@flow(name="ehrpipe-evaluate", flow_run_name=_first_name, persist_result=False)
def evaluate(
    data: Data,
    model: Model,
    out: Out,
    from_date: FromDate = None,
    preset: Preset = None,
    config: ConfigFile = None,
    overrides: Overrides = (),
    wait_seconds: Wait = None,
    accept_drift: ScoreAnyway = False,
) -> dict[str, Any]:
    """Hold a trained model's risks against the outcomes of labelled tables."""
    request = _request_for_model(data, preset, config, overrides, wait_seconds, accept_drift)
    with reporting():
        return _evaluate(request, Evaluating(model, out, start_of(from_date)))


@flow(name="ehrpipe-recalibrate", flow_run_name=_first_name, persist_result=False)
def recalibrate(
    data: Data,
    model: Model,
    to: Annotated[Path, Field(description="The .zip file to write.")],
    from_date: FromDate = None,
    preset: Preset = None,
    config: ConfigFile = None,
    overrides: Overrides = (),
    wait_seconds: Wait = None,
    accept_drift: ScoreAnyway = False,
    allow_rare: Annotated[bool, Field(description="Also if entries rest on few subjects.")] = False,
) -> dict[str, Any]:
    """Write a model that ranks as before, and has the rates of labelled tables."""
    request = _request_for_model(data, preset, config, overrides, wait_seconds, accept_drift)
    with reporting():
        return _recalibrate(request, Evaluating(model, to, start_of(from_date), allow_rare))


@flow(name="ehrpipe-monitor", flow_run_name=_first_name, persist_result=False)
def monitor(
    data: Data,
    model: Model,
    out: Out,
    from_date: Annotated[str | None, Field(description="Default: after its training data.")] = None,
    min_auc: Annotated[float, Field(description="The lowest AUC that is accepted.")] = 0.5,
    max_auc_drop: Annotated[float, Field(description="From its AUC on held_out.")] = 0.05,
    min_observed_expected: Annotated[float, Field(description="Lower limit of the ratio.")] = 0.75,
    max_observed_expected: Annotated[float, Field(description="Upper limit of the ratio.")] = 1.33,
    min_events: Annotated[int, Field(description="Observed or expected, to judge by.")] = 50,
    preset: Preset = None,
    config: ConfigFile = None,
    overrides: Overrides = (),
    wait_seconds: Wait = None,
    accept_drift: ScoreAnyway = False,
    max_unjudged_days: Annotated[int, Field(description="Beyond the shortest horizon.")] = 90,
) -> dict[str, Any]:
    """Evaluate the current model on landmarks since its training, and fail if it has decayed."""
    # Soon after a training there may be no such landmark or outcome yet, and that is no fault.
    too_early = "validation.thresholds={cohort_not_empty: {fail: 1}, outcome_found: {fail: 1}}"
    overrides = (too_early, *overrides)
    request = _request_for_model(data, preset, config, overrides, wait_seconds, accept_drift)
    limits = Limits(min_auc, max_auc_drop, min_observed_expected, max_observed_expected, min_events)
    with reporting():
        _refuse_relative(model=model)
        trained = watched(model, early_settings(scoring_layers(with_password(request)))[1])
        summary = _evaluate(request, Evaluating(model, out, start_of(from_date) or trained.since))
        evaluation = Run(out, summary["run"])
        judged, breaches = find_breaches(evaluation, trained.metrics, limits)
        if (days := days_overdue(out, evaluation, is_judged=bool(judged))) > max_unjudged_days:
            raise DataError(
                f"The model has not been judged for {days:,} days beyond its shortest horizon, as "
                f"it has fewer than {min_events} outcomes since its training. Check that the "
                "delivery is refreshed and holds outcomes. Otherwise retrain less often, lower "
                "min_events or raise max_unjudged_days."
            )
        if breaches:
            remedy = f"Retrain or recalibrate it. Report: {out / REPORT}"
            raise DataError("\n".join(["The model is outside its limits.", *breaches, remedy]))
        if not judged:
            logger.warning(
                "Fewer than %d outcomes so far, so the model was not judged.", min_events
            )
        return summary


hide_in_parameters(
    monitor, validate, prepare, run, pipeline, score, worklist, evaluate, recalibrate
)
