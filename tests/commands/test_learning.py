"""From raw tables to held-out AUC: signal is learnt, and noise is not."""

import polars as pl
import pytest

from ehrpipe import train
from ehrpipe.evaluation.ranking import auc
from ehrpipe.simulation.mimic import simulate
from tests.deliveries import run

pytestmark = pytest.mark.slow


def test_noise_in_records_beyond_the_window_gives_an_auc_of_a_half_for_every_kind(tmp_path):
    simulate(tmp_path / "data", 2000, scenario="noise")
    settings = ("model={size: tiny, max_length: 32}", "training.epochs=2", "splits.held_out=0.4")
    once = ("training.pretraining_epochs=1", "evaluation.baselines=false")
    result = run("run", tmp_path / "data", tmp_path / "out", *settings, *once)
    assert (result.tokens()["subject_id"].value_counts()["count"] > 32).mean() > 0.5
    horizon = result.summary["metrics"]["horizons"]["365"]
    assert [member["name"] for member in horizon["members"]] == ["behrt", "linear", "boosted"]
    assert result.summary["model"]["pretrained"]
    read = train(tmp_path / "out", settings=["model.kind=pretrained"]).summary["metrics"]
    for estimate in (m["auc"] for m in (horizon, read["horizons"]["365"], *horizon["members"])):
        half_width = (estimate["high"] - estimate["low"]) / 2
        assert half_width < 0.06
        assert estimate["value"] == pytest.approx(0.5, abs=1.5 * half_width + 1e-9)


def test_signal_is_learnt_with_default_settings(tmp_path):
    simulate(tmp_path / "data", 6000)
    result = run("run", tmp_path / "data", tmp_path / "out", "evaluation.baselines=false")
    truth = pl.read_parquet(tmp_path / "data" / "truth.parquet")
    rows = result.labels().join(truth, ["subject_id", "prediction_time"]).filter(split="held_out")
    best = auc(rows["risk_365d"].to_numpy(), (rows["event"] == 1).to_numpy())
    horizon = result.summary["metrics"]["horizons"]["365"]
    members = {member["name"]: member["auc"]["value"] for member in horizon["members"]}
    assert horizon["auc"]["low"] > 0.68
    assert min(horizon["auc"]["value"], members["linear"], members["boosted"]) > best - 0.025
    assert members["behrt"] > best - 0.035
