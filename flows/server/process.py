"""The process of a Prefect server, on a socket that its parent has already bound."""

import asyncio
import gc
import os
import socket
import sys
from pathlib import Path


def main() -> None:
    descriptor, temporary = int(sys.argv[1]), sys.argv[2] == "temporary"
    os.umask(0o077)  # or others could read its database, in a PREFECT_HOME that is open to them
    gc.disable()  # the imports make millions of objects, and none is garbage
    from prefect.settings import get_current_settings, temporary_settings

    settings = get_current_settings()
    if temporary and settings.api.url:
        return  # a profile names a server, which the parent is finding out meanwhile

    import uvicorn
    from prefect.server.api import collections
    from prefect.server.api.server import create_app

    # The UI's pages make the server fetch these from GitHub. With no address it uses its copies.
    collections.KNOWN_VIEWS.update(dict.fromkeys(collections.KNOWN_VIEWS, ""))
    _migrate(settings.home)
    # The UI is unpacked on the first start, by default into Prefect's own installation.
    unpacked = settings.server.ui.static_directory or str(settings.home / "ui")
    with temporary_settings({"server.ui.static_directory": unpacked}):
        app = create_app(ephemeral=temporary)
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, lifespan="on", log_level="error", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


def _migrate(home: Path) -> None:
    """Two servers can share a database, but must not both be creating its tables."""
    from filelock import FileLock
    from prefect.server.database import provide_database_interface

    home.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(home / "ehrpipe-migration.lock"):
        asyncio.run(provide_database_interface().create_db())
