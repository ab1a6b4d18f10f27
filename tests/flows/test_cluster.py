"""Against a real Dask scheduler and two workers."""

import json
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from tests.deliveries import run
from tests.flows.cohorts import as_options, files_with_marker
from tests.flows.processes import PATIENCE_SECONDS, eventually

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
def local_shards(tmp_path_factory, good_delivery):
    out = tmp_path_factory.mktemp("local")
    run("prepare", good_delivery, out, PARTITIONS)
    return shards(out)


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
        client = stack.enter_context(distributed.Client(address, timeout=PATIENCE_SECONDS))
        client.wait_for_workers(2, timeout=PATIENCE_SECONDS)
        options = as_options([PARTITIONS, f"execution.dask_address={address}"])
        yield SimpleNamespace(client=client, scheduler=scheduler, workers=workers, options=options)


def test_a_cluster_takes_only_partitions_and_gives_the_shards_of_a_local_run(
    machine, cluster, good_delivery, local_shards, tmp_path
):
    with distributed.get_task_stream(cluster.client) as stream:
        machine.finish("prepare", good_delivery, "--out", tmp_path, *cluster.options)
    assert shards(tmp_path) == local_shards
    stages = {task["key"].partition("-")[0] for task in stream.data}
    assert stages == {"read", "ingest", "tokens", "labels", "check-rows", "gate", "audit", "shards"}
    assert len({task["worker"] for task in stream.data}) == 2
    logs = [started.log for started in (cluster.scheduler, *cluster.workers)]
    assert files_with_marker(machine.home, *logs) == []


def test_a_worker_killed_midway_changes_no_shard(
    machine, cluster, good_delivery, local_shards, tmp_path
):
    victim = psutil.Process(cluster.workers[0].process.pid)
    pids = cluster.client.run(lambda: psutil.Process().pid)
    (address,) = (address for address, pid in pids.items() if pid == victim.pid)
    with machine.ehrpipe("prepare", good_delivery, "--out", tmp_path, *cluster.options) as prepare:
        prepare.wait_for("ingest: running")
        victim.suspend()  # so that it cannot finish its job before it dies
        eventually(lambda: cluster.client.processing()[address], "the worker holds a job")
        victim.kill()
        assert prepare.wait() == 0, prepare.output
    assert shards(tmp_path) == local_shards


def test_a_scheduler_that_does_not_answer_is_explained(machine, good_delivery, tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        setting = f"--set=execution.dask_address=tcp://127.0.0.1:{refusing.getsockname()[1]}"
        output = machine.finish("prepare", good_delivery, "--out", tmp_path, setting, code=2)
        assert "no Dask scheduler answers at tcp://127.0.0.1" in output
        arguments = ["prepare", good_delivery, "--out", tmp_path, setting, "--no-prefect"]
        assert "Leave out --no-prefect" in machine.finish(*arguments, code=2)


def test_without_the_extra_the_setting_says_what_to_install(machine, good_delivery, tmp_path):
    start = "import sys; sys.modules['prefect_dask'] = None; import ehrpipe.__main__"
    setting = "--set=execution.dask_address=tcp://127.0.0.1:1"
    with machine.python("-c", start, "prepare", good_delivery, "--out", tmp_path, setting) as ended:
        assert ended.wait() == 2
    assert ended.output.startswith("error: ")
    assert "`dask` extra" in ended.output
