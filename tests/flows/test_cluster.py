"""Against a real Dask scheduler and two workers."""

import json
import re
import socket
import sys
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from ehrpipe.errors import UsageError
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from tests.deliveries import run
from tests.flows.cohorts import files_with_marker
from tests.flows.processes import PATIENCE_SECONDS, eventually, on_log_line

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow

PARTITIONS = "execution.partitions=4"
LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


def shards(root):
    out = Folder.open(root)
    entries = records.latest(out).entries(out, "shards")
    assert len(entries) == 4
    return [{name: entry.path(name).read_bytes() for name in entry.files} for entry in entries]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, machine):
    contact = tmp_path_factory.mktemp("dask") / "scheduler.json"
    with ExitStack() as stack:

        def start(role, *options):
            command = ["-m", "dask", role, *LOOPBACK, f"--scheduler-file={contact}", *options]
            return stack.enter_context(machine.python(*command))

        scheduler = start("scheduler", "--port=0")
        workers = [start("worker", "--nthreads=1", "--no-nanny", f"--name=w{n}") for n in (0, 1)]
        eventually(lambda: contact.exists() and contact.read_text().endswith("}"), "it listens")
        address = json.loads(contact.read_text())["address"]
        client = stack.enter_context(
            distributed.Client(address, timeout=PATIENCE_SECONDS, set_as_default=False)
        )
        client.wait_for_workers(2, timeout=PATIENCE_SECONDS)
        stack.enter_context(machine.here())
        settings = [PARTITIONS, f"execution.dask_address={address}"]
        yield SimpleNamespace(
            client=client, scheduler=scheduler, workers=workers, settings=settings
        )


@pytest.fixture(scope="module")
def disturbed(tmp_path_factory, cluster, good_delivery):
    """A run on the cluster, in whose last stage a worker is killed while it holds a job."""
    out, victim = tmp_path_factory.mktemp("out"), psutil.Process(cluster.workers[0].process.pid)
    pids = cluster.client.run(lambda: psutil.Process().pid)
    (address,) = (address for address, pid in pids.items() if pid == victim.pid)

    def kill():
        eventually(lambda: cluster.client.processing()[address], "the worker holds a job")
        victim.kill()

    def stall():
        victim.suspend()  # so that it cannot finish its job before it dies
        threading.Thread(target=kill).start()

    with (
        distributed.get_task_stream(cluster.client) as stream,
        on_log_line("shards: running", stall),
    ):
        run("prepare", good_delivery, out, *cluster.settings, prefect=True)
    return SimpleNamespace(out=out, tasks=stream.data)


def test_a_cluster_takes_only_partitions_and_logs_no_patient(machine, cluster, disturbed):
    stages = {re.split("-[0-9a-f]{8}", task["key"])[0] for task in disturbed.tasks}
    assert stages == {"read", "ingest", "tokens", "labels", "check-rows", "gate", "audit", "shards"}
    assert len({task["worker"] for task in disturbed.tasks}) == 2
    logs = [started.log for started in (cluster.scheduler, *cluster.workers)]
    assert files_with_marker(machine.home, *logs) == []


def test_the_shards_are_those_of_a_local_run_although_a_worker_was_killed(
    cluster, disturbed, good_delivery, tmp_path
):
    assert cluster.workers[0].wait() < 0
    run("prepare", good_delivery, tmp_path, PARTITIONS)
    assert shards(disturbed.out) == shards(tmp_path)


def test_a_scheduler_that_does_not_answer_is_explained_whatever_the_default_client(
    cluster, good_delivery, tmp_path, monkeypatch
):
    monkeypatch.setattr("ehrpipe.flows.cluster._CONNECT_SECONDS", 1)
    with socket.socket() as refusing, distributed.Client(cluster.client.scheduler.address):
        refusing.bind(("127.0.0.1", 0))
        setting = f"execution.dask_address=tcp://127.0.0.1:{refusing.getsockname()[1]}"
        for prefect, words in (
            (True, "no Dask scheduler answers"),
            (False, "Leave out --no-prefect"),
        ):
            with pytest.raises(UsageError, match=words):
                run("prepare", good_delivery, tmp_path, setting, prefect=prefect)


def test_without_the_extra_the_setting_says_what_to_install(
    cluster, good_delivery, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "prefect_dask", None)
    with pytest.raises(UsageError, match="`dask` extra"):
        run("prepare", good_delivery, tmp_path, *cluster.settings, prefect=True)
