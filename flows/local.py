"""Runs a command as a flow: on the user's Prefect server if one is named, else on our own."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ehrpipe.errors import UsageError
from ehrpipe.stages import scoring as scoring_stage
from ehrpipe.stages.builder import Say
from ehrpipe.stages.imports import import_quickly, import_validators
from ehrpipe.stages.pipeline import Command
from ehrpipe.stages.plan import make_plan
from ehrpipe.stages.request import Request
from ehrpipe.stages.scoring import Scoring
from ehrpipe.stages.summary import Summary
from ehrpipe.store.records import Record

from .extras import require_extras
from .hosting import bypass_proxies_for_loopback, running_server


def process(command: Command, request: Request, out: Path, say: Say = lambda _: None) -> Record:
    require_extras(make_plan(request).config.execution)  # mistakes come before any server starts
    with _prefect(say):
        from . import pipelines

        flows = {"validate": pipelines.validate, "prepare": pipelines.prepare, "run": pipelines.run}
        return flows[command](
            request.data.absolute(),  # a Dask worker has another working directory
            out,
            request.preset,
            request.config and request.config.absolute(),
            request.task,
            request.overrides,
            request.accept_drift,
            request.data_docs,
        )


def predict(request: Request, scoring: Scoring, say: Say = lambda _: None) -> Summary:
    require_extras(scoring_stage.plan_scoring(request, scoring)[0].config.execution)
    with _prefect(say):
        from .pipelines import score

        return score(
            request.data.absolute(),
            scoring.model,
            scoring.to,
            scoring.latest_only,
            scoring.embeddings,
            request.preset,
            request.config and request.config.absolute(),
            request.overrides,
        )


@contextmanager
def _prefect(say: Say) -> Iterator[None]:
    """The server starts before we know that it is needed, since finding out takes seconds."""
    bypass_proxies_for_loopback()
    password = f"ehrpipe:{secrets.token_hex()}"  # other users of this machine can reach loopback
    with ExitStack() as stack:
        server = None
        if not os.environ.get("PREFECT_API_URL"):
            private = {"PREFECT_SERVER_API_AUTH_STRING": password}
            server = stack.enter_context(running_server("temporary", settings=private))
        _import_prefect_quietly()
        from prefect import settings

        from .reporting import flush_records, terminal

        if not settings.get_current_settings().api.url and server:
            say("Starting a temporary Prefect server")
            import_validators()  # takes about as long, on another core
            server.wait_until_ready()
            ours = settings.temporary_settings(
                {"api.url": server.api_url, "api.auth_string": password, "api.key": None}
            )
            stack.enter_context(ours)
        else:
            _require_answer()
        stack.callback(terminal.reset, terminal.set(say))
        stack.callback(flush_records)
        yield


def _import_prefect_quietly() -> None:
    """Prefect's log goes to its server alone: on the terminal it would repeat our own lines."""
    if os.environ.get("EHRPIPE_DEBUG") != "1":
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
        os.environ["PREFECT_LOGGING_HANDLERS_DEBUG_LEVEL"] = "CRITICAL"
    import_quickly("ehrpipe.flows.pipelines")


def _require_answer() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            raise UsageError(
                f"No Prefect server answers at {client.api_url.copy_with(userinfo=b'')}. Start it, "
                "unset PREFECT_API_URL (also in Prefect's profile), or run with --no-prefect."
            )
