"""All that Prefect is told: a task run for each job, progress, artifacts and errors.

It gets no patient's value. A server that is not ehrpipe's own may be anywhere and have any readers,
so it gets no small count either.
"""

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import UUID

import httpx
from prefect import Task, get_client
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State, filters
from prefect.client.schemas.objects import StateDetails
from prefect.events.worker import EventsWorker
from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger
from prefect.logging.handlers import APILogWorker
from prefect.runtime import flow_run
from prefect.states import Completed

from ehrpipe.engine.executor import JobResult, Runner, run_job
from ehrpipe.engine.stage import Job
from ehrpipe.errors import EhrpipeError, without_values
from ehrpipe.report.markdown import ledger_markdown, metrics_markdown, verdict_markdown
from ehrpipe.results.summary import Summary
from ehrpipe.store.folder import Folder
from ehrpipe.tensors.vocabulary import MIN_SUBJECTS
from ehrpipe.threads import in_threads

from .hosting import own_server_port

logger = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = [1.0, 3.0, 10.0]
_FLUSH_SECONDS = 10

# A whole number or a percentage. It is no part of a name, a path, a date or a decimal, no run's ID,
# no place in a file and no length of time.
_COUNT = re.compile(
    r"(?<![\w./:-])(?<!\d,)(?<!line )(?<!run )"
    r"(?:\d[\d.]*%|[1-9](?:,?\d)*+(?![\w/-]|[.:]\w| (?:day|hour|minute)))"
)
# Their lines count parts and epochs, and not patients.
_LOGGERS_OF_PROGRESS = ("ehrpipe.engine", "ehrpipe.progress", "ehrpipe.model")

finished_task_runs: ContextVar[list[UUID] | None] = ContextVar("finished_task_runs", default=None)


def for_server(text: str) -> str:
    return text if own_server_port() else _COUNT.sub("#", text)


@contextmanager
def errors_for_server() -> Iterator[None]:
    """Prefect stores the text of whatever a flow or a task raises."""
    try:
        yield
    except Exception as error:
        safe = without_values(error, "ehrpipe")
        if safe is error:
            raise
        if isinstance(safe, EhrpipeError):
            whole = str(with_counts(error if isinstance(error, EhrpipeError) else safe))
            safe = type(safe)(for_server(whole))
            vars(safe)["whole"] = whole
        try:
            raise safe from None
        finally:
            safe.__context__ = None  # Prefect pickles it, and once Dask is loaded, with its context


def with_counts(error: EhrpipeError) -> EhrpipeError:
    """As it was before `errors_for_server`, for the summary and the terminal."""
    return type(error)(vars(error)["whole"]) if "whole" in vars(error) else error


class _ToPrefect(logging.Handler):
    """Sends a line to the task run or flow run in which it was logged."""

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if not record.name.startswith(_LOGGERS_OF_PROGRESS):
            line = for_server(line)
        with suppress(MissingContextError):
            get_run_logger().log(record.levelno, "%s", line)


_TO_PREFECT = _ToPrefect(logging.INFO)


@contextmanager
def reporting() -> Iterator[None]:
    """Around a flow's body."""
    library = logging.getLogger("ehrpipe")
    level, propagate = library.level, library.propagate
    if not library.isEnabledFor(logging.INFO):
        library.setLevel(logging.INFO)
        library.propagate = False  # the host did not ask for these lines
    library.addHandler(_TO_PREFECT)
    try:
        with errors_for_server():
            yield
    finally:
        library.removeHandler(_TO_PREFECT)
        library.setLevel(level)
        library.propagate = propagate


def name_run(name: str) -> None:
    """The task is known only once the flow has read its config."""
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, name=name)


def leave_artifacts(summary: Summary) -> None:
    if not own_server_port():
        summary = replace(summary, min_count=max(summary.min_count, MIN_SUBJECTS))
    pages = {"verdict": verdict_markdown(summary), "ledger": ledger_markdown(summary)}
    if metrics := metrics_markdown(summary):
        pages["metrics"] = metrics
    # A scoring has no run of its own: its summary names the run whose model it used.
    link = "with the model of" if summary.command in ("predict", "recalibrate") else "recorded as"
    about = f"`ehrpipe {summary.command}`, {link} run {summary.run}"
    try:
        for name, page in pages.items():
            create_markdown_artifact(page, f"ehrpipe-{name}", about)
    except httpx.HTTPError:
        logger.warning(
            "warning: the Prefect server took no artifacts. The report holds the same facts."
        )


def flush_records() -> None:
    """Prefect sends task states and logs in the background. At exit our server would be gone."""
    EventsWorker.drain_all(_FLUSH_SECONDS, at_exit=False)
    APILogWorker.drain_all(_FLUSH_SECONDS, at_exit=False)


@contextmanager
def task_runs_stored() -> Iterator[None]:
    """Holds a temporary server until it has stored the last task's end, which it does in order."""
    finished: list[UUID] = []
    token, interrupted = finished_task_runs.set(finished), False
    try:
        yield
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        finished_task_runs.reset(token)
        if finished and not interrupted:
            _wait_until_stored(finished[-1])


def _wait_until_stored(task_run: UUID) -> None:
    wanted = filters.TaskRunFilter(id=filters.TaskRunFilterId(any_=[task_run]))
    deadline = time.monotonic() + _FLUSH_SECONDS
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            found = client.read_task_runs(task_run_filter=wanted)
            if found and found[0].state and found[0].state.is_final():
                return
            time.sleep(0.1)


def _is_io_fault(_task: object, _run: object, state: State[Any]) -> bool:
    return isinstance(state.data, OSError)


def _build(work: Callable[[], Any]) -> Any:
    with errors_for_server():
        return work()


def _cached() -> State[Any]:
    return Completed(name="Cached", message="Its stored output is intact, and was reused.")


def task_for(job: Job[Any]) -> Task[..., Any]:
    task = Task(
        _build,
        name=job.stage.name,
        task_run_name=job.label.replace("{", "{{").replace("}", "}}"),  # it is read as a template
        cache_policy=NO_CACHE,  # the store is the one cache
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_is_io_fault,
    )
    task.__name__ = job.stage.name  # type: ignore[attr-defined]  # Dask's dashboard groups by this
    return task


def arguments_for(out: Folder, job: Job[Any]) -> dict[str, Any]:
    """Wrapped, or Prefect and Dask would search every setting and manifest in it for futures."""
    return {"work": partial(run_job, out, job)}


class TaskRunner(Runner):
    def __init__(self) -> None:
        self._task_runs: dict[str, UUID | None] = {}  # by label
        self._by_key: dict[str, UUID | None] = {}
        # Prefect knows a result by its id(). Were one freed, whatever got that id next would be
        # taken for it, and would draw a false edge.
        self._results: list[JobResult] = []
        self._finished = finished_task_runs.get()

    def _note(self, job: Job[Any], state: State[Any]) -> None:
        run = state.state_details.task_run_id
        self._task_runs[job.label] = self._by_key[job.key] = run
        if run and self._finished is not None:
            self._finished.append(run)

    def upstream(self, job: Job[Any]) -> list[State[Any]]:
        """For `wait_for`. These states name their task runs, and carry no results to a cluster."""
        runs = (self._task_runs[label] for label in sorted(job.upstream & self._task_runs.keys()))
        return [Completed(data=True, state_details=StateDetails(task_run_id=run)) for run in runs]

    def result(self, job: Job[Any], state: State[Any]) -> JobResult:
        self._note(job, state)
        try:
            result: JobResult = state.result()
        except EhrpipeError as error:
            return with_counts(error)
        self._results.append(result)
        return result

    def run(self, out: Folder, jobs: Sequence[Job[Any]], workers: int) -> Iterable[JobResult]:
        """In threads of our own: on Ctrl-C, Prefect's pool would wait for every running job."""

        def attempt(job: Job[Any], context: Context) -> JobResult:
            task: Callable[..., State[Any]] = task_for(job)
            call = partial(task, wait_for=self.upstream(job), return_state=True)
            return self.result(job, context.run(call, **arguments_for(out, job)))

        return in_threads([partial(attempt, job, copy_context()) for job in jobs], workers)

    def reused(self, job: Job[Any]) -> None:
        if job.key in self._by_key:  # as for a night's second task. The flow shows it once.
            self._task_runs[job.label] = self._by_key[job.key]
            return
        state = task_for(job)(_cached, wait_for=self.upstream(job), return_state=True)
        self._note(job, state)

    def ended(self, summary: Summary) -> None:
        leave_artifacts(summary)
