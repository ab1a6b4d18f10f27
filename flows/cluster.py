"""Sends the jobs of partitions to a Dask cluster. Workers get paths, never rows."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from distributed import KilledWorker
from prefect.settings import get_current_settings
from prefect_dask.task_runners import DaskTaskRunner, PrefectDaskFuture

from ehrpipe import __version__
from ehrpipe.errors import EhrpipeError, UsageError
from ehrpipe.stages.builder import Outcome, Say
from ehrpipe.store.entries import Entry, Job
from ehrpipe.store.folder import MARKER, Folder

from .hosting import bypass_proxies_for_loopback
from .reporting import flush_records
from .tasks import arguments_for, run_as_tasks, task_for

PARTITION_STAGES = frozenset({"read", "ingest", "tokens", "labels", "gate", "shards"})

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


@dataclass
class Cluster:
    runner: DaskTaskRunner
    limit: int | None  # on jobs at once; without one, the cluster's size decides
    data: Path
    say: Say
    checked: bool = False

    def execute(self, out: Folder, jobs: Sequence[Job], workers: int) -> list[Outcome]:
        away = [job for job in jobs if job.stage in PARTITION_STAGES]
        here = [job for job in jobs if job.stage not in PARTITION_STAGES]
        if away and not self.checked:
            self._check_workers(out)
        futures: list[PrefectDaskFuture[Entry]] = []
        for job in away:
            if self.limit and len(futures) >= self.limit:
                futures[-self.limit].wait()
            futures.append(self.runner.submit(task_for(job), arguments_for(out, job)))
        outcomes = dict(zip((j.label for j in here), run_as_tasks(out, here, workers), strict=True))
        for job, future in zip(away, futures, strict=True):
            outcomes[job.label] = _outcome(job, future)
        return [outcomes[job.label] for job in jobs]

    def flush(self) -> None:
        """Not on Ctrl-C, which must not wait for a cluster."""
        if self.checked and self.runner.client.status == "running":
            with suppress(OSError):
                self.runner.client.run(_flush, on_error="ignore")

    def _check_workers(self, out: Folder) -> None:
        client = self.runner.client
        if not client.scheduler_info()["workers"]:
            self.say("Waiting for a Dask worker")
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise UsageError(f"{_SETTING}: the cluster has no worker. Start one.") from None
        paths = [self.data.absolute(), out.root / MARKER]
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
        self.say(f"Partitions go to Dask: {len(answers)} workers")
        self.checked = True


def _outcome(job: Job, future: PrefectDaskFuture[Entry]) -> Outcome:
    """Trouble with the cluster is raised, so that it is never recorded as a fault of the data."""
    try:
        return future.result()
    except EhrpipeError as error:
        return error
    except KilledWorker:
        raise UsageError(
            f"{job.label}: every Dask worker that took this job died. "
            "Give the workers more memory, or raise execution.partitions."
        ) from None
    except CancelledError:
        raise UsageError(
            f"{_SETTING}: the scheduler was lost. Start it, and run the same command again."
        ) from None


@contextmanager
def connected(address: str, limit: int | None, data: Path, say: Say) -> Iterator[Cluster]:
    runner = DaskTaskRunner(address=address, client_kwargs={"timeout": _CONNECT_SECONDS})
    with runner:
        try:
            runner.client.scheduler_info()  # the first use connects
        except (OSError, ValueError):
            raise UsageError(
                f"{_SETTING}: no Dask scheduler answers at {address}. "
                "Start it, correct the address (as in tcp://HOST:8786), or remove the setting."
            ) from None
        cluster = Cluster(runner, limit, data, say)
        try:
            yield cluster
        except EhrpipeError:
            cluster.flush()
            raise
        cluster.flush()
