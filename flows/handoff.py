"""Has another work pool train on a prepared run, and answers for how that ends."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import cast

import httpx
from prefect import get_client
from prefect.client.schemas import FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelling

from ehrpipe.errors import EhrpipeError, UsageError

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2


def train_elsewhere(
    deployment: str, out: Path, run_id: str, hours: float, meanwhile: Callable[[], None]
) -> None:
    """`hours` counts from now, so that a pool with no worker cannot hold the parent for ever."""
    deadline = time.monotonic() + hours * 3600
    parameters = {"out": str(out), "run": run_id}
    try:
        child = cast(FlowRun, run_deployment(deployment, parameters=parameters, timeout=0))
    except (ObjectNotFound, ValueError):
        raise UsageError(
            f'train_deployment: there is no deployment "{deployment}". '
            "Give it as FLOW/NAME, or make it with `prefect deploy --all`."
        ) from None
    logger.info("Run %s goes to %s for training", run_id, deployment)
    with get_client(sync_client=True) as client:
        try:
            meanwhile()
            with suppress(httpx.TransportError):
                child = client.read_flow_run(child.id)  # it may have ended by now
            while not (child.state and child.state.is_final()) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                with suppress(httpx.TransportError):  # a server that restarts fails no training
                    child = client.read_flow_run(child.id)
        finally:
            # Also when the parent is cancelled: nobody would be waiting for the model.
            if not (child.state and child.state.is_final()):
                client.set_flow_run_state(child.id, Cancelling(message="Its parent gave up."))
    if not (child.state and child.state.is_final()):
        raise EhrpipeError(
            f"Training ({child.name}) did not end within {hours:g} hours and was cancelled. "
            "See that its work pool has a worker, or raise train_timeout_hours."
        )
    if not child.state.is_completed():
        raise EhrpipeError(
            f"Training ({child.name}) ended as {child.state.name}. {child.state.message or ''}"
        )
