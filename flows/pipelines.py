"""The flows. Commands and deployments run the same ones. The UI makes forms of the parameters."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from prefect import Flow, flow
from prefect.runtime import deployment, flow_run
from pydantic import BeforeValidator, Field

from ehrpipe.errors import UsageError
from ehrpipe.stages import scoring
from ehrpipe.stages.builder import Say
from ehrpipe.stages.pipeline import Command, process_plan
from ehrpipe.stages.plan import make_plan
from ehrpipe.stages.request import Request
from ehrpipe.stages.summary import Summary
from ehrpipe.stages.training import train_folder
from ehrpipe.store import records
from ehrpipe.store.documents import read_document
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record

from .handoff import train_elsewhere
from .project import TRAIN_DEPLOYMENT, pin_name
from .reporting import leave_artifacts, reporting
from .tasks import executor, run_as_tasks

Data = Annotated[Path, Field(description="A folder or zip of tables, as the worker sees it.")]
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
Wait = Annotated[
    float | None, Field(ge=0, description="For the folder's lock. Default: output.wait_seconds.")
]

_PIN_MARGIN_SECONDS = 3600  # for clocks that differ, and a child that is slow to stop


def _waiting(wait_seconds: float | None, overrides: Sequence[str]) -> tuple[str, ...]:
    wait = [] if wait_seconds is None else [f"output.wait_seconds={wait_seconds}"]
    return (*wait, *overrides)


def _refuse_relative(**paths: Path | None) -> None:
    """A worker starts each run in a folder that nobody chose."""
    for name, path in paths.items():
        if deployment.id and path and not path.is_absolute():
            raise UsageError(f'{name}: "{path}" is relative. Give a deployment absolute paths.')


def _process(
    command: Command,
    request: Request,
    out: Path,
    say: Say,
    on_passed: Callable[[Folder, Record], None] = lambda *_: None,
) -> Record:
    def on_record(folder: Folder, record: Record) -> None:
        leave_artifacts(record.summary, say)
        if record.passed:
            on_passed(folder, record)

    _refuse_relative(data=request.data, out=out, config=request.config)
    plan = make_plan(request)
    with executor(plan.config.execution, request.data, say) as execute:
        return process_plan(command, plan, request, out, execute, say, on_record)


def _processing_flow(command: Command, description: str) -> Flow[..., Record]:
    @flow(name=f"ehrpipe-{command}", description=description, persist_result=False)
    def process(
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
        request = Request(data, preset, config, task, settings, accept_drift, data_docs)
        with reporting() as say:
            return _process(command, request, out, say)

    return process


validate = _processing_flow("validate", "Check a delivery and write the report.")
prepare = _processing_flow("prepare", "Validate, then write shards and labels.")
run = _processing_flow("run", "Validate, prepare, train and evaluate, in one process.")


@flow(name="ehrpipe-pipeline", persist_result=False)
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
) -> None:
    """Prepare here, then have the GPU pool train on exactly those shards."""
    request = Request(data, preset, config, task, _waiting(wait_seconds, overrides), accept_drift)
    with reporting() as say, ExitStack() as pins:

        def pin(folder: Folder, record: Record) -> None:
            """Under the lock, so that no `clean` comes between. It lapses if this process dies."""
            name = pin_name(flow_run.id)
            records.pin(folder, name, record.id, train_timeout_hours * 3600 + _PIN_MARGIN_SECONDS)
            pins.callback(records.unpin, folder, name)

        prepared = _process("prepare", request, out, say, pin)
        train_elsewhere(train_deployment, out, prepared.id, train_timeout_hours, say)


@flow(name="ehrpipe-train", persist_result=False)
def train(
    out: Out,
    run: Annotated[str | None, Field(description="A prepared run. Default: the latest.")] = None,
    overrides: Overrides = (),
    wait_seconds: Wait = None,
) -> Record:
    """Train and evaluate on a prepared folder."""
    with reporting() as say:
        _refuse_relative(out=out)
        record = train_folder(out, _waiting(wait_seconds, overrides), run, run_as_tasks, say)
        leave_artifacts(record.summary, say)
        return record


def _version_of(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


@flow(name="ehrpipe-score", persist_result=False)
def score(
    data: Data,
    model: Annotated[Path, Field(description="The output folder that holds the model.")],
    to: Annotated[Path, Field(description="The .parquet or .csv file to write.")],
    latest_only: Annotated[bool, Field(description="Only each subject's last landmark.")] = False,
    embeddings: Annotated[bool, Field(description="Add the visit embeddings.")] = False,
    preset: Preset = None,
    config: ConfigFile = None,
    overrides: Overrides = (),
    wait_seconds: Wait = None,
) -> Summary:
    """Score tables with the latest model, or with that of the run named by scoring.model."""
    request = Request(data, preset, config, None, _waiting(wait_seconds, overrides))
    asked = scoring.Scoring(model, to, latest_only, embeddings)
    with reporting() as say:
        _refuse_relative(data=data, model=model, to=to, config=config)
        execution = scoring.plan_scoring(request, asked)[0].config.execution
        summary = to.resolve().with_suffix(".summary.json")
        before = _version_of(summary)
        try:
            with executor(execution, data, say) as execute:
                return scoring.predict(request, asked, say, execute)
        finally:
            if _version_of(summary) != before:  # it is also written when validation fails
                leave_artifacts(read_document(summary), say)
