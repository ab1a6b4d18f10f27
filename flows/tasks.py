"""Each node of the graph as a Prefect task run, with the runs that it depends on."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import Context, copy_context
from functools import partial
from typing import Any
from uuid import UUID

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.client.schemas.objects import StateDetails
from prefect.states import Completed

from ehrpipe.config.settings import ExecutionSettings
from ehrpipe.engine.executor import JobResult, Runner, run_job
from ehrpipe.engine.stage import Job
from ehrpipe.errors import EhrpipeError
from ehrpipe.results.summary import Summary
from ehrpipe.store.folder import Folder
from ehrpipe.threads import in_threads

from .reporting import errors_for_server, finished_task_runs, leave_artifacts, with_counts

RETRY_DELAYS_SECONDS = [1.0, 3.0, 10.0]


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
    def __init__(self, on_passed: Callable[[str], None] = lambda _: None) -> None:
        self._on_passed = on_passed  # is given the run's ID
        self._task_runs: dict[str, UUID | None] = {}  # by label
        # Prefect knows a result by its id(). Were one freed, whatever got that id next would be
        # taken for it, and would draw a false edge.
        self._results: list[JobResult] = []
        self._finished = finished_task_runs.get()

    def continued(self) -> "TaskRunner":
        """For later jobs of the same flow run. They run here, with edges from the earlier ones."""
        later = TaskRunner()
        later._task_runs, later._results = self._task_runs, self._results
        return later

    def _note(self, job: Job[Any], state: State[Any]) -> None:
        run = self._task_runs[job.label] = state.state_details.task_run_id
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
        state = task_for(job)(_cached, wait_for=self.upstream(job), return_state=True)
        self._note(job, state)

    def ended(self, summary: Summary) -> None:
        leave_artifacts(summary)
        if summary.status == "passed":
            self._on_passed(summary.run)

    def refuse_unusable(self, settings: ExecutionSettings) -> None:
        """`executors.runner_for` has given us a cluster, if one is set."""
