"""Tells whether a training on another machine is still alive.

Prefect leaves a run Running when its host dies, and Scheduled when its pool has no worker.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun

from ehrpipe.store.documents import write_text
from ehrpipe.store.folder import Folder

BEAT_SECONDS = 5


def heartbeat_file(out: Folder, flow_run_id: object) -> Path:
    """In the output folder, which both sides share, so that it needs no server."""
    return out.subfolder("work") / f"heartbeat-{flow_run_id}"


@contextmanager
def beating(out: Folder, flow_run_id: object) -> Iterator[None]:
    path, ended = heartbeat_file(out, flow_run_id), threading.Event()

    def beat() -> None:
        while not ended.is_set():
            with suppress(OSError):
                write_text(path, datetime.now(UTC).isoformat(), out.file_mode)
            ended.wait(BEAT_SECONDS)
        path.unlink(missing_ok=True)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(BEAT_SECONDS)


class Watch:
    """Goes by changes and by this machine's clock, since the hosts' clocks may differ."""

    def __init__(self, heartbeat: Path) -> None:
        self._heartbeat = heartbeat
        self._sign: object = None
        self._since = time.monotonic()

    def silent_seconds(self, client: SyncPrefectClient, run: FlowRun) -> float:
        sign = self._sign_of_life(client, run)
        if sign is None or sign != self._sign:
            self._sign, self._since = sign, time.monotonic()
        return time.monotonic() - self._since

    def _sign_of_life(self, client: SyncPrefectClient, run: FlowRun) -> object:
        """None where there is no way to tell, as for a flow of the user's own."""
        with suppress(FileNotFoundError):
            return self._heartbeat.read_text(encoding="utf-8")
        if not run.work_pool_name or (run.state and run.state.is_running()):
            return None
        pool = client.read_work_pool(run.work_pool_name)
        if pool.is_push_pool or pool.is_managed_pool:
            return None
        workers = client.read_workers_for_work_pool(run.work_pool_name)
        return sorted(str(worker.last_heartbeat_time) for worker in workers)
