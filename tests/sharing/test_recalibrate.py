"""`recalibrate` gives a model a site's rates, and leaves its ranking alone."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import ehrpipe
from ehrpipe.errors import DataError, UsageError
from ehrpipe.evaluation.label_arrays import Landmarks
from ehrpipe.model.calibration import fit_outcome, rescaled, scaled
from ehrpipe.model.scoring import Scorer
from ehrpipe.simulation.mimic import simulate
from ehrpipe.simulation.scenarios import SCENARIOS
from ehrpipe.tensors.shards import open_shard
from tests.deliveries import LINEAR, hospital, run

HORIZONS = (30, 365)


def site(subjects, factor, competing=0.0):
    """Landmarks whose hazard is `factor` times the model's, and the model's risks for them."""
    draw = np.random.default_rng(0)
    hazard = np.exp(draw.normal(-7.5, 1, subjects))
    times = [
        draw.uniform(100, 700, subjects).clip(max=365),
        draw.exponential(1 / (factor * hazard)),
        draw.exponential(1 / (competing + 1e-12), subjects),
    ]
    zeros, index = np.zeros(subjects, np.int64), np.arange(subjects)
    landmarks = Landmarks(
        shard=zeros,
        visit_index=index,
        subject=index,
        person=index,
        duration_days=np.min(times, axis=0)[:, None],
        event=np.argmin(times, axis=0).astype(np.int8)[:, None],
        split=zeros,
        age_years=zeros,
        sex=zeros,
        is_new_subject=zeros == 0,
    )
    total = hazard[:, None] + competing
    return landmarks, hazard[:, None] / total * -np.expm1(-total * HORIZONS)


@pytest.mark.parametrize("competing", [0, 0.001])
def test_the_factor_is_the_sites_hazard_ratio_despite_censoring(competing):
    fit = fit_outcome(*site(20_000, 0.5, competing), 0, HORIZONS)
    assert fit.factors[1] == pytest.approx(0.5, rel=0.06)
    assert fit.gain[1]["observed_expected_before"]["high"] < 0.65
    assert fit.gain[1]["brier_difference"]["high"] < 0


def test_the_gain_is_measured_on_subjects_outside_the_fit():
    """Here one fold has all the events, so the others cannot teach it anything."""
    landmarks, risks = site(2000, 1)
    is_case = landmarks.event[:, 0] == 1
    landmarks = replace(landmarks, person=landmarks.person * 5 + ~is_case)
    gain = fit_outcome(landmarks, risks, 0, HORIZONS).gain[1]
    assert gain["factor"] == pytest.approx(1, rel=0.15) and gain["brier_difference"]["low"] > 0


def test_a_horizon_with_few_events_takes_the_factor_of_another():
    fit = fit_outcome(*site(500, 1), 0, HORIZONS)
    assert fit.factors[0] == fit.factors[1] != 1 and fit.gain[0]["fitted_at_days"] == 365
    assert fit_outcome(*site(50, 1), 0, HORIZONS).gain == []


def test_a_risk_never_falls_with_time_and_a_curve_meets_the_horizons():
    factors, days = np.array([[3.0, 0.5]]), (7, 30, 90, 365)
    risks = np.sort(np.random.default_rng(0).uniform(size=(200, 1, 4)) ** 4)
    curves = rescaled(risks, days, factors, HORIZONS)
    assert (np.diff(curves) >= 0).all()
    assert (curves[..., [1, 3]] == rescaled(risks[..., [1, 3]], HORIZONS, factors, HORIZONS)).all()
    assert (curves[..., 1] == scaled(risks[..., 1], 3.0)).all()


@pytest.mark.slow
def test_at_a_site_with_half_the_hazard_the_rates_are_mended_and_the_ranking_stays(
    model_zip, tmp_path, monkeypatch
):
    usual = SCENARIOS["signal"]
    halved = replace(usual.hazard, per_year=usual.hazard.per_year / 2)
    monkeypatch.setitem(SCENARIOS, "signal", replace(usual, hazard=halved))
    data = tmp_path / "site"
    simulate(data, 1500, seed=2)
    model = ehrpipe.recalibrate(data, model_zip, tmp_path / "new.zip")
    before, after = (
        ehrpipe.evaluate(data, path, tmp_path / "out") for path in (model_zip, tmp_path / "new.zip")
    )
    old, new = (run.summary["metrics"]["horizons"]["365"] for run in (before, after))
    assert old["observed_expected"]["high"] < 0.8
    assert 0.95 < new["observed_expected"]["value"] < 1.05 and new["auc"] == old["auc"]
    for column in ("risk_30d", "risk_90d", "risk_365d"):
        assert after.predictions()[column].rank().equals(before.predictions()[column].rank())
    gain = model.summary["site_rates"]["mortality"][-1]
    assert 0.95 < gain["observed_expected_after"]["value"] < 1.05
    assert gain["brier_difference"]["high"] < 0 and "not fitted on" in model.card

    again = ehrpipe.recalibrate(data, tmp_path / "new.zip", tmp_path / "again.zip")
    assert again.card.count("## Recalibration") == 1
    risks = again.predict(data)["risk_365d"].to_numpy()
    assert risks == pytest.approx(after.predictions()["risk_365d"].to_numpy(), rel=1e-5)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_landmarks_that_the_model_learnt_from_set_no_rates(simulated, out, tmp_path):
    with pytest.raises(DataError, match="learnt from do not count"):
        ehrpipe.recalibrate(simulated, out, tmp_path / "new.zip")


@pytest.mark.slow
def test_an_any_outcome_stays_above_its_parts_whatever_the_sites_rates(tmp_path):
    data = hospital(tmp_path / "data", 200)
    (data / "events.csv").write_text(
        "id,visit,code,time\n" + "".join(f"s{n},,STROKE,2020-01-15\n" for n in range(0, 200, 3))
    )
    task = "task.outcomes={death: death, stroke: {codes: STROKE}, either: {any: [death, stroke]}}"
    trained = run("run", data, tmp_path / "out", *LINEAR, task, "task.horizons_days=[30, 365]")
    risks = trained.predictions().filter(pl.len().over("subject_id", "prediction_time") == 3)
    risks = risks.select("risk_30d", "risk_365d").to_numpy().reshape(-1, 3, 2)
    assert len(risks) == 200 and (risks[:, 2] == risks.max(axis=1)).all()

    scorer = Scorer(tmp_path / "out" / trained.summary["model"]["folder"])
    scorer.calibration = scorer.calibration.at_site([[3, 3], [1, 1], [0.1, 0.1]])
    shard = open_shard(next((tmp_path / "out/store/shards").iterdir()))
    curves = scorer.curves(shard, np.arange(20))
    assert (curves[:, 2] == curves.max(axis=1)).all()


@pytest.mark.slow
def test_too_few_outcomes_or_the_models_own_name_write_nothing(model_zip, tmp_path):
    simulate(tmp_path / "site", 30, seed=2)
    with pytest.raises(DataError, match="Too few outcomes"):
        ehrpipe.recalibrate(tmp_path / "site", model_zip, tmp_path / "new.zip")
    with pytest.raises(UsageError, match="the model itself"):
        ehrpipe.recalibrate(tmp_path / "site", model_zip, model_zip)
    assert [path.name for path in tmp_path.iterdir()] == ["site"]
