"""A signal ends a query that would never end by itself."""

import os
import signal
import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from ehrpipe.sources.databases import deadlines
from tests.flows.processes import eventually
from tests.sources.connected import execute, query

ENDLESS = (
    "WITH RECURSIVE r(n) AS (SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM r) "
    "SELECT * FROM labs WHERE (SELECT max(n) FROM r) > 0"
)


@contextmanager
def interrupted(once):
    """By SIGTERM, as the command line handles it. The block must end, and leave no thread."""

    def send():
        eventually(once, "the query runs")
        os.kill(os.getpid(), signal.SIGTERM)

    threads = set(threading.enumerate())
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=send, daemon=True).start()
            yield
    finally:
        signal.signal(signal.SIGTERM, handler)
    eventually(lambda: set(threading.enumerate()) <= threads, "the query has ended")


@pytest.mark.parametrize("name", ["files", "labs.sqlite", "labs.duckdb"])
def test_an_interruption_ends_a_query(tmp_path, name):
    (tmp_path / "labs.csv").write_text("id,code\na,X\n")
    script = "CREATE TABLE labs AS SELECT 'a' AS id"
    data = tmp_path if name == "files" else execute(tmp_path / name, script)
    busy_by = time.process_time() + 1
    with interrupted(once=lambda: time.process_time() > busy_by):
        query(data, ENDLESS)


def test_a_driver_that_cannot_cancel_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(deadlines, "_CANCEL_SECONDS", 0.2)
    running, answered = threading.Event(), threading.Event()
    with interrupted(once=running.is_set):
        try:
            with deadlines.linked("labs", nullcontext(SimpleNamespace()), 10) as link:
                link.call("labs", lambda _: (running.set(), answered.wait(600)))
        finally:
            answered.set()
