"""The commands as functions, and how their progress is shown."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

import ehrpipe
from ehrpipe.engine.request import PredictRequest, with_options
from ehrpipe.errors import UsageError
from tests.deliveries import CASES, QUICK_MODEL, command_line

HOST = """
import gc, logging, os, signal, sys
import numpy, torch

def state():
    root = logging.getLogger()
    return (
        gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval(),
        signal.getsignal(signal.SIGTERM), root.level, len(root.handlers), os.getcwd(),
        torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(),
        torch.random.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(),
    )

before = state()
import ehrpipe
logging.lastResort = logging.NullHandler()  # or Python itself shows the warnings
ehrpipe.run(sys.argv[1], out=sys.argv[2], settings=sys.argv[3:])
ehrpipe.predict(sys.argv[1], sys.argv[2])
assert state() == before
assert "prefect" not in sys.modules
"""


@pytest.mark.slow
def test_the_functions_print_nothing_and_leave_the_host_process_as_it_was(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", HOST, CASES / "clinic", tmp_path, *QUICK_MODEL],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_settings_may_be_dotted_nested_or_as_on_the_command_line(tmp_path, caplog):
    spellings = [
        {"task.horizons_days": [200, 300], "source.events.diagnoses.code": "{DxCode}"},
        {
            "task": {"horizons_days": (200, 300)},
            "source.events": {"diagnoses": {"code": "{DxCode}"}},
        },
        ["task.horizons_days=[200, 300]", "source.events.diagnoses.code={DxCode}"],
    ]
    with caplog.at_level("INFO", "ehrpipe"):
        runs = [ehrpipe.validate(str(CASES / "clinic"), tmp_path, settings=s) for s in spellings]
    assert runs[0].summary["task"]["horizons_days"] == [200, 300]
    assert [set(run.summary["stages"].values()) for run in runs] == [{"ran"}, *[{"cached"}] * 2]
    assert "read: cached" in caplog.messages
    assert ehrpipe.open_run(tmp_path, run="000002").summary == runs[1].summary


def test_a_misspelt_keyword_is_refused(tmp_path):
    with pytest.raises(TypeError, match='no argument "setings"'):
        ehrpipe.validate(CASES / "clinic", tmp_path, setings={})


def test_a_destination_stays_a_url_and_its_password_is_never_shown():
    url = "postgresql://me:secret@127.0.0.1/db?table=risks"
    request = with_options(PredictRequest, {"data": "tables", "model": "out", "to": url})
    assert request.to == url and "secret" not in repr(request)
    with pytest.raises(UsageError, match="give it as a str") as refused:
        ehrpipe.predict("tables", "out", Path(url))
    assert "secret" not in str(refused.value)


@pytest.mark.slow
def test_a_terminal_gets_bars(tmp_path):
    command = command_line("validate", CASES / "clinic", "--out", tmp_path, "--no-prefect")
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # it has ended
            while chunk := terminal.read(4096):
                shown += chunk
    assert "━" in shown.decode() and "gate: 0 of 1 parts" in shown.decode()
