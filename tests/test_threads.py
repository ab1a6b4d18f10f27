"""Work that is done side by side, or ahead of its consumer."""

import subprocess
import sys
import threading

import pytest

from ehrpipe.threads import map_ahead


def test_results_keep_their_order_when_a_later_item_is_done_first():
    second_is_done = threading.Event()

    def work(number):
        if number == 0:
            assert second_is_done.wait(60)
        second_is_done.set()
        return number * 10

    assert list(map_ahead(work, range(5), threads=2)) == [0, 10, 20, 30, 40]


def test_only_a_few_items_are_taken_ahead():
    items = iter(range(100))
    assert next(map_ahead(str, items, threads=2)) == "0"
    assert next(items) == 3


def test_an_error_reaches_the_consumer_at_its_item():
    results = map_ahead(int, ["1", "x", "3"], threads=2)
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
