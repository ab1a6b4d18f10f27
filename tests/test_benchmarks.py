"""The benchmark of the commands still runs, and knows every command."""

import subprocess
import sys

import pytest

from ehrpipe.cli.commands import COMMANDS
from tests.deliveries import ROOT


def test_every_command_that_ends_has_a_case(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from cases import CASES

    timed = {case.command.partition(" ")[0] for case in CASES}
    assert {command.__name__.replace("_", "-") for command in COMMANDS} - timed == {"serve"}


@pytest.mark.slow
def test_a_case_that_fails_is_reported_and_the_next_is_measured(tmp_path):
    options = "--cases train simulate --sizes tiny --ways command --no-release-2"
    (tmp_path / "inputs" / "simulated-300").mkdir(parents=True)  # it holds no tables
    script = ROOT / "benchmarks" / "commands.py"
    done = subprocess.run([sys.executable, script, "--work", tmp_path, *options.split()])
    failed, measured = (tmp_path / "results.md").read_text().splitlines()[-2:]
    assert done.returncode == 1
    assert failed.startswith("| train | 300 | command | failed, exit code ")
    assert all(float(figure) > 0 for figure in measured.split("|")[4].split(",")[:2])
