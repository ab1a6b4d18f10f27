"""What a list's name says, and what the order of a task's lists does not."""

from datetime import date
from pathlib import Path

import pytest

from ehrpipe.commands.predict import ScoreFiles
from ehrpipe.config.task import Outcome, Task
from ehrpipe.registry.history import question


def test_the_order_of_its_codes_makes_no_other_task():
    first, again, other = (Task("t", Outcome(codes)) for codes in [("A", "B"), ("B", "A"), ("A",)])
    assert question(first) == question(again) != question(other)


@pytest.mark.parametrize("name", ["ward-2021-03-01.csv", "list_20210301.csv", "2021_03_01.parquet"])
def test_a_lists_name_gives_its_day_with_any_separator(name):
    assert ScoreFiles(Path(name)).named_day == date(2021, 3, 1)
