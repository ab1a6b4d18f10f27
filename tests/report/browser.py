"""Headless Chromium, driven over its DevTools pipe."""

import json
import os
import select
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
    "--window-size=1280,800",
)
_PATIENCE_SECONDS = 90


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, _NAMES)), None)


@dataclass
class Visit:
    """`requests` leaves out the page itself and `data:` addresses."""

    requests: list[str] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)


class Browser:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self._commands, self._replies = process.stdin, process.stdout
        self._unread, self._calls = b"", 0
        self._events: list[dict[str, Any]] = []
        self._session: dict[str, str] = {}
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def _receive(self) -> dict[str, Any]:
        while b"\0" not in self._unread:
            ready = select.select([self._replies], [], [], _PATIENCE_SECONDS)[0]
            chunk = os.read(self._replies.fileno(), 2**16) if ready else b""
            assert chunk, "Chromium stopped answering"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        found: dict[str, Any] = json.loads(message)
        if "method" in found:
            self._events.append(found)
        return found

    def call(self, method: str, **params: Any) -> Any:
        self._calls += 1
        command = {"id": self._calls, "method": method, "params": params, **self._session}
        self._commands.write(json.dumps(command).encode() + b"\0")
        self._commands.flush()
        while (reply := self._receive()).get("id") != self._calls:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def evaluate(self, expression: str) -> Any:
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"][
            "value"
        ]

    def open(self, page: Path) -> Visit:
        self._events.clear()
        self.call("Page.navigate", url=page.as_uri())
        while not any(event["method"] == "Page.loadEventFired" for event in self._events):
            self._receive()
        assert self.evaluate("location.href") == page.as_uri()
        visit = Visit()
        for event in self._events:
            method, params = event["method"], event["params"]
            if method == "Network.requestWillBeSent":
                url = params["request"]["url"]
                if url != page.as_uri() and not url.startswith("data:"):
                    visit.requests.append(url)
            elif method in (
                "Log.entryAdded",
                "Runtime.consoleAPICalled",
                "Runtime.exceptionThrown",
            ):
                visit.complaints.append(json.dumps(params))
        return visit


@contextmanager
def launched(program: str, profile: Path) -> Iterator[Browser]:
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    flags = [*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * as_root]
    # Chromium reads commands on descriptor 3 and answers on 4.
    rewire = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
    with subprocess.Popen(
        ["sh", "-c", rewire, "sh", program, *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            yield Browser(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
