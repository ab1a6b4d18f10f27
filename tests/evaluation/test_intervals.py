import numpy as np
import pytest

from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.evaluation.decisions import at_thresholds
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.evaluation.metrics import brier_score, estimate_metrics, fit_logistic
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
        (alert,) = at_thresholds(*drawn, [0.3])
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
