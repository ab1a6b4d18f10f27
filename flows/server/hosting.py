"""Starts a Prefect server on loopback. Importing Prefect takes seconds, so this file does not."""

import http.client
import os
import secrets
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO, Literal

from ehrpipe.errors import UsageError
from ehrpipe.processes import LOOPBACK, tethered

_STARTUP_SECONDS = 600  # the first start builds a database, perhaps on a busy machine


def bypass_proxies_for_loopback() -> None:
    """Otherwise calls to our own server would be sent to the proxy, which is another machine."""
    listed = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
    if listed != ["*"]:
        hosts = dict.fromkeys(filter(None, [*listed, LOOPBACK, "localhost"]))
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(hosts)


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[str]"
    port: int
    log: IO[str]

    @property
    def api_url(self) -> str:
        return api_url(self.port)

    def wait_until_ready(self) -> None:
        """The socket is listening already, so one request waits for as long as the start takes."""
        try:
            with closing(http.client.HTTPConnection(LOOPBACK, self.port, _STARTUP_SECONDS)) as link:
                link.request("GET", "/api/health")
                link.getresponse().read()
        except (OSError, http.client.HTTPException):
            raise UsageError(
                f"The Prefect server did not start: {self.last_words()}\n"
                "Set PREFECT_HOME to a new folder that you can write to, or run with --no-prefect."
            ) from None

    def last_words(self) -> str:
        self.log.seek(0)
        lines = [line for line in self.log.read().splitlines() if line.strip()]
        return next((line for line in reversed(lines) if "Error" in line), "it gave no reason.")


def new_password() -> str:
    """Every user of this machine can reach loopback."""
    return f"ehrpipe:{secrets.token_hex()}"


def api_url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}/api"


@contextmanager
def running_server(
    kind: Literal["temporary", "full"], port: int = 0, settings: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """Yields at once, so that the caller can work while it starts. Port 0 is any free port.

    A temporary server has no UI and no scheduler. Both kinds keep their records in PREFECT_HOME.
    """
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        remedy = "Choose another with --port." if port else "Run with --no-prefect."
        raise UsageError(f"Cannot listen on {LOOPBACK}, port {port}: {reason}. {remedy}") from None
    port = listener.getsockname()[1]
    fixed = {
        "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",  # done under a lock instead
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": str(kind == "full"),  # it takes seconds
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": str(kind == "full"),
        "PREFECT_SERVER_API_BASE_PATH": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_UI_API_URL": api_url(port),
    }
    with (
        listener,
        tempfile.TemporaryFile("a+", errors="replace") as log,
        tethered(
            "ehrpipe.flows.server.process:main",
            *(str(listener.fileno()), kind),
            env={**os.environ, **fixed, **(settings or {})},
            pass_fds=[listener.fileno()],
            stdout=log,
            stderr=log,
        ) as process,
    ):
        listener.close()  # with the server as its only holder, a request fails if the server dies
        yield Server(process, port, log)
