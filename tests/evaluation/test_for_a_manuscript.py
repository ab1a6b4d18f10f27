import numpy as np
import pytest
from scipy import special

from ehrpipe.evaluation.calibration_fit import smooth_calibration
from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.report.manuscript.sample_size import r_squared_of, subjects_needed


def test_rileys_criteria_give_the_worked_example_of_pmsampsize():
    assert list(subjects_needed(24, 0.174, 0.288).values()) == [623, 662, 221]
    assert r_squared_of(0.89, 0.174) == pytest.approx(0.2902, abs=0.003)  # which simulates it


def censored_cohort(truth, size=4000):
    """Half are censored at a time that has nothing to do with their risk."""
    rng = np.random.default_rng(0)
    risk = special.expit(rng.normal(-1, 1, size))
    occurs = np.where(rng.random(size) < truth(risk), rng.uniform(0, 30, size), np.inf)
    leaves = np.minimum(rng.uniform(0, 60, size), 30)
    known = Outcomes(np.minimum(occurs, leaves), 1 * (occurs <= leaves), 30)
    return risk, Sample(known, np.arange(size))


@pytest.mark.parametrize("truth", [lambda risk: risk, lambda risk: risk / 2])
def test_the_smooth_curve_finds_the_true_risk_through_censoring(truth):
    curve = smooth_calibration(*censored_cohort(truth))
    inside = [found["low"] <= truth(risk) <= found["high"] for risk, found in curve]
    assert np.mean(inside) > 0.9 and curve[15][1]["high"] - curve[15][1]["low"] < 0.07


def test_the_curve_leaves_out_the_extremes_and_equal_risks_have_none():
    risk, sample = censored_cohort(lambda risk: risk, 200)
    curve = smooth_calibration(risk, sample, fewest=11)
    assert min((risk < curve[0][0]).sum(), (risk > curve[-1][0]).sum()) >= 11
    assert smooth_calibration(np.full(200, 0.3), sample) == []
