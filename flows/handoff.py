"""Has another work pool train on a prepared run, and answers for how that ends."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, State
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling, Crashed

from ehrpipe.errors import EhrpipeError, UsageError
from ehrpipe.store.folder import Folder

from .liveness import Watch, heartbeat_file

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2


@dataclass(frozen=True)
class Patience:
    hours: float  # in all, queueing included
    silence_minutes: float  # with no sign of life from the training or from its pool's workers


def wait_for(
    client: SyncPrefectClient, child: FlowRun, watch: Watch, patience: Patience, started: float
) -> FlowRun:
    """Until the run has ended. A server that restarts, and answers 502 meanwhile, ends nothing."""
    while True:
        with suppress(httpx.HTTPError):
            child = client.read_flow_run(child.id)
            if child.state and child.state.is_final():
                return child
            if watch.silent_seconds(client, child) > patience.silence_minutes * 60:
                lost: State[Any] = Crashed(message="Its worker gave no sign of life.")
                client.set_flow_run_state(child.id, lost, force=True)
                raise EhrpipeError(
                    f"Training ({child.name}) has given no sign of life for "
                    f"{patience.silence_minutes:g} minutes. Start a worker for the pool "
                    f"{child.work_pool_name}, and run the pipeline again."
                )
        if time.monotonic() > started + patience.hours * 3600:
            raise EhrpipeError(
                f"Training ({child.name}) did not end within {patience.hours:g} hours and was "
                "cancelled. See that its work pool has a worker, or raise train_timeout_hours."
            )
        time.sleep(_POLL_SECONDS)


def train_elsewhere(
    deployment: str, out: Path, run_id: str, patience: Patience, meanwhile: Callable[[], None]
) -> None:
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
            child = wait_for(client, child, Watch(heartbeat), patience, started)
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
