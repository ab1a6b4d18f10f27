"""The monitor's judgement, on simulated hospitals whose true risks are known."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from ehrpipe.engine.request import Limits
from ehrpipe.evaluation.monitoring import Monitored, watch
from ehrpipe.evaluation.ranking import auc
from ehrpipe.report.monitor_page import render_monitor

START, DAYS = datetime(2024, 1, 1), 30
END = START + timedelta(days=365)


def hospital(seed, expected=200, factor=1.0, during=(0, 365), is_shuffled=False):
    """A year of landmarks, about two a subject. `during` these days the hazard is changed.

    The labels run on past the year's end, and the model's held-out AUC is its true one.
    """
    draw = np.random.default_rng(seed)
    count = round(expected / 0.0733)
    subject, day = draw.integers(0, count // 2, count), draw.uniform(0, 365, count)
    hazard = 0.05 / DAYS * np.exp(draw.normal(0, 0.95, count // 2))[subject]
    risk, until = 1 - np.exp(-hazard * DAYS), draw.exponential(1 / hazard)
    true_auc = auc(risk, until <= DAYS)
    is_changed = (during[0] <= day) & (day < during[1])
    until = np.where(is_changed, draw.permutation(until) if is_shuffled else until / factor, until)
    lost = np.minimum(draw.exponential(600, count), DAYS)
    return pl.DataFrame(
        {
            "subject_id": subject.astype(str),
            "prediction_time": np.datetime64(START, "us") + (day * 86_400).astype("timedelta64[s]"),
            "outcome": "readmission",
            "days": float(DAYS),
            "risk": risk,
            "held_out_auc": true_auc,
            "duration_days": np.minimum(until, lost),
            "event": (until <= lost).astype(np.int8),
        }
    )


def breaches(rows, end=END, limits=None):
    limits = limits or Limits()
    [found] = watch(rows, end, limits)
    assert found.judged_until
    return list(found.breaches(limits))


def test_it_is_quiet_in_hospitals_that_do_not_change_and_fails_where_the_hazard_doubles():
    assert np.mean([hospital(seed)["risk"].sum() for seed in range(20)]) == pytest.approx(200, 0.02)
    assert sum(bool(breaches(hospital(seed))) for seed in range(20)) <= 1
    assert sum(bool(breaches(hospital(seed, factor=2))) for seed in range(20)) >= 18


def test_a_good_year_does_not_hide_a_late_decay():
    [line] = breaches(hospital(0, 2000, factor=2, during=(305, 365)))
    assert "observed over expected" in line
    [line] = breaches(hospital(0, 2000, is_shuffled=True, during=(305, 365)))
    assert "the AUC is" in line


def test_a_bad_year_does_not_hide_a_recovery():
    assert breaches(hospital(0, 2000, factor=2, during=(0, 270))) == []


def test_outcomes_that_stop_coming_are_a_breach_once_enough_were_expected():
    [line] = breaches(hospital(0, factor=1e-9))
    assert "is 0.00 (0.00 to 0.0" in line and "still delivered" in line
    assert watch(hospital(0, 30, factor=1e-9), END, Limits())[0].judged_until is None


def test_nothing_after_the_end_of_the_data_counts():
    rows, end = hospital(0, 1000), START + timedelta(days=200)
    is_later = pl.col("prediction_time") + pl.duration(days="duration_days") > end + timedelta(1)
    unknown = rows.with_columns(
        duration_days=pl.when(is_later).then(DAYS).otherwise("duration_days"),
        event=pl.when(is_later).then(0).otherwise("event"),
    )
    assert watch(unknown, end, Limits()) == watch(rows, end, Limits())


def test_the_landmarks_of_one_episode_count_as_one_outcome():
    hours = pl.DataFrame({"hour": range(24)})
    rows = hospital(0, 20).join(hours, how="cross")
    rows = rows.with_columns(
        pl.col("prediction_time") - pl.duration(hours="hour"),
        (pl.col("duration_days") + pl.col("hour") / 24).clip(0, DAYS),
    )
    assert watch(rows, END, Limits())[0].judged_until is None


def test_the_report_draws_three_figures_and_escapes_names():
    rows = hospital(0, 2000, factor=2, during=(305, 365)).with_columns(outcome=pl.lit("<b>"))
    watched, at = watch(rows, END, Limits()), "2025-01-01T06:00:00+00:00"
    page = render_monitor(Monitored("t", "000001", at, Limits(), END, True, 0, [], watched, 0))
    assert page.count("<svg") == 3 and "<b>" not in page
    assert "The model is outside its limits." in page


def test_a_small_hospital_is_judged_on_as_many_years_as_it_needs():
    def over_20_years(rows):
        return rows.with_columns(prediction_time=START + (pl.col("prediction_time") - START) * 20)

    end = START + (END - START) * 20
    assert all(breaches(over_20_years(hospital(seed, factor=2)), end) for seed in range(10))
