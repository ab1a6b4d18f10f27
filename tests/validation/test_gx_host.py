"""Great Expectations in a second process, as the command line runs it."""

import os
import signal
from fractions import Fraction

import psutil
import pytest

import ehrpipe
from ehrpipe.errors import EhrpipeError
from ehrpipe.validation import gx_host
from tests.deliveries import CASES, checks

pytestmark = pytest.mark.slow


def test_the_second_process_gives_the_same_checks_and_ends_with_them(tmp_path):
    young = {"type": "expect_column_max_to_be_between", "table": "labels", "severity": "warn"}
    settings = {"validation.expectations": [young | {"kwargs": {"column": "age", "max_value": 9}}]}
    here = ehrpipe.validate(CASES / "clinic", tmp_path / "here", settings=settings)
    with gx_host.in_second_process():
        pid = gx_host.call(os.getpid)
        there = ehrpipe.validate(CASES / "clinic", tmp_path / "there", settings=settings)
        assert pid != os.getpid()
        assert not psutil.pid_exists(pid)
    assert there.summary["checks"] == here.summary["checks"]
    assert checks(there.summary)["expectation:1"][0] == "warn"


def test_an_error_comes_back_without_its_values_and_a_killed_process_is_named():
    with gx_host.in_second_process():
        with pytest.raises(EhrpipeError, match="ValueError") as raised:
            gx_host.call(int, "a patient's name")
        assert "name" not in str(raised.value)
        os.kill(gx_host.call(os.getpid), signal.SIGKILL)
        with pytest.raises(EhrpipeError, match="runs Great Expectations has ended"):
            gx_host.call(os.getpid)
    assert gx_host.call(os.getpid) == os.getpid()


def test_when_debugging_an_error_comes_back_with_its_traceback(monkeypatch):
    monkeypatch.setenv("EHRPIPE_DEBUG", "1")
    with gx_host.in_second_process(), pytest.raises(ValueError, match="Invalid") as raised:
        gx_host.call(Fraction, "x")
    assert "fractions.py" in "".join(raised.value.__notes__)
