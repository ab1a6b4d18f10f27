"""Child processes that cannot outlive this one."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

LOOPBACK = "127.0.0.1"  # where they may listen

_GRACE_SECONDS = 20  # from being asked to stop to being killed


@contextmanager
def tethered(function: str, *arguments: str, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    """Calls `module:function` in a new process, which ends with the block or with this process.

    It has a session of its own, so Ctrl-C reaches only us, and we stop our children in order.
    """
    start = f"from {__name__} import _tether; _tether({function!r})"
    command = [sys.executable, "-P", "-c", start, *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, text=True, start_new_session=True, **options
    ) as child:
        try:
            yield child
        finally:
            child.terminate()
            try:
                child.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(child.pid, signal.SIGKILL)


def _tether(function: str) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)  # nothing is written: this returns when the system closes the parent's end
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    module, _, name = function.partition(":")
    getattr(import_module(module), name)()
