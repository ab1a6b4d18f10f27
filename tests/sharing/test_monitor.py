"""The monitor on a folder in service: which risks it judges, and when it cannot."""

import shutil
from datetime import datetime, timedelta

import polars as pl
import pytest

import ehrpipe
from ehrpipe.api import carry_out
from ehrpipe.commands import monitor, upkeep
from ehrpipe.config.mapping import FollowUp
from ehrpipe.engine.request import Limits, MonitorRequest
from ehrpipe.errors import DataError
from ehrpipe.store.documents import read_document, write_document
from ehrpipe.store.folder import Folder
from tests.deliveries import LINEAR, hospital, run

pytestmark = pytest.mark.slow

SETTINGS = (*LINEAR, "task.horizons_days=[365]")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitor")
    data = hospital(folder / "data")
    with (data / "subjects.csv").open("a") as subjects, (data / "visits.csv").open("a") as visits:
        subjects.write("typo,1950-01-01,\n")
        visits.write("typo,typo,2220-01-01,2220-01-05\n")
    run("run", data, folder / "out", *SETTINGS)
    return folder / "out"


@pytest.fixture
def model(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "out")


def look(data, model, **limits):
    request = MonitorRequest(data, model, model / "monitor")
    return carry_out(monitor.planned(request, Limits(**limits)), prefect=False)


def test_it_starts_where_the_training_data_ended_whatever_was_mistyped(trained):
    assert monitor.day_after_training(trained, "1") == datetime(2020, 1, 6)


def test_a_model_that_learnt_the_outcomes_does_not_clear_the_risks_that_were_issued(
    model, tmp_path
):
    data = hospital(tmp_path / "later", year=2021, death_rates=(0.1, 0.7))
    first = ehrpipe.predict(data, model)["model"][0]
    run("run", data, model, *SETTINGS, "scoring.promotion=always", accept_drift=True)
    ehrpipe.train(model, settings=["training.seed=1", "scoring.promotion=always"])
    ehrpipe.predict(data, model)
    upkeep.clean(Folder.open(model))
    with pytest.raises(DataError, match=r"the AUC is 0\.[12]"):
        look(data, model)
    found = read_document(model / "monitor/tasks/mortality/ehrpipe-monitor.json")
    assert found["is_of_issued"]
    assert found["models"] == [[first, "2021-01-05", "2021-01-05", 1200]]


def test_where_nothing_was_issued_it_judges_the_current_model_until_the_data_stands_still(
    model, tmp_path
):
    data = hospital(tmp_path / "later", year=2021)
    found = look(data, model)
    assert (found.found.is_judged, found.found.is_of_issued) == (True, False)
    assert found.to_dict()["metrics"]["landmarks"] == 1200 and found.report.is_file()
    state = found.report.with_name("ehrpipe-monitor.json")
    write_document(state, read_document(state) | {"since": "2000-01-01T00:00:00+00:00"})
    with pytest.raises(DataError, match="No newer landmark has reached a horizon"):
        look(data, model)


def test_just_after_a_training_there_is_nothing_to_judge_and_no_failure(model, tmp_path):
    data = hospital(tmp_path / "same")
    ehrpipe.predict(data, model)
    assert "was not judged" in look(data, model).lines()[0]


def test_a_late_first_look_with_too_few_outcomes_is_overdue(model, tmp_path):
    data = hospital(tmp_path / "later", 40, 2021)
    with (data / "subjects.csv").open("a") as subjects, (data / "visits.csv").open("a") as visits:
        subjects.write("later,1950-01-01,\n")
        visits.write("later,later,2023-01-01,2023-01-05\n")
    with pytest.raises(DataError, match="not been judged for 730 days"):
        look(data, model)


def test_follow_up_that_runs_into_the_future_ends_with_the_data():
    times = [datetime(2024, 1, 1) + timedelta(days=n) for n in range(60)]
    labels = pl.DataFrame({"subject_id": map(str, times), "prediction_time": times})
    labels = labels.with_columns(duration_days=365.0, event=0)
    assert monitor.data_end(labels, FollowUp(days_after_landmark=365), 0) == times[-1]
    assert monitor.data_end(labels, FollowUp("2999-01-01"), 7) == times[-8]
