"""How members are weighed, and how their mean is calibrated."""

import numpy as np
import pytest

from ehrpipe.model.blend import weigh_members
from ehrpipe.model.calibration import calibrate, worth_scoring
from tests.evaluation.cohorts import draw_landmarks, landmarks_of

EDGES = (0, 30, 365)
TUNING, TRUTH = draw_landmarks(2_000)
NEAR = TRUTH * np.random.default_rng(1).uniform(0.97, 1.03, TRUTH.shape)
FLAT = np.full_like(TRUTH, TRUTH.mean())


def mean_risk(landmarks, days=365):
    """After calibrating logits that are alike for all, and the calibration."""
    logits = np.full((len(landmarks), 1, 2, 2), -2.0)
    calibration = calibrate(landmarks, landmarks, logits, EDGES, [(30, 365)])
    return calibration.risks(logits, EDGES, [days], {}).mean(), calibration


def test_the_mean_risk_becomes_the_incidence_under_censoring_and_a_competing_event():
    landmarks, truth = draw_landmarks(6_000)
    assert mean_risk(landmarks)[0] == pytest.approx(truth.mean(), rel=0.05)


def test_outcomes_that_bunch_at_the_end_of_a_time_bin_are_not_underpredicted():
    landmarks = landmarks_of([360] * 70 + [365] * 30, [1] * 70 + [0] * 30)
    assert mean_risk(landmarks)[0] == pytest.approx(0.7, abs=1e-3)


def test_a_horizon_that_nobody_is_followed_to_gives_way_to_a_shorter_one():
    landmarks = landmarks_of([20] * 60 + [100] * 140, [1] * 60 + [0] * 140)
    assert mean_risk(landmarks, 30)[0] == pytest.approx(0.3, abs=1e-3)


def test_a_few_dozen_events_calibrate_nothing():
    _, calibration = mean_risk(landmarks_of([20] * 40 + [365] * 60, [1] * 40 + [0] * 60))
    assert not calibration.offsets.any()
    assert calibration.note.startswith("Skipped")


def test_only_a_share_of_a_large_cohort_is_scored(monkeypatch):
    monkeypatch.setattr("ehrpipe.model.calibration.SCORED_LANDMARKS", 250)
    hashes = np.arange(1_000) * (2**63 // 1_000 + 1_000)
    assert worth_scoring(landmarks_of([1] * 1_000, [0] * 1_000, hashes)).sum() in (250, 251)
    assert worth_scoring(landmarks_of([1] * 200, [0] * 200, hashes[-200:])).all()


def choice(count=None, **risks):
    return weigh_members({name: r[:count] for name, r in risks.items()}, TUNING[:count], [[365]])


def test_members_that_tuning_cannot_tell_from_the_best_get_their_familys_share():
    chosen = choice(behrt=TRUTH, linear=NEAR)
    assert chosen.weights == {"behrt": 1 / 3, "linear": 2 / 3}
    assert chosen.reason == (
        "The model in use is a blend of BEHRT (33%) and the linear model (67%), "
        "because tuning cannot tell them apart."
    )


def test_a_member_that_is_clearly_worse_is_left_out_and_named():
    chosen = choice(behrt=FLAT, linear=NEAR, boosted=TRUTH)
    assert chosen.weights == {"behrt": 0, "linear": 0.5, "boosted": 0.5}
    assert chosen.reason.endswith("because BEHRT did clearly worse on tuning.")


def test_a_few_dozen_events_choose_nothing():
    chosen = choice(150, behrt=1 - TRUTH, linear=TRUTH)
    assert chosen.weights == {"behrt": 1 / 3, "linear": 2 / 3}
    assert "too few" in chosen.reason
