"""Has another work pool train on a prepared run, and answers for how that ends.

Prefect leaves a run Running when its host dies, and Scheduled when its pool has no worker. So the
training shows that it is alive, and the pipeline watches for that.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, cast

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, State
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling, Crashed

from ehrpipe.engine.request import Option
from ehrpipe.errors import EhrpipeError, UsageError
from ehrpipe.store.documents import write_text
from ehrpipe.store.folder import Folder

from .project import TRAIN_DEPLOYMENT

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2
BEAT_SECONDS = 5


@dataclass(frozen=True)
class Handoff:
    train_deployment: Annotated[str, Option("As FLOW/NAME.")] = TRAIN_DEPLOYMENT
    train_timeout_hours: Annotated[float, Option("Queueing included.", least=0)] = 48
    # With no sign of life from the training, or from its pool's workers until it starts.
    worker_silence_minutes: Annotated[
        float, Option("After which the GPU worker is taken for dead.", least=0)
    ] = 5


def heartbeat_file(out: Folder, flow_run_id: object) -> Path:
    """In the output folder, which both sides share, so that it needs no server."""
    return out.subfolder("work") / f"heartbeat-{flow_run_id}"


@contextmanager
def beating(out: Folder, flow_run_id: object) -> Iterator[None]:
    path, ended = heartbeat_file(out, flow_run_id), threading.Event()

    def beat() -> None:
        while not ended.is_set():
            with suppress(OSError):
                write_text(path, datetime.now(UTC).isoformat(), out.file_mode)
            ended.wait(BEAT_SECONDS)
        path.unlink(missing_ok=True)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(BEAT_SECONDS)


class Watch:
    """Goes by changes and by this machine's clock, since the hosts' clocks may differ."""

    def __init__(self, heartbeat: Path) -> None:
        self._heartbeat = heartbeat
        self._sign: object = None
        self._since = time.monotonic()

    def silent_seconds(self, client: SyncPrefectClient, run: FlowRun) -> float:
        sign = self._sign_of_life(client, run)
        if sign is None or sign != self._sign:
            self._sign, self._since = sign, time.monotonic()
        return time.monotonic() - self._since

    def _sign_of_life(self, client: SyncPrefectClient, run: FlowRun) -> object:
        """None where there is no way to tell, as for a flow of the user's own."""
        with suppress(FileNotFoundError):
            return self._heartbeat.read_text(encoding="utf-8")
        if not run.work_pool_name or (run.state and run.state.is_running()):
            return None
        pool = client.read_work_pool(run.work_pool_name)
        if pool.is_push_pool or pool.is_managed_pool:
            return None
        workers = client.read_workers_for_work_pool(run.work_pool_name)
        return sorted(str(worker.last_heartbeat_time) for worker in workers)


def wait_for(
    client: SyncPrefectClient, child: FlowRun, watch: Watch, handoff: Handoff, started: float
) -> FlowRun:
    """Until the run has ended. A server that restarts, and answers 502 meanwhile, ends nothing."""
    while True:
        with suppress(httpx.HTTPError):
            child = client.read_flow_run(child.id)
            if child.state and child.state.is_final():
                return child
            if watch.silent_seconds(client, child) > handoff.worker_silence_minutes * 60:
                lost: State[Any] = Crashed(message="Its worker gave no sign of life.")
                client.set_flow_run_state(child.id, lost, force=True)
                raise EhrpipeError(
                    f"Training ({child.name}) has given no sign of life for "
                    f"{handoff.worker_silence_minutes:g} minutes. Start a worker for the pool "
                    f"{child.work_pool_name}, and run the pipeline again."
                )
        if time.monotonic() > started + handoff.train_timeout_hours * 3600:
            raise EhrpipeError(
                f"Training ({child.name}) did not end within {handoff.train_timeout_hours:g} "
                "hours and was cancelled. See that its work pool has a worker, or raise "
                "train_timeout_hours."
            )
        time.sleep(_POLL_SECONDS)


def train_elsewhere(
    out: Path, run_id: str, handoff: Handoff, meanwhile: Callable[[], None]
) -> None:
    deployment = handoff.train_deployment
    started, parameters = time.monotonic(), {"out": str(out), "run": run_id}
    try:
        child = cast(FlowRun, run_deployment(deployment, parameters=parameters, timeout=0))
    except (ObjectNotFound, ValueError):
        raise UsageError(
            f'train_deployment: there is no deployment "{deployment}". '
            "Give it as FLOW/NAME, or make it with `prefect deploy --all`."
        ) from None
    logger.info("Run %s goes to %s for training", run_id, deployment)
    heartbeat = heartbeat_file(Folder.open(out), child.id)
    with get_client(sync_client=True) as client:
        try:
            meanwhile()
            child = wait_for(client, child, Watch(heartbeat), handoff, started)
        except BaseException:
            # Also when the parent is cancelled: nobody would be waiting for the model.
            with suppress(httpx.HTTPError):
                state = client.read_flow_run(child.id).state
                if not (state and state.is_final()):
                    client.set_flow_run_state(child.id, Cancelling(message="Its parent gave up."))
            raise
        finally:
            heartbeat.unlink(missing_ok=True)
    if child.state and not child.state.is_completed():
        raise EhrpipeError(
            f"Training ({child.name}) ended as {child.state.name}. {child.state.message or ''}"
        )
