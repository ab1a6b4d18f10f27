"""A constant hazard inside stays: there is nothing to learn, and no model may find anything."""

import numpy as np
import polars as pl
import pytest

import ehrpipe
from ehrpipe.simulation.mimic import simulate
from ehrpipe.simulation.ward import draw_ward, ward_risk
from tests.deliveries import run

TASK = """task={
  name: ward, landmarks: {every: 3h}, horizons_days: [6h, 12h],
  outcome: {event: death, until: discharge}}"""


@pytest.mark.parametrize("hours", [1, 12, 36])
def test_the_true_risk_holds_however_long_a_stay_has_lasted(hours):
    _, visits, _ = draw_ward(40_000, np.random.default_rng(0))
    left = visits.end_minute - visits.start_minute - 60 * hours
    dies = (visits.fatal & (left <= 12 * 60))[left > 0]
    assert dies.mean() == pytest.approx(ward_risk(0.5), abs=0.01)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ward")
    simulate(folder / "data", 700, scenario="ward")
    settings = (TASK, "splits.held_out=0.5", "training.cross_validate=false", "training.epochs=3")
    return folder, run("run", folder / "data", folder / "out", *settings)


@pytest.mark.slow
def test_the_default_models_auc_covers_a_half(study):
    for horizon in study[1].summary["metrics"]["horizons"].values():
        assert horizon["auc"]["low"] <= 0.5 <= horizon["auc"]["high"]
        assert horizon["auc"]["high"] - horizon["auc"]["low"] < 0.16
        assert horizon["baselines"][-1]["name"] == "time in the stay"
        for rival in (*horizon["members"], *horizon["baselines"]):
            assert rival["auc"]["value"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_an_alarm_is_counted_in_the_stays_and_deaths_of_the_labels(study):
    folder, result = study
    labels = result.labels().filter(split="held_out")
    alarms = result.summary["metrics"]["horizons"]["6h"]["alarms"]
    assert alarms["stays"] == labels["source_visit_id"].n_unique()
    assert alarms["episodes"] == labels.filter(event=1)["subject_id"].n_unique()
    assert alarms["patient_days"] == round(len(labels) / 8)
    truth = pl.read_parquet(folder / "data" / "truth.parquet")
    assert labels.join(truth, ["subject_id", "prediction_time"], "anti").is_empty()


@pytest.mark.slow
def test_a_frozen_model_is_judged_as_an_alarm_on_another_delivery(study, tmp_path):
    simulate(tmp_path / "data", 150, seed=1, scenario="ward")
    settings = ["evaluation={thresholds: [0.000001], silence_days: 3h}"]
    result = ehrpipe.evaluate(
        tmp_path / "data", study[0] / "out", tmp_path / "out", settings=settings
    )
    metrics = result.summary["metrics"]
    (row,) = metrics["horizons"]["12h"]["alarms"]["thresholds"]
    assert row["alerts"] == row["clock"]["alerts"] == metrics["landmarks"]
    assert (row["alerts_per_100_days"]["value"], row["caught"]["value"]) == (800, 1)
