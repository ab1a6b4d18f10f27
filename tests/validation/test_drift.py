"""A delivery is compared with the last good one, and like with like."""

import shutil

import polars as pl
import pytest

from ehrpipe.config.settings import ValidationSettings
from ehrpipe.validation.checks import limits
from ehrpipe.validation.drift import drift_measures
from tests.deliveries import checks, raised, refused, validate
from tests.validation.tables import cells, clean_tables, written

SNAPSHOT = {"rows": {}, "codes": {}, "task": "same", "landmarks": 1000, "outcomes": 200}
OTHER_TASK = "task={name: back, outcome: next_visit, horizons_days: 90}"


def drifted(now, before):
    measures = drift_measures(SNAPSHOT | now, SNAPSHOT | before)
    return {measure.name: measure.failed for measure in measures if measure.failed}


@pytest.mark.parametrize(
    ("before", "now", "fails"),
    [(200, 60, True), (200, 140, False), (200, 600, False), (20, 8, False)],
)
def test_only_a_clear_fall_of_the_event_rate_by_more_than_half_fails(before, now, fails):
    rate = drift_measures(SNAPSHOT | {"outcomes": now}, SNAPSHOT | {"outcomes": before})[-1]
    assert (rate.failed / rate.total > limits(rate, ValidationSettings())[1]) == fails


def test_a_change_of_coding_shows_as_new_vanished_and_shifted_codes():
    found = drifted({"codes": {"DX": 480, "POT": 480}}, {"codes": {"DX": 480, "K": 480}})
    assert found == {"new_codes": 1, "vanished_codes": 1, "code_frequencies": 480}


def test_another_tasks_outcomes_and_cohort_table_are_no_baseline():
    now = {"rows": {"visits": 10, "landmarks": 10}, "outcomes": 20}
    before = {"rows": {"visits": 50, "landmarks": 50}}
    of_task = {"rows_lost:landmarks": 40, "event_rate": 180}
    assert drifted(now, before) == {"rows_lost:visits": 40} | of_task
    assert drifted(now, before | {"task": "other"}) == {"rows_lost:visits": 40}


@pytest.fixture(scope="module")
def first_delivery(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    validate(written(folder / "data", clean_tables()), folder / "out")
    return folder / "out"


@pytest.fixture
def next_delivery(first_delivery, tmp_path):
    out = shutil.copytree(first_delivery, tmp_path / "out")

    def of(table, change):
        tables = clean_tables()
        return written(tmp_path / "data", tables | {table: change(tables[table])}), out

    return of


@pytest.mark.slow
def test_a_halved_table_fails_until_it_is_accepted(next_delivery):
    halved = next_delivery("events", lambda t: t.head(480))
    for _ in range(2):  # a failed run is no baseline
        assert "rows_lost:events: 480 of 960 rows" in refused(*halved)
    assert validate(*halved, accept_drift=True).summary["status"] == "passed"
    assert set(validate(*halved).summary["stages"].values()) == {"cached"}
    later = next_delivery(
        "events", lambda t: t.head(470).with_columns(pl.col("code").replace("K", "POT"))
    )
    summary = validate(*later).summary
    assert checks(summary)["rows_lost:events"] == ("pass", 10, 480)
    assert raised(summary)["vanished_codes"] == 1


@pytest.mark.slow
def test_deaths_that_stop_arriving_show_although_another_task_ran_in_between(next_delivery):
    fewer = next_delivery("subjects", cells("death", None, range(120)))
    other = checks(validate(*fewer, OTHER_TASK).summary)
    assert other["event_rate"][0] == "not_applicable"
    assert other["rows_lost:subjects"] == ("pass", 0, 240)
    assert raised(validate(*fewer).summary)["event_rate"] == 60
