"""The Prefect servers that ehrpipe starts: one for a single command, and `ehrpipe serve`.

Like `hosting.py`, it imports Prefect late.
"""

import logging
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from ehrpipe.config.settings import ExecutionSettings
from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request, ServeRequest
from ehrpipe.errors import EhrpipeError, UsageError
from ehrpipe.locations import as_parameter
from ehrpipe.processes import tethered
from ehrpipe.store import records
from ehrpipe.store.folder import Folder

from .hosting import (
    api_url,
    bypass_proxies_for_loopback,
    kept_password,
    marked_as_own,
    new_password,
    own_server_port,
    password_file,
    require_server,
    running_server,
)
from .project import POOLS, URL_VARIABLES, pin_name, project_text

logger = logging.getLogger(__name__)

Processes = Mapping[str, "subprocess.Popen[str]"]

_PREFECT = "prefect.cli:app"
_POLL_SECONDS = 0.5


def require_extras(settings: ExecutionSettings) -> None:
    if settings.dask_address and find_spec("prefect_dask") is None:
        raise UsageError(
            "execution.dask_address: prefect-dask is not installed. "
            "Install ehrpipe's `dask` extra, or remove the setting."
        )


@contextmanager
def server_for_command(execution: ExecutionSettings) -> Iterator[None]:
    """The user's server if one is named, and otherwise a temporary one.

    Ours starts before we know that it is needed, since finding out takes seconds.
    """
    require_extras(execution)  # mistakes come before any server starts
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
        from prefect import settings

        from .tasks import flush_records, task_runs_stored, with_counts

        if not settings.get_current_settings().api.url and server:
            logger.info("Starting a temporary Prefect server")
            import_module("ehrpipe.schemas.suites")  # slow, and we would else only be waiting
            server.wait_until_ready()
            ours = settings.temporary_settings(
                {"api.url": server.api_url, "api.auth_string": password, "api.key": None}
            )
            stack.enter_context(ours)
            stack.enter_context(marked_as_own(server.port))
            stack.enter_context(task_runs_stored())
        else:
            stack.enter_context(settings.temporary_settings(_login_to_serve()))
            require_server()
        stack.callback(flush_records)
        try:
            yield
        except EhrpipeError as error:
            raise with_counts(error) from None


def _login_to_serve() -> dict[Any, str]:
    """The password that `serve` keeps goes to no other server."""
    from prefect.settings import get_current_settings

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


def serve(request: ServeRequest) -> NoReturn:
    """A server, a worker for each pool and the deployments, until one ends or it is interrupted."""
    from prefect.settings import get_current_settings, temporary_settings

    from ehrpipe.commands.night import refuse_place

    from . import alerts

    # Better now than in tonight's run.
    config, project = (
        make_plan(Request(request.data, config=request.config)).config,
        request.deployments,
    )
    require_extras(config.execution)
    if project and not project.is_file():
        raise UsageError(f"--deployments {project}: there is no such file. Correct the path.")
    if request.to:
        refuse_place(request.to, config.source.timeout_minutes)
    receivers = alerts.receivers(request.notify)
    bypass_proxies_for_loopback()
    for name in ("data", "out", "config", "to"):  # for `prefect deploy`, and for the workers
        if place := getattr(request, name):
            os.environ[f"EHRPIPE_{name.upper()}"] = as_parameter(place)
        if isinstance(place, str):
            os.environ[URL_VARIABLES[name]] = place
    # With Prefect's 15 seconds, a busy machine would be enough to wake someone.
    os.environ.setdefault("PREFECT_SERVER_SERVICES_LATE_RUNS_AFTER_SECONDS", "300")
    chosen = get_current_settings().server.api.auth_string
    password = chosen.get_secret_value() if chosen else kept_password()
    with ExitStack() as stack:
        logger.info("Starting the Prefect server")
        private = {"PREFECT_SERVER_API_AUTH_STRING": password}
        server = stack.enter_context(running_server("full", request.port, private))
        os.environ.update(PREFECT_API_URL=server.api_url, PREFECT_API_AUTH_STRING=password)
        stack.enter_context(
            temporary_settings({"api.url": server.api_url, "api.auth_string": password})
        )
        server.wait_until_ready()
        stack.enter_context(marked_as_own(server.port))
        stack.callback(
            _close_runs, request.out
        )  # after the workers have stopped, and before the server

        logger.info("Starting the workers")
        processes = {"server": server.process}
        for pool in POOLS:
            # A worker makes its own pool. `prefect work-pool create` would ask GitHub for a list.
            command = ["worker", "start", f"--pool={pool}", "--type=process"]
            command += ["--install-policy=never", *(["--limit=1"] if pool == "gpu" else [])]
            processes[f"{pool} worker"] = stack.enter_context(tethered(_PREFECT, *command))
        _wait_for_pools(processes)

        with tempfile.TemporaryDirectory() as scratch:
            if project is None:
                project = Path(scratch, "prefect.yaml")
                project.write_text(project_text(), encoding="utf-8")
            _deploy(project.absolute(), Path(scratch))
        if receivers:
            logger.info("Notifications: %s", "; ".join(alerts.tell(receivers)))
        else:
            logger.info("With --notify URL, someone is told of a run that fails or is missing.")
        address = server.api_url.removesuffix("/api")
        logger.info("Ready. The UI is at %s, and Ctrl-C stops it all.", address)
        login = ""
        if not chosen:
            logger.info("Its password is the line in %s", password_file())
            login = f' PREFECT_API_AUTH_STRING="$(cat {shlex.quote(str(password_file()))})"'
        logger.info("For other commands: export PREFECT_API_URL=%s%s", server.api_url, login)
        while True:
            _watch(processes)


def _close_runs(out: Path) -> None:
    """A run that ended with its worker would stay Running for ever, and keep its pin."""
    import httpx
    from prefect import get_client
    from prefect.client.schemas import filters
    from prefect.client.schemas.objects import StateType
    from prefect.states import Crashed

    running = filters.FlowRunFilterStateType(any_=[StateType.RUNNING, StateType.PENDING])
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        for run in client.read_flow_runs(
            flow_run_filter=filters.FlowRunFilter(state=filters.FlowRunFilterState(type=running)),
            work_pool_filter=filters.WorkPoolFilter(name=filters.WorkPoolFilterName(any_=[*POOLS])),
        ):
            client.set_flow_run_state(run.id, Crashed(message="ehrpipe serve stopped."), force=True)
            records.unpin(Folder(out), pin_name(run.id))


def _watch(processes: Processes) -> None:
    time.sleep(_POLL_SECONDS)
    for name, process in processes.items():
        if process.poll() is not None:
            raise EhrpipeError(
                f"The Prefect {name} ended with code {process.returncode}, so the rest was "
                "stopped. Run the same command again."
            )


def _wait_for_pools(processes: Processes) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        while not {pool.name for pool in client.read_work_pools()}.issuperset(POOLS):
            _watch(processes)


def _deploy(project: Path, scratch: Path) -> None:
    command = ["--no-prompt", "deploy", "--all", f"--prefect-file={project}"]
    with tethered(
        _PREFECT, *command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as deploy:
        output = "".join(deploy.stdout or ())
        if deploy.wait() != 0:
            reason = output.strip().splitlines()[-3:]
            raise UsageError("\n".join([f"{project}: `prefect deploy` refused it.", *reason]))
