"""In a network namespace that has only loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deliveries import command_line
from tests.flows.cohorts import summary_of

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
UNSHARE = ["unshare", "--map-root-user", "--net"]
PROXY_PORT = 3128  # inside the namespace, where nothing listens


@pytest.fixture
def observed(machine, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode != 0:
        reason = "this machine does not allow a new network namespace"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)

    def run(*command):
        log, counts = tmp_path / "attempts", tmp_path / "counts"
        proxies = dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{PROXY_PORT}")
        # With CI set, libraries keep their telemetry off of their own accord.
        unset = dict.fromkeys(["no_proxy", "NO_PROXY", "CI", "DO_NOT_TRACK"], "")
        paths = os.pathsep.join(filter(None, [str(HERE / "observer"), os.getenv("PYTHONPATH")]))
        observer = {"PYTHONPATH": paths, "OBSERVER_LOG": str(log)}
        isolated = [*UNSHARE, sys.executable, "-P", HERE / "isolated.py", counts]
        with machine.start(*isolated, *command, **proxies, **unset, **observer) as started:
            assert started.wait() == 0, started.output
        entries = [json.loads(line) for line in log.read_text().splitlines()]
        processes = [entry["process"] for entry in entries if "process" in entry]
        attempts = {(entry["host"], entry["port"]) for entry in entries if "host" in entry}
        return processes, attempts, json.loads(counts.read_text())

    return run


def test_a_whole_run_reaches_for_nothing_but_its_own_server(observed, good_delivery, tmp_path):
    out = tmp_path / "out"
    command = command_line("run", good_delivery, "--out", out, "--data-docs")
    processes, attempts, unrouted = observed(*command)
    assert summary_of(out)["stages"]["train"] == "ran"
    assert any("ehrpipe.flows.hosting" in process for process in processes)
    assert {host for host, _ in attempts} == {"127.0.0.1"}
    (port,) = {port for _, port in attempts if port}
    assert port != PROXY_PORT
    assert set(unrouted.values()) == {0}


def test_the_observer_sees_a_child_process_turn_to_the_proxy(observed):
    child = "import socket; socket.socket().connect_ex(('127.0.0.1', 3128))"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    _, attempts, _ = observed(sys.executable, "-c", parent)
    assert attempts == {("127.0.0.1", PROXY_PORT)}
