"""Sends the jobs of partitions to a Dask cluster. Workers get paths, never rows."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from distributed import Future, KilledWorker
from prefect.settings import get_current_settings
from prefect_dask.client import PrefectDaskClient

from ehrpipe import __version__
from ehrpipe.engine.executor import JobResult
from ehrpipe.engine.plan import Plan
from ehrpipe.engine.stage import Job
from ehrpipe.errors import EhrpipeError, UsageError
from ehrpipe.store.folder import MARKER, Folder

from .hosting import bypass_proxies_for_loopback
from .tasks import TaskRunner, arguments_for, flush_records, task_for

logger = logging.getLogger(__name__)

PARTITION_STAGES = frozenset(
    {"read", "ingest", "tokens", "labels", "check-rows", "gate", "audit", "shards"}
)

_CONNECT_SECONDS = 10
_FIRST_WORKER_SECONDS = 300  # an adaptive cluster may have to start one
_SETTING = "execution.dask_address"


def _unfit(version: str, paths: list[Path], api_url: str) -> str | None:
    """Runs on each worker, and says what it lacks."""
    if version != __version__:
        return f"has ehrpipe {__version__}, and this is {version}. Install the same on both."
    for path in paths:
        if not path.exists():
            return f"cannot see {path}. Mount the storage at the same path on every host."
    bypass_proxies_for_loopback()
    try:
        httpx.get(f"{api_url}/health", timeout=60, verify=False)  # only asks whether it answers
    except httpx.HTTPError:
        return (
            f"cannot reach the Prefect API at {api_url}. "
            "Set PREFECT_API_URL to a server that every worker can reach."
        )
    return None


async def _flush() -> None:
    await asyncio.to_thread(flush_records)  # a worker's event loop must not be held up


class ClusterRunner(TaskRunner):
    def __init__(self, client: PrefectDaskClient, plan: Plan) -> None:
        super().__init__()
        self.client, self.data, self.checked = client, plan.request.data, False
        self.limit = plan.config.execution.workers  # without one, the cluster's size decides

    def run(self, out: Folder, jobs: Sequence[Job[Any]], workers: int) -> Iterator[JobResult]:
        away = [job for job in jobs if job.stage.name in PARTITION_STAGES]
        here = [job for job in jobs if job.stage.name not in PARTITION_STAGES]
        if away and not self.checked:
            self._check_workers(out)
        futures: list[Future[Any]] = []
        for job in away:
            if self.limit and len(futures) >= self.limit:
                # This waits for the job, however it ends.
                futures[-self.limit].exception()  # type: ignore[no-untyped-call]
            futures.append(
                self.client.submit(  # type: ignore[no-untyped-call]
                    task_for(job),
                    parameters=arguments_for(out, job),
                    wait_for=self.upstream(job),
                    return_type="state",
                )
            )
        local, remote = iter(list(super().run(out, here, workers))), iter(futures)
        for job in jobs:
            is_away = job.stage.name in PARTITION_STAGES
            yield self._fetch(job, next(remote)) if is_away else next(local)

    def _fetch(self, job: Job[Any], future: "Future[Any]") -> JobResult:
        """Trouble with the cluster is raised, so that it is never taken for a fault of the data."""
        try:
            return self.result(job, future.result())
        except KilledWorker:
            raise UsageError(
                f"{job.label}: every Dask worker that took this job died. "
                "Give the workers more memory, or raise execution.partitions."
            ) from None
        except CancelledError:
            raise UsageError(
                f"{_SETTING}: the scheduler was lost. Start it, and run the same command again."
            ) from None

    def flush(self) -> None:
        """Not on Ctrl-C, which must not wait for a cluster."""
        if self.checked and self.client.status == "running":
            with suppress(OSError):
                self.client.run(_flush, on_error="ignore")

    def _check_workers(self, out: Folder) -> None:
        client = self.client
        if not client.scheduler_info()["workers"]:
            logger.info("Waiting for a Dask worker")
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise UsageError(f"{_SETTING}: the cluster has no worker. Start one.") from None
        # Any other source reaches the workers as extracts in the output folder.
        data = [self.data.absolute()] if isinstance(self.data, Path) else []
        paths = [*data, out.root / MARKER]
        api_url = get_current_settings().api.url
        try:
            answers = client.run(_unfit, __version__, paths, api_url)
        except ImportError as error:
            raise UsageError(
                f"{_SETTING}: a worker cannot import {error.name or 'ehrpipe'}. "
                "Install ehrpipe[dask] on every worker and on the scheduler."
            ) from None
        for worker, problem in answers.items():
            if problem:
                raise UsageError(f"{_SETTING}: the worker at {worker} {problem}")
        logger.info("Partitions go to Dask: %d workers", len(answers))
        self.checked = True


@contextmanager
def connected(plan: Plan) -> Iterator[ClusterRunner]:
    """Not by DaskTaskRunner, which prefers the process's default client to a stated address."""
    address = plan.config.execution.dask_address
    try:
        client = PrefectDaskClient(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError):
        raise UsageError(
            f"{_SETTING}: no Dask scheduler answers at {address}. "
            "Start it, correct the address (as in tcp://HOST:8786), or remove the setting."
        ) from None
    with closing(client):
        cluster = ClusterRunner(client, plan)
        try:
            yield cluster
        except EhrpipeError:
            cluster.flush()
            raise
        cluster.flush()
