import numpy as np
import pytest

from ehrpipe.evaluation import bootstrap


def mean_interval(values, subject, seed=0):
    def statistic(rows, counts):
        return {"mean": counts @ values[rows] / counts.sum(axis=1)}

    rng = np.random.default_rng(seed)
    return bootstrap.bootstrap(statistic, subject, np.ones(len(values), bool), rng)["mean"]


def test_intervals_cover_the_truth_although_a_subjects_landmarks_go_together():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(100), 10)
    found = [mean_interval(rng.normal(size=100)[subject], subject, seed) for seed in range(300)]
    assert 0.91 < np.mean([each["low"] < 0 < each["high"] for each in found]) < 0.98


def test_resampling_a_share_of_the_subjects_keeps_the_value_and_the_width(monkeypatch):
    monkeypatch.setattr(bootstrap, "ENOUGH_LANDMARKS", 2_000)
    subject = np.repeat(np.arange(10_000), 2)
    values = np.random.default_rng(0).normal(size=10_000)[subject]
    found = mean_interval(values, subject)
    assert found["value"] == pytest.approx(values.mean(), abs=1e-9)
    assert found["high"] - found["low"] == pytest.approx(2 * 1.96 / 100, rel=0.2)
    assert (found["high"] + found["low"]) / 2 == pytest.approx(found["value"], abs=0.004)


def test_an_undefined_value_has_no_estimate():
    assert mean_interval(np.full(5, np.nan), np.arange(5)) is None
