"""Work that is done side by side, or ahead of its consumer."""

import os
import signal
import threading

import polars  # noqa: F401, since it installs a handler of its own for Ctrl-C
import pytest

from ehrpipe.threads import in_threads, map_ahead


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


def test_ctrl_c_does_not_wait_for_a_job():
    released, ended = threading.Event(), threading.Event()

    def long_job():
        released.wait(30)
        ended.set()

    def interrupt():
        released.wait(0.5)  # so that the consumer is waiting by then
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        list(in_threads([long_job, interrupt], workers=2))
    assert not ended.is_set()
    released.set()
