"""The monitor's limits, on evaluations of a later year."""

from datetime import datetime

import pytest

import ehrpipe
from ehrpipe.commands.monitor import Limits, days_overdue, find_breaches, watched
from ehrpipe.store.documents import write_document
from tests.deliveries import LINEAR, hospital, run

pytestmark = pytest.mark.slow

LIMITS = Limits(0.5, 0.05, 0.5, 2, min_events=50)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitor")
    data = hospital(folder / "data")
    with (data / "subjects.csv").open("a") as subjects, (data / "visits.csv").open("a") as visits:
        subjects.write("typo,1950-01-01,\n")
        visits.write("typo,typo,2220-01-01,2220-01-05\n")
    run("run", data, folder / "out", *LINEAR, "task.horizons_days=[365]")
    return folder / "out"


@pytest.mark.parametrize(
    ("subjects", "death_rates", "judged", "breach"),
    [
        (1200, (0.7, 0.1), 1, None),
        (1200, (0.0, 0.0), 1, "0 landmarks have the outcome"),
        (40, (0.0, 0.0), 0, None),
    ],
)
def test_outcomes_that_stop_coming_are_a_breach_once_enough_were_expected(
    model, tmp_path, subjects, death_rates, judged, breach
):
    data, trained = hospital(tmp_path / "data", subjects, 2021, death_rates), watched(model, None)
    later = ehrpipe.evaluate(data, model, tmp_path / "out", from_date=trained.from_date)
    found = find_breaches(later, trained.metrics, LIMITS)
    assert (found[0], [breach in line for line in found[1]]) == (judged, [True] * bool(breach))


def test_it_starts_where_the_training_data_ended_whatever_was_mistyped(model):
    assert watched(model, None).from_date == datetime(2020, 1, 6)


def test_it_is_overdue_by_the_clock_or_by_the_span_of_the_new_landmarks(model, tmp_path):
    out = tmp_path / "out"
    note = out / "tasks" / "mortality" / "ehrpipe-monitor.json"
    data = hospital(tmp_path / "data", 40, 2021)
    with (data / "subjects.csv").open("a") as subjects, (data / "visits.csv").open("a") as visits:
        subjects.write("later,1950-01-01,\n")
        visits.write("later,later,2023-01-01,2023-01-05\n")
    later = ehrpipe.evaluate(data, model, out, from_date=watched(model, None).from_date)
    assert days_overdue(out, later, is_judged=False) == 730 - 365
    write_document(note, {"since": "2000-01-01T00:00:00+00:00"})
    assert days_overdue(out, later, is_judged=False) > 20 * 365
    assert (days_overdue(out, later, is_judged=True), note.exists()) == (0, False)
