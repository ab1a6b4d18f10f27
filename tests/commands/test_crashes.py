"""After any crash, the same command ends with the bytes of an undisturbed run."""

import errno
import logging
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from ehrpipe import open_run, train
from ehrpipe.commands import upkeep
from ehrpipe.engine.stage import Job
from ehrpipe.errors import UsageError
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from tests.deliveries import CASES, QUICK_MODEL, ROOT, command_line, run, validate

pytestmark = pytest.mark.slow

SETTINGS = [argument for override in QUICK_MODEL for argument in ("--set", override)]


def stored_bytes(root):
    out = Folder.open(root)
    record = records.latest(out)
    assert upkeep.verify(out)[1] == []
    return {label: record.entry(out, label).digest() for label in record.outputs}


@pytest.fixture
def stages(trained_once):
    names = list(open_run(trained_once).summary["stages"])
    assert {"read", "tokens", "validate", "shards", "train", "fit", "evaluate"} < set(names)
    return names


def test_a_run_killed_at_every_stage_in_turn_ends_with_the_same_bytes(
    simulated, trained_once, stages, tmp_path
):
    stages.insert(stages.index("futures") + 1, "publish")
    arguments = ["run", simulated, "--out", tmp_path, "--no-prefect", *SETTINGS]
    command = [sys.executable, "-m", "tests.commands.crashing", ",".join(stages), *arguments]
    done = subprocess.run(
        [*command, "--set", "execution.workers=1"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.split() == [str(-signal.SIGKILL)] * len(stages), done.stderr
    run("run", simulated, tmp_path, *QUICK_MODEL)
    assert stored_bytes(tmp_path) == stored_bytes(trained_once)
    assert not any((tmp_path / "work").iterdir())


def test_a_disk_that_fills_at_every_stage_in_turn_ends_with_the_same_bytes(
    simulated, trained_once, stages, tmp_path, monkeypatch
):
    fill = Job.fill
    for stage in stages:

        def failing(job, folder, stage=stage):
            facts = fill(job, folder)
            if job.stage.name in stages[stages.index(stage) :]:
                raise OSError(errno.ENOSPC, "No space left on device")
            return facts

        with monkeypatch.context() as patch:
            patch.setattr(Job, "fill", failing)
            with pytest.raises(OSError, match="No space"):
                run("run", simulated, tmp_path, *QUICK_MODEL, "execution.workers=1")
    run("run", simulated, tmp_path, *QUICK_MODEL)
    assert stored_bytes(tmp_path) == stored_bytes(trained_once)


FILLING = """
import subprocess, sys
from ehrpipe.cli import main
disk = sys.argv.pop(1)
subprocess.run(["mount", "-t", "tmpfs", "none", disk], check=True)
for size in ("96k", "640k", "1200k"):
    subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
    try:
        main()
    except SystemExit as end:
        print("exit", end.code)
subprocess.run(["cp", "-r", f"{disk}/out", f"{disk}/../copy"], check=True)
"""


def test_a_disk_that_is_really_full_gets_a_clear_error_and_a_rerun_finishes(
    simulated, trained_once, tmp_path
):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    disk = tmp_path / "disk"
    disk.mkdir()
    arguments = ["run", simulated, "--out", disk / "out", "--no-prefect", *SETTINGS]
    command = [*private, sys.executable, "-c", FILLING, disk, *arguments]
    environment = {key: value for key, value in os.environ.items() if key != "EHRPIPE_DEBUG"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.stdout == "exit 2\n" * 3
    assert done.stderr.count("The disk is full") == 3
    assert "Traceback" not in done.stderr
    run("run", simulated, tmp_path / "copy", *QUICK_MODEL)
    assert stored_bytes(tmp_path / "copy") == stored_bytes(trained_once)


def test_ctrl_c_ends_training_without_a_traceback_and_the_next_run_resumes(
    trained, tmp_path, caplog
):
    settings = [
        "model.kind=behrt",
        "training={epochs: 12, patience: 12}",
        "scoring.promotion=always",
    ]
    undisturbed = shutil.copytree(trained, tmp_path / "undisturbed")
    with subprocess.Popen(
        command_line("train", trained, *(f"--set={setting}" for setting in settings)),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stderr if "Epoch 3" in line)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    caplog.set_level(logging.INFO)
    train(trained, settings=settings)
    assert "Epoch 12 of" in caplog.text and "Epoch 1 of" not in caplog.text
    train(undisturbed, settings=settings)
    assert stored_bytes(trained) == stored_bytes(undisturbed)


HOLDER = """
import sys, pathlib
from ehrpipe.store.folder import Folder
with Folder.create(pathlib.Path(sys.argv[1])).locked("prepare"):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_second_run_says_who_holds_the_folder_or_waits_and_a_dead_holder_blocks_nobody(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(
            UsageError, match=rf"in use by `ehrpipe prepare` \(process {holder.pid} on"
        ):
            validate(CASES / "clinic", tmp_path)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(validate, CASES / "clinic", tmp_path, "output.wait_seconds=300")
            assert not wait([waiting], timeout=1).done
            holder.kill()
            assert waiting.result().summary["status"] == "passed"
