"""The flows. Commands and deployments run the same ones. The UI makes forms of the parameters."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from prefect import Flow, flow
from prefect.runtime import deployment, flow_run
from pydantic import BeforeValidator, Field

from ehrpipe.commands import evaluate as evaluate_command
from ehrpipe.commands import predict as predict_command
from ehrpipe.commands import recalibrate as recalibrate_command
from ehrpipe.commands import train as train_command
from ehrpipe.commands.evaluate import PlannedEvaluation
from ehrpipe.commands.prepare import Command, run_pipeline
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.plan import Plan, make_plan
from ehrpipe.engine.request import Evaluating, Request, Scoring, asked_worklist, start_of
from ehrpipe.errors import UsageError
from ehrpipe.locations import as_data, shown
from ehrpipe.results import history
from ehrpipe.results.summary import Summary
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record

from .executors import runner_for
from .handoff import Patience, train_elsewhere
from .liveness import beating
from .passwords import hide_in_parameters, with_password
from .project import TRAIN_DEPLOYMENT, pin_name
from .reporting import name_run, reporting
from .tasks import TaskRunner

Data = Annotated[
    str,
    BeforeValidator(lambda data: os.fspath(data) if isinstance(data, os.PathLike) else data),
    Field(description="A path as the worker sees it, or a URL without its password."),
]
Out = Annotated[Path, Field(description="The output folder, as the worker sees it.")]
Preset = Annotated[str | None, Field(description="A layout's name. Detected if not given.")]
ConfigFile = Annotated[
    Path | None,
    BeforeValidator(lambda path: path or None),  # an unset variable in prefect.yaml becomes ""
    Field(description="Default: ehrpipe.yaml among the tables."),
]
Task = Annotated[str | None, Field(description="mortality, readmission or a task file.")]
Overrides = Annotated[tuple[str, ...], Field(description="Settings, each as key=value.")]
AcceptDrift = Annotated[bool, Field(description="Make this delivery the baseline for drift.")]
ScoreAnyway = Annotated[bool, Field(description="Score data unlike the model's.")]
Model = Annotated[Path, Field(description="A model's zip, or the output folder that holds it.")]
FromDate = Annotated[str | None, Field(description="Leave out landmarks before this YYYY-MM-DD.")]
Wait = Annotated[
    float | None, Field(ge=0, description="For the folder's lock. Default: output.wait_seconds.")
]

_PIN_MARGIN_SECONDS = 3600  # for clocks that differ, and a child that is slow to stop


def _waiting(wait_seconds: float | None, overrides: Sequence[str]) -> tuple[str, ...]:
    wait = [] if wait_seconds is None else [f"output.wait_seconds={wait_seconds}"]
    return (*wait, *overrides)


def _refuse_relative(**paths: object) -> None:
    """A worker starts each run in a folder that nobody chose."""
    for name, path in paths.items():
        if deployment.id and isinstance(path, Path) and not path.is_absolute():
            raise UsageError(f'{name}: "{path}" is relative. Give a deployment absolute paths.')


@dataclass
class Handover:
    """What a command has planned before its flow starts. Parameters are stored, so it is none."""

    plan: Plan
    scoring: predict_command.PlannedScoring | None = None
    scores: predict_command.Scores | None = None  # left here by the flow
    evaluation: PlannedEvaluation | None = None


_handover: ContextVar[Handover | None] = ContextVar("handover", default=None)


@contextmanager
def handing_over(
    plan: Plan, scoring: predict_command.PlannedScoring | None = None
) -> Iterator[Handover]:
    handover = Handover(plan, scoring)
    token = _handover.set(handover)
    try:
        yield handover
    finally:
        _handover.reset(token)


def _first_name() -> str:
    """Of the data, or else of the output folder. The task is added once it is known."""
    parameters = flow_run.parameters
    return Path(shown(parameters.get("data") or parameters["out"])).name


def _run_pipeline(
    command: Command, request: Request, out: Path, on_passed: Callable[[str], None] = lambda _: None
) -> Record:
    _refuse_relative(data=request.data, out=out, config=request.config)
    handover = _handover.get()
    plan = handover.plan if handover else make_plan(with_password(request))
    name_run(f"{_first_name()}, {plan.config.task.name}")
    with runner_for(plan, on_passed) as runner:
        return run_pipeline(command, plan, out, runner)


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
            return _run_pipeline(command, request, out)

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

        prepared = _run_pipeline("prepare", request, out, pin)
        fit_here = partial(train_command.fit_ahead, Folder.open(out), prepared, TaskRunner())
        patience = Patience(train_timeout_hours, worker_silence_minutes)
        train_elsewhere(train_deployment, out, prepared.id, patience, fit_here)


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
    handover = _handover.get()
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
    request = Request(
        as_data(data), preset, config, None, _waiting(wait_seconds, overrides), accept_drift
    )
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
) -> dict[str, Any]:
    """Rank the living who are still at risk, with the current model."""
    settings = _waiting(wait_seconds, overrides)
    request = Request(as_data(data), preset, config, None, settings, accept_drift)
    asked = asked_worklist(True, as_of, top, reasons, outcome, horizon)
    day = (asked and asked.as_of) or flow_run.scheduled_start_time
    return _score(request, Scoring(model, folder / f"{day:%Y-%m-%d}.csv", worklist=asked))


def _on_labelled_delivery(
    planned: Callable[[Request, Evaluating], AbstractContextManager[PlannedEvaluation]],
    act: Callable[[PlannedEvaluation, Runner], Summary],
    request: Request,
    asked: Evaluating,
) -> dict[str, Any]:
    _refuse_relative(data=request.data, model=asked.model, to=asked.to, config=request.config)
    handover = _handover.get()
    with ExitStack() as stack:
        job = (handover and handover.evaluation) or stack.enter_context(
            planned(with_password(request), asked)
        )
        name_run(f"{_first_name()}, {job.plan.config.task.name}")
        return act(job, stack.enter_context(runner_for(job.plan))).to_dict()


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
    settings = _waiting(wait_seconds, overrides)
    request = Request(as_data(data), preset, config, None, settings, accept_drift)
    with reporting():
        asked, command = Evaluating(model, out, start_of(from_date)), evaluate_command
        return _on_labelled_delivery(command.planned, command.evaluate, request, asked)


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
) -> dict[str, Any]:
    """Write a model that ranks as before, and has the rates of labelled tables."""
    settings = _waiting(wait_seconds, overrides)
    request = Request(as_data(data), preset, config, None, settings, accept_drift)
    with reporting():
        asked, command = Evaluating(model, to, start_of(from_date)), recalibrate_command
        return _on_labelled_delivery(command.planned, command.recalibrate, request, asked)


hide_in_parameters(validate, prepare, run, pipeline, score, worklist, evaluate, recalibrate)
