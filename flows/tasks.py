"""Each job of a stage as a Prefect task."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import partial
from pathlib import Path
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State

from ehrpipe.config.settings import ExecutionSettings
from ehrpipe.errors import EhrpipeError
from ehrpipe.stages.builder import Execute, Outcome, Say, in_threads, run_job
from ehrpipe.store.entries import Entry, Job
from ehrpipe.store.folder import Folder

from .extras import require_extras

RETRY_DELAYS_SECONDS = [1.0, 3.0, 10.0]


def _is_io_fault(_task: object, _run: object, state: State[Any]) -> bool:
    return isinstance(state.data, OSError)


def _build(work: Callable[[], Entry]) -> Entry:
    return work()


def task_for(job: Job) -> Task[..., Entry]:
    task = Task(
        _build,
        name=job.stage,
        task_run_name=job.label.replace("{", "{{").replace("}", "}}"),  # it is read as a template
        cache_policy=NO_CACHE,  # the store is the one cache
        persist_result=False,
        retries=len(RETRY_DELAYS_SECONDS),
        retry_delay_seconds=RETRY_DELAYS_SECONDS,
        retry_condition_fn=_is_io_fault,
    )
    task.__name__ = job.stage  # type: ignore[attr-defined]  # Dask's dashboard groups by this
    return task


def arguments_for(out: Folder, job: Job) -> dict[str, Any]:
    """Wrapped, or Prefect and Dask would search every setting and manifest in it for futures."""
    return {"work": partial(run_job, out, job)}


def run_as_tasks(out: Folder, jobs: Sequence[Job], workers: int) -> list[Outcome]:
    """In threads of our own: on Ctrl-C, Prefect's pool would wait for every running job."""

    def attempt(job: Job, context: Context) -> Outcome:
        try:
            entry: Entry = context.run(task_for(job), **arguments_for(out, job))
        except EhrpipeError as error:
            return error
        return entry

    return in_threads([partial(attempt, job, copy_context()) for job in jobs], workers)


@contextmanager
def executor(settings: ExecutionSettings, data: Path, say: Say) -> Iterator[Execute]:
    if not settings.dask_address:
        yield run_as_tasks
        return
    require_extras(settings)
    from .cluster import connected

    with connected(settings.dask_address, settings.workers, data, say) as cluster:
        yield cluster.execute
