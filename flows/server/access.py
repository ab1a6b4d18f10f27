"""Which Prefect server is ehrpipe's own, and the password of `ehrpipe serve`."""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from prefect.settings import get_current_settings

from ehrpipe.processes import LOOPBACK
from ehrpipe.store.documents import write_text

from .hosting import new_password


def password_file() -> Path:
    return get_current_settings().home.absolute() / "ehrpipe-password"


def kept_password() -> str:
    """It outlasts a restart. One that other users could have read is replaced."""
    path = password_file()
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not path.exists() or path.stat().st_mode & 0o077 or not path.read_text("utf-8").strip():
        write_text(path, new_password() + "\n", 0o600)
    return path.read_text("utf-8").strip()


def _mark(port: int | None) -> Path:
    return get_current_settings().home / f"ehrpipe-server-{socket.gethostname()}-{port}.lock"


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
    url = urlsplit(get_current_settings().api.url or "")
    if url.hostname in (LOOPBACK, "localhost") and _mark(url.port).exists():
        with _mark(url.port).open() as mark:
            try:
                fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return url.port
    return None
