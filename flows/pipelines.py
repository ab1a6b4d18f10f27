"""A flow for each request. Its parameters are the request's options, and `wait_seconds`."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

from prefect import Flow
from prefect.runtime import deployment, flow_run
from pydantic import BeforeValidator, Field

from ehrpipe.commands import evaluate as evaluate_command
from ehrpipe.commands import monitor as monitor_command
from ehrpipe.commands import night as night_command
from ehrpipe.commands import predict as predict_command
from ehrpipe.commands import prepare as prepare_command
from ehrpipe.commands import pretrain as pretrain_command
from ehrpipe.commands import recalibrate as recalibrate_command
from ehrpipe.commands import train as train_command
from ehrpipe.commands.night import Failures, NightRequest
from ehrpipe.commands.retrying import retried
from ehrpipe.engine.plan import Plan, Planned, configured_task
from ehrpipe.engine.request import (
    Declared,
    EvaluateRequest,
    Limits,
    ModelRequest,
    MonitorRequest,
    Option,
    PredictRequest,
    PrepareRequest,
    RecalibrateRequest,
    RunRequest,
    TrainRequest,
    ValidateRequest,
    Worklist,
    as_destination,
    length_in_days,
    options_of,
    with_options,
)
from ehrpipe.engine.scoring_plan import early_settings
from ehrpipe.errors import UsageError
from ehrpipe.locations import HIDDEN, Data, as_data, as_parameter, is_url, shown
from ehrpipe.registry import history
from ehrpipe.registry.model_copy import find_model
from ehrpipe.report.performance import not_in_use
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record

from .handoff import Handoff, beating, train_elsewhere
from .project import URL_VARIABLES, pin_name
from .serve import require_extras
from .tasks import TaskRunner, name_run, reporting

logger = logging.getLogger(__name__)

Asked = TypeVar("Asked", bound=ModelRequest)
Result = TypeVar("Result")
Parameters = dict[str, Any]

_PIN_MARGIN_SECONDS = 3600  # for clocks that differ, and a child that is slow to stop

# Scheduled runs meet at the folder's lock, and nobody is there to start one again.
_WAIT = Declared(
    "wait_seconds",
    float | None,
    None,
    Option("For the folder's lock. Default: output.wait_seconds.", least=0),
)
_AS_TEXT = BeforeValidator(lambda at: os.fspath(at) if isinstance(at, os.PathLike) else at)
# The types in which options travel through Prefect, where those are not their fields'.
_SENT_AS: dict[Any, Any] = {
    float | None: float | str | None,
    Data: Annotated[str, _AS_TEXT],
    Path | str | None: Annotated[str | None, _AS_TEXT],
    # An unset variable in prefect.yaml becomes "".
    Path | None: Annotated[Path | None, BeforeValidator(lambda path: path or None)],
    datetime | None: str | None,
}


def with_password(url: str, parameter: str = "data") -> str:
    """A deployment's URL has *** for each secret, and the worker's environment has the whole."""
    variable = URL_VARIABLES[parameter]
    if deployment.id and shown(url) != url:
        raise UsageError(
            f"{parameter}: the URL holds a password, which Prefect has now stored. Change it, "
            f'deploy with "{shown(url)}", and give the workers the whole URL in {variable}.'
        )
    whole = os.environ.get(variable, "")
    if shown(whole) == url:
        return whole
    if HIDDEN in url and shown(url) == url:
        raise UsageError(f"{url}: set {variable} on the worker to this URL with its password.")
    return url


def _without_password(store: Callable[[Parameters], Parameters], given: Parameters) -> Parameters:
    """Prefect shows the parameters in its UI. The flow itself still receives the whole URL."""
    return store({name: shown(value) if is_url(value) else value for name, value in given.items()})


def _on_this_worker(given: Parameters) -> Parameters:
    for name, read in (("data", as_data), ("to", as_destination)):
        if given.get(name):
            place = read(given[name])
            given[name] = with_password(place, name) if isinstance(place, str) else place
    for name, path in given.items():
        # A worker starts each run in a folder that nobody chose.
        if deployment.id and isinstance(path, Path) and not path.is_absolute():
            raise UsageError(f'{name}: "{path}" is relative. Give a deployment absolute paths.')
    if (seconds := given[_WAIT.name]) is not None:
        given["overrides"] = (f"output.wait_seconds={seconds}", *given["overrides"])
    return given


def _first_name() -> str:
    """Of the data, or else of the output folder. The task is added once it is known."""
    parameters = flow_run.parameters
    return Path(shown(parameters.get("data") or parameters["out"])).name


def _prefect_flow(
    name: str, function: Callable[[Parameters], Result], options: list[Declared], **settings: Any
) -> Flow[..., Result]:
    """Prefect reads a flow's parameters from its signature, and makes the UI's forms from them."""
    parameters = []
    for declared in options:
        about = Field(description=declared.option.help, ge=declared.option.least)
        kind = Annotated[_SENT_AS.get(declared.kind, declared.kind), about]  # type: ignore[valid-type]
        parameters.append(
            Parameter(
                declared.name,
                Parameter.POSITIONAL_OR_KEYWORD,
                default=declared.default,
                annotation=kind,
            )
        )
    signature = Signature(parameters)

    def by_name(*args: Any, **kwargs: Any) -> Result:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        with reporting():
            return function(dict(given.arguments))

    by_name.__name__ = by_name.__qualname__ = name
    by_name.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    by_name.__signature__ = signature  # type: ignore[attr-defined]
    return Flow(
        by_name, name=f"ehrpipe-{name}", flow_run_name=_first_name, persist_result=False, **settings
    )


def _deployable(order: str) -> Callable[[Callable[..., Result]], Flow[..., Result]]:
    """Makes a flow of a function that takes requests.

    Programs give parameters by position, so `order` names the first ones. Any others follow.
    """

    def make(body: Callable[..., Result]) -> Flow[..., Result]:
        options = {declared.name: declared for declared in (*options_of(body), _WAIT)}
        made = _prefect_flow(
            body.__name__,
            lambda given: with_options(body, _on_this_worker(given)),
            [*map(options.pop, order.split()), *options.values()],
            description=body.__doc__,
        )
        made.serialize_parameters = partial(_without_password, made.serialize_parameters)  # type: ignore[method-assign]
        return made

    return make


@contextmanager
def _runner(plan: Plan, here: TaskRunner | None = None) -> Iterator[TaskRunner]:
    """Jobs run in the flow's own process, or on a Dask cluster."""
    name_run(f"{_first_name()}, {plan.config.task.name}")
    if not plan.config.execution.dask_address:
        yield here or TaskRunner()
        return
    require_extras(plan.config.execution)
    from .cluster import connected

    with connected(plan) as runner:
        yield runner


def _with_task(request: Asked) -> Asked:
    """Nobody is there to choose among a folder's tasks, so the config does, if it has one."""
    out, named_run = find_model(request.model), early_settings(request)[1]
    if request.task or named_run or not isinstance(out, Folder):
        return request
    stated = configured_task(request)
    if stated in history.tasks(out) or len(history.tasks_in_use(out)) > 1:
        return replace(request, task=stated)
    return request


def _run(planned: Callable[..., AbstractContextManager[Planned[Result]]], *asked: object) -> Result:
    def attempt() -> Result:
        with planned(*asked) as job, _runner(job.plan) as runner:
            return job.run(runner)

    return retried(attempt)


def _end(tasks: Iterable[str], failures: Failures) -> None:
    """A notification shows the run's name and no error, so the name says which tasks failed."""
    names = ", ".join(dict.fromkeys(failures or tasks))
    name_run(f"{_first_name()}, {'failed for ' if failures else ''}{names}")
    if failures:
        raise failures.as_error()


def run_as_flow(job: Planned[Result]) -> Result:
    """For a command, which has planned before any server started. Its request is only shown."""
    request, results = job.plan.request, []

    def body(_: Parameters) -> None:
        with _runner(job.plan) as runner:
            results.append(job.run(runner))  # it may hold patients' rows, so Prefect never gets it

    options = list(options_of(type(request)))  # the required ones come first
    given = {declared.name: getattr(request, declared.name) for declared in options}
    given |= {name: as_parameter(given[name]) for name in URL_VARIABLES if given.get(name)}
    _prefect_flow(request.command, body, options, validate_parameters=False)(**given)
    return results[0]


MaxAge = Annotated[
    float | None,
    Option(
        "Fail if the data ends longer before the list's day, as 7 or 6h.",
        read=partial(length_in_days, flag="max_age_days"),
    ),
]
_PROCESSING = "data out preset config task overrides accept_drift"
_READING = "preset config overrides wait_seconds accept_drift"


@_deployable(_PROCESSING)
def validate(request: ValidateRequest) -> Record:
    """Check a delivery and write the report."""
    return _run(prepare_command.planned, request)


@_deployable(_PROCESSING)
def prepare(request: PrepareRequest) -> Record:
    """Validate, then write shards and labels."""
    return _run(prepare_command.planned, request)


@_deployable(_PROCESSING)
def run(request: RunRequest) -> Record:
    """Validate, prepare, train and evaluate, in one process."""
    return _run(prepare_command.planned, request)


@_deployable(
    f"{_PROCESSING} wait_seconds train_deployment train_timeout_hours worker_silence_minutes"
)
def pipeline(request: PrepareRequest, handoff: Handoff) -> None:
    """Prepare here. Then the GPU pool trains BEHRT, while the other models are fitted here."""
    out = request.out
    with ExitStack() as pins:

        def pin(prepared: Record) -> None:
            """Under the lock, so that no `clean` comes between. It lapses if this process dies."""
            folder, name = Folder.open(out), pin_name(flow_run.id)
            seconds = handoff.train_timeout_hours * 3600 + _PIN_MARGIN_SECONDS
            records.pin(folder, name, prepared.id, seconds)
            pins.callback(records.unpin, folder, name)

        def prepare_here() -> tuple[Record, TaskRunner]:
            with prepare_command.planned(request, pin) as job, _runner(job.plan) as runner:
                return job.run(runner), runner

        prepared, runner = retried(prepare_here)
        # The same runner draws the edges from the stages above. No fit goes to a cluster.
        fit_here = partial(train_command.fit_ahead, Folder.open(out), prepared, runner)
        train_elsewhere(out, prepared.id, handoff, fit_here)
        trained = history.latest_trained(Folder.open(out), prepared.task)
        if kept_out := trained and not_in_use(history.summary_of(trained)):
            logger.warning("warning: %s", kept_out)


@_deployable("out run overrides wait_seconds")
def train(request: TrainRequest) -> Record:
    """Train and evaluate on a prepared folder."""
    out = Folder.open(request.out)
    prepared = history.latest_passed(out, "shards", request.run, request.task)
    name_run(f"{_first_name()} run {prepared.id}, {prepared.task}")
    with beating(out, flow_run.id):
        return train_command.train(request, TaskRunner())


@_deployable("out run overrides wait_seconds")
def pretrain(request: TrainRequest) -> Record:
    """Pretrain on a prepared folder. Later trainings on that data find the network stored."""
    return pretrain_command.pretrain(request, TaskRunner())


@_deployable(f"data model to latest_only embeddings {_READING}")
def score(request: PredictRequest) -> dict[str, Any]:
    """Score tables with the current model, or with that of the run named by scoring.model."""
    if request.to is None:
        raise UsageError("to: say where the scores go: a file, or the URL of a table or an object.")
    return _run(predict_command.planned, _with_task(request)).summary.to_dict()


@_deployable(
    "data model folder as_of top reasons outcome horizon preset config overrides accept_drift "
    "wait_seconds"
)
def worklist(
    request: ModelRequest,
    folder: Annotated[Path, Option("Where each day's list is kept, as DATE.csv.")],
    asked: Worklist,
    max_age_days: MaxAge = None,
) -> dict[str, Any]:
    """Rank the living who are still at risk, with the current model."""
    to = folder / f"{asked.as_of or flow_run.scheduled_start_time:%Y-%m-%d}.csv"
    asked = replace(asked, max_age_days=max_age_days)
    listing = PredictRequest(**vars(request), to=to, worklist=asked)
    return _run(predict_command.planned, _with_task(listing)).summary.to_dict()


@_deployable("data model to folder")
def night(request: NightRequest, asked: Worklist, max_age_days: MaxAge = None) -> dict[str, Any]:
    """Read the delivery once, and write a worklist and scores for each task that has a model."""
    day = (asked.as_of or flow_run.scheduled_start_time).date()
    asked, runners = replace(asked, max_age_days=max_age_days), partial(_runner, here=TaskRunner())
    done = night_command.night(request, asked, day, runners)
    _end([*done.lists, *done.scores], done.failures)
    return {
        task: {"worklist": done.lists[task].to_dict(), "scores": scores.to_dict()}
        for task, scores in done.scores.items()
    }


@_deployable(f"data model out from_date {_READING}")
def evaluate(request: EvaluateRequest) -> dict[str, Any]:
    """Hold a trained model's risks against the outcomes of labelled tables."""
    return _run(evaluate_command.planned, _with_task(request)).to_dict()


@_deployable(f"data model to from_date {_READING}")
def recalibrate(request: RecalibrateRequest) -> dict[str, Any]:
    """Write a model that ranks as before, and has the rates of labelled tables."""
    return _run(recalibrate_command.planned, _with_task(request)).to_dict()


@_deployable(
    "data model out from_date min_auc max_auc_drop min_observed_expected max_observed_expected "
    f"min_events {_READING}"
)
def monitor(request: MonitorRequest, limits: Limits) -> dict[str, Any]:
    """Judge the risks that were issued for each task, and fail if they have decayed."""
    results, failures = {}, Failures()
    for task, own in night_command.for_each_task(request).items():
        with failures.noted(task):
            results[task] = _run(monitor_command.planned, own, limits).to_dict()
    _end(results, failures)
    return results.popitem()[1] if len(results) == 1 else results
