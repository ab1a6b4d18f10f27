"""Work that is done side by side, or ahead of its consumer."""

import subprocess
import sys

import pytest

from ehrpipe.threads import one_ahead


def test_only_one_item_is_taken_ahead():
    items = iter(range(100))
    ahead = one_ahead(items)
    assert next(ahead) == 0
    ahead.close()
    assert next(items) == 2


def test_an_error_reaches_the_consumer_at_its_item():
    results = one_ahead(map(int, ["1", "x", "3"]))
    assert next(results) == 1
    with pytest.raises(ValueError, match="x"):
        next(results)


INTERRUPTED_JOB = """
import os, signal, time

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background process ignores it
import polars  # which adds a handler of its own
from ehrpipe.threads import in_threads

def long_job():
    time.sleep(0.5)  # so that the consumer is waiting by then
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(30)
    os._exit(1)

try:
    list(in_threads([long_job, int], workers=2))
except KeyboardInterrupt:
    os._exit(130)
"""


def test_ctrl_c_does_not_wait_for_a_job():
    assert subprocess.run([sys.executable, "-c", INTERRUPTED_JOB], check=False).returncode == 130
