import numpy as np
import pytest

from ehrpipe.evaluation.calibration_fit import fit_logistic
from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.evaluation.decisions import at_thresholds, observed_curve
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.evaluation.metrics import brier_score, estimate_metrics
from ehrpipe.evaluation.ranking import concordance, weighted_auc


def cohort(subjects, seed):
    """A subject's landmarks share a fate, and a fifth are censored or have a competing event."""
    rng = np.random.default_rng(seed)
    subject = np.repeat(np.arange(subjects), rng.geometric(0.4, subjects))
    rate = 0.25 * np.exp(rng.normal(size=subjects))
    years = rng.exponential([np.full(subjects, 2), 1 / rate, np.full(subjects, 8)])
    event = np.where(years.min(0) > 1, 0, years.argmin(0))
    known = Outcomes(years.min(0).clip(max=1)[subject], event[subject], 1)
    return -np.expm1(-rate[subject] * rng.uniform(0.5, 1.5, len(subject))), known, subject


def test_intervals_cover_the_truth_although_a_subjects_landmarks_go_together():
    def figures(subjects, seed):
        drawn = cohort(subjects, seed)
        (alert,) = at_thresholds(drawn[0], Sample(*drawn[1:]), [0.3])
        return estimate_metrics(*drawn) | {
            k: alert[k] for k in ("sensitivity", "ppv", "net_benefit")
        }

    found = [figures(250, seed) for seed in range(1, 201)]
    for name, truth in figures(40_000, 0).items():
        covered = [each[name]["low"] < truth["value"] < each[name]["high"] for each in found]
        assert 0.91 <= np.mean(covered) <= 0.99, name


@pytest.mark.parametrize(
    "statistic",
    [
        concordance,
        weighted_auc,
        brier_score,
        lambda risk, sample: fit_logistic(np.stack([risk * 0 + 1, risk]), sample)[1],
    ],
)
def test_a_subjects_influence_is_what_one_more_copy_of_it_changes(statistic):
    risk, known, subject = cohort(40, 0)
    risk, days = risk.round(1), known.duration_days.round(1)  # with ties
    known = Outcomes(days, known.event, 1, fold=subject % 2)
    copies, numbers = 200, np.arange(len(risk))

    def on(rows):
        return statistic(risk[rows], Sample(known[rows], subject[rows]))

    whole = on(numbers.repeat(copies))
    changes = [
        on(numbers.repeat(copies + (subject == who))).value - whole.value for who in range(15)
    ]
    assert np.multiply(changes, copies) == pytest.approx(whole.influence[:15], rel=0.01, abs=1e-5)


def test_an_undefined_value_has_no_estimate():
    sample = Sample(*cohort(5, 0)[1:])
    assert (sample.total() / (sample.total() * 0)).as_number() is None


def ten_cases_and_ten_controls():
    is_case = np.arange(20) < 10
    return is_case, Outcomes(np.where(is_case, 0.5, 1), 1 * is_case, 1), np.arange(20)


def test_risks_that_part_a_few_cases_from_the_controls_are_not_claimed_to_be_perfect():
    is_case, known, subject = ten_cases_and_ten_controls()
    found = estimate_metrics(1.0 * is_case, known, subject, {"equal": np.full(20, 0.3)})
    certain = pytest.approx({"value": 1, "low": 0.025 ** (1 / 10), "high": 1})
    assert found["auc"] == certain and found["concordance"] == certain
    assert found["brier"]["high"] > 0 and found["brier_skill"]["low"] < 1
    assert found["equal/auc_difference"]["low"] < 0.5
    assert found["equal/auc"] == {"value": 0.5, "low": 0.5, "high": 0.5}


def test_no_interval_leaves_the_range_of_its_metric():
    is_case, known, subject = ten_cases_and_ten_controls()
    risk = np.where(is_case, 0.99, 0.01)
    risk[0] = 0.005
    found = estimate_metrics(risk, known, subject, {"reversed": 1 - risk})
    assert found["brier_skill"]["high"] == found["reversed/auc_difference"]["high"] == 1
    assert found["reversed/brier_difference"]["low"] == -1
    (alert,) = at_thresholds(risk[:11], Sample(known, subject)[subject < 11], [0.1])
    assert alert["net_benefit"]["high"] == alert["net_benefit_of_all"]["high"] == 1


def test_a_risk_of_none_rests_only_on_the_subjects_who_are_still_followed():
    known = Outcomes(np.repeat([10.0, 30], [90, 10]), np.zeros(100, int), 30)
    early, late = observed_curve(Sample(known, np.arange(100)), [5, 30])
    assert [early["high"], late["high"]] == pytest.approx(1 - 0.025 ** np.array([0.01, 0.1]))


def test_the_landmarks_of_a_single_subject_give_no_certain_share():
    known = Outcomes(np.array([5.0, 30, 30, 30]), np.array([1, 0, 0, 0]), 30)
    (share,) = observed_curve(Sample(known, np.zeros(4, int)), [30])
    assert share["low"] < 0.01 and share["high"] > 0.98
