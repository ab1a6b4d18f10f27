"""The record of what was issued."""

import errno
import getpass
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ehrpipe
from ehrpipe.commands import upkeep
from ehrpipe.errors import DamagedOutputError
from ehrpipe.registry.issued import ModelNote, _last_landmark, first_risks
from ehrpipe.store.folder import Folder
from ehrpipe.store.issue_rows import (
    GONE,
    KEY,
    add_issue,
    merged,
    of_subjects,
    remove_older,
    stored_rows,
    whole_rows,
)
from ehrpipe.store.issues import Issue, Issues
from tests.deliveries import LINEAR, hospital, run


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


def add(issues, rows, days_ago, model="000001-a", kind="scores", as_of=None):
    issue_id = f"{datetime.now(UTC) - timedelta(days=days_ago):%Y%m%dT%H%M%S.%f}-{kind}-0000"
    issue = Issue(issue_id, "t", kind, model, as_of, None, len(rows), None, "me")
    with issues.locked():
        add_issue(issues, issue, rows)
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
    assert [len(stored_rows(issues, one)) for one in ids] == [1000, 15, 6]
    for one, rows in zip(ids, nights, strict=True):
        assert_holds(issues, one, rows)


def test_requests_for_one_subject_do_not_make_the_next_night_whole(issues):
    add(issues, scores(0, 500), 3)
    for number in range(20):
        add(issues, scores(number, number + 1), 2, kind="subject")
    assert len(stored_rows(issues, add(issues, scores(0, 501), 1))) == 1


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


def test_retention_opens_no_request_for_one_subject(issues, monkeypatch):
    add(issues, scores(0, 500), 9)
    ids = [add(issues, scores(0, 500), days, kind="subject") for days in (8, 2, 1)]
    monkeypatch.delattr(Issues, "read")
    remove_older(issues, 5)
    assert list(issues.ids()) == ids[1:]


def test_an_issue_that_expires_while_they_are_read_is_no_damage(issues):
    ids = [add(issues, scores(n, n + 1), 3 - n / 1e6) for n in range(3)]
    reading = issues.each()
    next(reading)
    issues.path(ids[1]).unlink()
    assert [issue.id for issue, _ in reading] == ids[2:]


def test_a_clock_that_was_put_back_damages_nothing(issues):
    add(issues, scores(0, 500), 1)
    add(issues, scores(0, 501), 2)
    assert issues.verify() == (2, [])


def test_a_subject_is_followed_through_the_changes_and_not_taken_for_a_longer_id(issues):
    nights = [scores(10, 500), scores(0, 500), scores(0, 501), scores(2, 501)]
    ids = [add(issues, rows, 9 - n) for n, rows in enumerate(nights)]
    add(issues, scores(0, 1).clear(), 1, kind="subject")
    found = {issue.id: len(merged(chain)) for issue, chain in of_subjects(issues, ["s1"])}
    assert found == {ids[1]: 1, ids[2]: 1, ids[3]: 0}
    issues.path(ids[0]).unlink()
    with pytest.raises(DamagedOutputError, match=ids[0]):
        list(of_subjects(issues, ["s1"]))


def test_a_mistyped_date_is_not_the_time_of_the_scores():
    typo = scores(0, 1).with_columns(prediction_time=datetime(2220, 1, 1))
    assert _last_landmark(pl.concat([scores(1, 241), typo]), "latest") == "2020-01-11T00:00:00"


def test_a_changed_byte_is_noticed_and_stops_no_later_scoring(issues):
    first = add(issues, scores(0, 500), 2)
    content = bytearray(issues.path(first).read_bytes())
    content[len(content) // 2] ^= 1
    issues.path(first).write_bytes(content)
    with pytest.raises(DamagedOutputError, match="Restore it from a backup"):
        issues.read(first)
    assert_holds(issues, add(issues, scores(0, 501), 1), scores(0, 501))
    assert issues.verify() == (2, [issues.path(first)])


def noted(issues, model, learnt_until, event="death", horizons=(30,)):
    task = {"name": "t", "outcome": {"event": event}, "horizons_days": list(horizons)}
    with issues.locked():
        (note := ModelNote(task, learnt_until, {})).save(issues, model)
    return note


def test_a_landmark_is_judged_by_the_first_risk_of_a_model_that_had_not_reached_it(issues):
    noted(issues, "other", "2019-01-01", event="next_visit")
    noted(issues, "first", "2020-01-01T01:00")
    current = noted(issues, "second", "2020-01-01T05:00", horizons=(30, 90))
    add(issues, scores(0, 9), 3, "other")
    add(issues, scores(0, 4), 2, "first")
    add(issues, scores(0, 8), 1, "second")
    assert first_risks(issues, current).select("subject_id", "model").rows() == [
        ("s2", "first"),
        ("s3", "first"),
        ("s6", "second"),
        ("s7", "second"),
    ]


@pytest.mark.parametrize(("kind", "judged"), [("scores", 100), ("worklist", 72), ("subject", 0)])
def test_a_landmark_that_was_chosen_long_after_it_is_not_judged(issues, kind, judged):
    note = noted(issues, "m", "2019-01-01")
    add(issues, scores(0, 100), 1, "m", kind, as_of="2020-01-05T04:00")
    assert len(first_risks(issues, note)) == judged


def test_a_model_whose_note_is_damaged_is_not_passed_over_in_silence(issues, caplog):
    note = noted(issues, "m", "2019-01-01")
    add(issues, scores(0, 9), 1, "m")
    assert issues.verify() == (2, [])
    issues.note_path("m").write_text("{}")
    assert issues.verify() == (2, [issues.note_path("m")])
    assert first_risks(issues, note).is_empty() and "risks are not judged" in caplog.text


def test_each_issue_of_a_day_is_fresh_by_its_own_time(issues):
    note = noted(issues, "m", "2019-01-01")
    add(issues, scores(0, 1), 1.000002, "m", "latest", as_of="2021-01-01")
    add(issues, scores(1, 2), 1.000001, "m", "latest", as_of="2020-01-02")
    add(issues, scores(0, 1).clear(), 1, "m", "subject")
    assert first_risks(issues, note)["subject_id"].to_list() == ["s1"]


@pytest.mark.slow
def test_scores_lists_and_promotions_outlast_their_models(tmp_path, monkeypatch, caplog):
    data, out = hospital(tmp_path / "data", 300), tmp_path / "out"
    run("run", data, out, *LINEAR)
    scored = ehrpipe.predict(data, out)
    listed = ehrpipe.predict(data, out, tmp_path / "list.csv", worklist=True, top=5, reasons=1)
    ehrpipe.predict(data, out, settings=["output.keep_issued=false"])
    ehrpipe.export_model(out, tmp_path / "model.zip", allow_rare=True).predict(data)
    for seed in (1, 2):
        settings = [f"splits.seed={seed}", "scoring.promotion=always", "output.keep_runs=1"]
        run("run", data, out, *LINEAR, *settings)
    upkeep.clean(Folder.open(out))
    ehrpipe.rollback(out)

    first, second = ehrpipe.issued(out).to_dicts()
    assert (first["kind"], first["rows"], first["model"]) == ("scores", 300, scored["model"][0])
    assert (second["to"], second["as_of"]) == (str(tmp_path / "list.csv"), listed["as_of"][0])
    assert first["data_digest"] == second["data_digest"] is not None
    assert_frame_equal(ehrpipe.issued_scores(out, first["issue"]).drop("issue"), scored)
    kept = ehrpipe.issued_scores(out).drop("issue")
    assert_frame_equal(kept.head(5), listed)
    assert kept["rank"].null_count() == len(kept) - 5 > 0
    assert len(ehrpipe.issued_scores(out, subject=listed["subject_id"][0])) == 2
    assert ehrpipe.issued_scores(out, subject="nobody").is_empty()
    decisions = ehrpipe.promotions(out)
    assert [one.action for one in decisions] == ["promoted"] * 3 + ["rolled back"]
    assert all(one.by.startswith(f"{getpass.getuser()}@") for one in decisions)

    def read_only(_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Issues, "locked", read_only)
    assert len(ehrpipe.predict(data, out)) == 300
    assert "keeps no record of these scores" in caplog.text
