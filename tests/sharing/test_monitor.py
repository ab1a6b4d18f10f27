"""The monitor's limits, on evaluations of a later year."""

import pytest

import ehrpipe
from ehrpipe.commands.monitor import Limits, find_breaches, watched
from tests.deliveries import LINEAR, hospital, run

pytestmark = pytest.mark.slow

LIMITS = Limits(0.5, 0.05, 0.5, 2, min_events=50)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitor")
    run("run", hospital(folder / "data"), folder / "out", *LINEAR, "task.horizons_days=[365]")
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
    later = ehrpipe.evaluate(data, model, tmp_path / "out", from_date=trained.since)
    found = find_breaches(later, trained.metrics, LIMITS)
    assert (found[0], [breach in line for line in found[1]]) == (judged, [True] * bool(breach))
