"""Runs a command as a flow: on the user's Prefect server if one is named, else on our own."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from ehrpipe.flows.extras import require_extras
from ehrpipe.flows.planned import handing_over

from ehrpipe.commands.evaluate import PlannedEvaluation
from ehrpipe.commands.predict import PlannedScoring, Scores
from ehrpipe.commands.prepare import Command
from ehrpipe.engine.plan import Plan
from ehrpipe.errors import EhrpipeError, UsageError
from ehrpipe.locations import as_parameter
from ehrpipe.results.summary import Summary
from ehrpipe.store.records import Record
from ehrpipe.validation import gx_host

from .hosting import api_url, bypass_proxies_for_loopback, new_password, running_server

logger = logging.getLogger(__name__)


def run_pipeline_flow(command: Command, plan: Plan, out: Path) -> Record:
    require_extras(plan.config.execution)  # mistakes come before any server starts
    with _prefect():
        from ehrpipe.flows import pipelines

        flows = {"validate": pipelines.validate, "prepare": pipelines.prepare, "run": pipelines.run}
        request = plan.request
        with handing_over(plan):
            return flows[command](
                as_parameter(request.data),
                out,
                request.preset,
                request.config and request.config.absolute(),
                request.task,
                request.overrides,
                request.accept_drift,
                request.data_docs,
            )


def run_score_flow(job: PlannedScoring) -> Scores:
    require_extras(job.plan.config.execution)
    with _prefect():
        from ehrpipe.flows import pipelines

        request, scoring = job.plan.request, job.scoring
        with handing_over(job.plan, job) as handover:
            pipelines.score(
                as_parameter(request.data),
                scoring.model,
                scoring.to,
                scoring.latest_only,
                scoring.embeddings,
                request.preset,
                request.config and request.config.absolute(),
                request.overrides,
                accept_drift=request.accept_drift,
            )
        assert handover.scores
        return handover.scores


def run_evaluation_flow(command: str, job: PlannedEvaluation) -> Summary:
    require_extras(job.plan.config.execution)
    with _prefect():
        from ehrpipe.flows import pipelines

        flow = pipelines.evaluate if command == "evaluate" else pipelines.recalibrate
        request, asked = job.plan.request, job.asked
        with handing_over(job.plan) as handover:
            handover.evaluation = job
            summary = flow(
                as_parameter(request.data),
                asked.model,
                asked.to,
                asked.since.isoformat() if asked.since else None,
                request.preset,
                request.config and request.config.absolute(),
                request.overrides,
                accept_drift=request.accept_drift,
            )
        return Summary.from_dict(summary)


@contextmanager
def _prefect() -> Iterator[None]:
    """The server starts before we know that it is needed, since finding out takes seconds."""
    bypass_proxies_for_loopback()
    password = new_password()
    with ExitStack() as stack:
        server = None
        if not os.environ.get("PREFECT_API_URL"):
            private = {
                "PREFECT_SERVER_API_AUTH_STRING": password,
                # By default it stores task states one by one, and falls seconds behind.
                "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
                "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
                # It runs no automations, whose service would build the whole app a second time.
                "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
            }
            server = stack.enter_context(running_server("temporary", settings=private))
        _import_prefect_quietly()
        from ehrpipe.flows.reporting import flush_records, task_runs_stored, with_counts
        from prefect import settings

        from .access import marked_as_own

        if not settings.get_current_settings().api.url and server:
            logger.info("Starting a temporary Prefect server")
            gx_host.start_second_process()  # this process would else only be waiting
            server.wait_until_ready()
            ours = settings.temporary_settings(
                {"api.url": server.api_url, "api.auth_string": password, "api.key": None}
            )
            stack.enter_context(ours)
            stack.enter_context(marked_as_own(server.port))
            stack.enter_context(task_runs_stored())
        else:
            stack.enter_context(settings.temporary_settings(_login_to_serve()))
            _require_answer()
        stack.callback(flush_records)
        try:
            yield
        except EhrpipeError as error:
            raise with_counts(error) from None


def _login_to_serve() -> dict[Any, str]:
    """The password that `serve` keeps goes to no other server."""
    from prefect.settings import get_current_settings

    from .access import own_server_port, password_file

    settings, port = get_current_settings(), own_server_port()
    if not port or settings.api.auth_string or not password_file().exists():
        return {}
    return {"api.url": api_url(port), "api.auth_string": password_file().read_text("utf-8").strip()}


def _import_prefect_quietly() -> None:
    """Prefect's log goes to its server alone: on the terminal it would repeat our own lines."""
    if os.environ.get("EHRPIPE_DEBUG") != "1":
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
        os.environ["PREFECT_LOGGING_HANDLERS_DEBUG_LEVEL"] = "CRITICAL"
    import_module("ehrpipe.flows.pipelines")


def _require_answer() -> None:
    import httpx
    from prefect import get_client

    with get_client(sync_client=True) as client:
        url = client.api_url.copy_with(userinfo=b"")
        if client.api_healthcheck() is not None:
            raise UsageError(
                f"No Prefect server answers at {url}. Start it, "
                "unset PREFECT_API_URL (also in Prefect's profile), or run with --no-prefect."
            )
        try:
            client.hello()  # the health check needs no password
        except httpx.HTTPStatusError as error:
            if error.response.status_code == httpx.codes.UNAUTHORIZED:
                raise UsageError(
                    f"The Prefect server at {url} wants its password. Set PREFECT_API_AUTH_STRING "
                    "to it. `ehrpipe serve` says where it keeps its own as it starts."
                ) from None
