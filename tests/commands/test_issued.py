"""The record of what was issued."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store.folder import Folder
from ehrpipe.store.issue_rows import GONE, KEY, add_issue, remove_older, stored_rows, whole_rows
from ehrpipe.store.issues import Issue, Issues


def scores(first, last):
    numbers = np.arange(first, last)
    return pl.DataFrame(
        {
            "subject_id": [f"s{n}" for n in numbers],
            "prediction_time": np.datetime64("2020-01-01", "us") + numbers.astype("timedelta64[h]"),
            "risk_30d": np.sin(numbers) ** 2,
            "outcome": "death",
            "ward": [None if n % 2 else "A" for n in numbers],
        }
    )


def add(issues, rows, days_ago, model="000001-a"):
    issue_id = f"{datetime.now(UTC) - timedelta(days=days_ago):%Y%m%dT%H%M%S.%f}-0000"
    with issues.locked():
        add_issue(
            issues, Issue(issue_id, "t", "scores", model, None, None, len(rows), None, "me"), rows
        )
    return issue_id


def assert_holds(issues, issue_id, rows):
    assert_frame_equal(
        whole_rows(issues, issues.describe(issue_id)).drop(GONE).sort(KEY), rows.sort(KEY)
    )


@pytest.fixture
def issues(tmp_path):
    return Issues.of_task(Folder(tmp_path), "t")


def test_each_night_reads_back_whole_though_only_its_changes_are_stored(issues):
    revised = pl.when(pl.col("subject_id") == "s700").then(0.5).otherwise("risk_30d")
    nights = [scores(0, 1000), scores(5, 1010), scores(0, 1010).with_columns(risk_30d=revised)]
    ids = [add(issues, rows, 9 - n) for n, rows in enumerate(nights)]
    assert [len(issues.table(one)) for one in ids] == [1000, 15, 6]
    for one, rows in zip(ids, nights, strict=True):
        assert_holds(issues, one, rows)


@pytest.mark.parametrize(
    "change", [lambda rows: rows.drop("ward"), lambda rows: pl.concat([rows, rows.head(1)])]
)
def test_other_columns_or_repeated_landmarks_are_stored_whole(issues, change):
    add(issues, scores(0, 500), 2)
    assert_holds(issues, add(issues, change(scores(0, 500)), 1), change(scores(0, 500)))


def test_retention_removes_old_issues_and_leaves_the_later_ones_whole(issues):
    ids = [add(issues, scores(n, 500 + n), 40 - 10 * n) for n in range(4)]
    remove_older(issues, 25)
    assert list(issues.ids()) == ids[2:]
    assert_holds(issues, ids[3], scores(3, 503))
    assert "s1" not in pl.concat(stored_rows(issues, one) for one in ids[2:])["subject_id"]


def test_a_changed_byte_is_noticed_and_stops_no_later_scoring(issues):
    first = add(issues, scores(0, 500), 2)
    content = bytearray(issues.path(first).read_bytes())
    content[len(content) // 2] ^= 1
    issues.path(first).write_bytes(content)
    with pytest.raises(DamagedOutputError, match="Restore it from a backup"):
        issues.table(first)
    assert_holds(issues, add(issues, scores(0, 501), 1), scores(0, 501))
    assert issues.verify() == (2, [issues.path(first)])
