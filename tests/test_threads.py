"""Work that is done ahead of its consumer."""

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
