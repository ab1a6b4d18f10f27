"""A Prefect server on loopback, its password, and how to tell that it is ehrpipe's own.

Importing Prefect takes seconds, during which the server can start. So this file does that late.
"""

import asyncio
import fcntl
import gc
import http.client
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from ehrpipe.errors import UsageError
from ehrpipe.processes import LOOPBACK, tethered
from ehrpipe.store.documents import write_text

if TYPE_CHECKING:
    from prefect.settings import Settings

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
            f"{__name__}:_host",
            *(str(listener.fileno()), kind),
            env={**os.environ, **fixed, **(settings or {})},
            pass_fds=[listener.fileno()],
            stdout=log,
            stderr=log,
        ) as process,
    ):
        listener.close()  # with the server as its only holder, a request fails if the server dies
        yield Server(process, port, log)


def _host() -> None:
    """The server's process starts here, on a socket that its parent has already bound."""
    descriptor, temporary = int(sys.argv[1]), sys.argv[2] == "temporary"
    os.umask(0o077)  # or others could read its database, in a PREFECT_HOME that is open to them
    gc.set_threshold(100_000)  # its imports make a million objects, and none is garbage
    from prefect.settings import get_current_settings, temporary_settings

    settings = get_current_settings()
    if temporary and settings.api.url:
        return  # a profile names a server, which the parent is finding out meanwhile

    import uvicorn
    from prefect.server.api import collections
    from prefect.server.api.server import create_app
    from prefect.server.models import events

    # The UI's pages make the server fetch these from GitHub. With no address it uses its copies.
    collections.KNOWN_VIEWS.update(dict.fromkeys(collections.KNOWN_VIEWS, ""))
    # Automations hold an event back until they have seen the one just before it. The scheduler
    # sends none, so they would hear of a newly scheduled run 15 minutes late.
    events._timing_is_tight = lambda occurred, initial_state: False
    _migrate(settings.home)
    # The UI is unpacked on the first start, by default into Prefect's own installation.
    unpacked = settings.server.ui.static_directory or str(settings.home / "ui")
    with temporary_settings({"server.ui.static_directory": unpacked}):
        app = create_app(ephemeral=temporary)
    gc.freeze()
    config = uvicorn.Config(app, lifespan="on", log_level="error", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def _migrate(home: Path) -> None:
    """Two servers can share a database, but must not both be creating its tables."""
    from filelock import FileLock
    from prefect.server.database import provide_database_interface

    home.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(home / "ehrpipe-migration.lock"):
        asyncio.run(provide_database_interface().create_db())


def require_server() -> None:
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


def _settings() -> "Settings":
    from prefect.settings import get_current_settings

    return get_current_settings()


def password_file() -> Path:
    return _settings().home.absolute() / "ehrpipe-password"


def kept_password() -> str:
    """It outlasts a restart. One that other users could have read is replaced."""
    path = password_file()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not path.exists() or path.stat().st_mode & 0o077 or not path.read_text("utf-8").strip():
        write_text(path, new_password() + "\n", 0o600)
    return path.read_text("utf-8").strip()


def _mark(port: int | None) -> Path:
    return _settings().home / f"ehrpipe-server-{socket.gethostname()}-{port}.lock"


@contextmanager
def marked_as_own(port: int) -> Iterator[None]:
    """By a lock, which dies with this process, since anyone may take the port after that."""
    with _mark(port).open("w") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        try:
            yield
        finally:
            _mark(port).unlink(missing_ok=True)


def own_server_port() -> int | None:
    """None unless the server in Prefect's settings is one that ehrpipe is running here."""
    url = urlsplit(_settings().api.url or "")
    if url.hostname in (LOOPBACK, "localhost") and _mark(url.port).exists():
        with _mark(url.port).open() as mark:
            try:
                fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return url.port
    return None
