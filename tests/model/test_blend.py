"""How members are weighed, and how their mean is calibrated."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, logit

from ehrpipe.model.blend import blend
from ehrpipe.model.calibration import calibrate, worth_scoring
from ehrpipe.model.families import fit
from ehrpipe.model.weighing import weigh_members
from ehrpipe.tensors.labels import NOT_AT_RISK
from tests.evaluation.cohorts import draw_landmarks, landmarks_of
from tests.model.models import TINY, save_random_model
from tests.tensors.cohorts import Subject, Visit, prepare

EDGES = (0, 30, 365)
TUNING, TRUTH = draw_landmarks(2_000)
NEAR = TRUTH * np.random.default_rng(1).uniform(0.97, 1.03, TRUTH.shape)
FLAT = np.full_like(TRUTH, TRUTH.mean())


def mean_risk(landmarks, days=365):
    """After calibrating logits that are alike for all, and the calibration."""
    logits = np.full((len(landmarks), 1, 2, 2), -2.0)
    calibration = calibrate(landmarks, landmarks, logits, EDGES, [(30, 365)], "tuning")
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


def test_the_scored_landmarks_of_long_records_come_from_every_subject(monkeypatch):
    monkeypatch.setattr("ehrpipe.model.calibration.SCORED_LANDMARKS", 250)
    subject = np.random.default_rng(0).integers(2**62, size=50).repeat(40)
    scored = worth_scoring(landmarks_of([1] * 2_000, [0] * 2_000, subject))
    assert set(scored.reshape(50, 40).sum(axis=1)) <= {4, 5, 6}


def choice(rows=slice(None), tuning=TUNING, **risks):
    horizons = {f"outcome {number}": [365] for number in range(tuning.event.shape[1])}
    risks = {name: risk[rows] for name, risk in risks.items()}
    return weigh_members(risks, dict.fromkeys(risks, 1), tuning[rows], horizons)


def blurred(spread, seed):
    noise = np.random.default_rng(seed).normal(0, spread, TRUTH.shape)
    return expit(logit(TRUTH) + noise)


def test_members_that_tuning_cannot_tell_apart_keep_their_shares():
    risks, shares = {"behrt": TRUTH, "linear": NEAR}, {"behrt": 1, "linear": 3}
    chosen = weigh_members(risks, shares, TUNING, {"death": [365]})
    assert chosen.weights == pytest.approx({"behrt": 0.25, "linear": 0.75}, abs=0.03)
    assert not chosen.by_outcome


def test_members_with_errors_of_their_own_are_weighed_by_their_precision():
    weights = choice(behrt=blurred(0.7, 1), linear=blurred(1.4, 2)).weights
    assert weights == pytest.approx({"behrt": 0.8, "linear": 0.2}, abs=0.06)


def test_a_member_that_adds_nothing_is_left_out_and_named():
    chosen = choice(behrt=1 - TRUTH, linear=TRUTH, boosted=TRUTH)
    assert chosen.weights == {"behrt": 0, "linear": 0.5, "boosted": 0.5}
    assert chosen.reason == (
        "The model in use is a blend of the linear model (50%) and the boosted trees (50%), "
        "because the evidence of tuning favours that. It gives no weight to BEHRT."
    )


def test_the_fewer_the_events_the_nearer_to_equal_are_the_weights():
    none, few, many = (
        choice(slice(count), behrt=FLAT, linear=TRUTH).weights["linear"] for count in (0, 60, 2_000)
    )
    assert none == 0.5 < few < 0.7 < 0.9 < many


def test_more_landmarks_of_the_same_subjects_are_no_more_evidence():
    once, often = (
        choice(np.arange(200).repeat(n), behrt=FLAT, linear=TRUTH).weights for n in (1, 30)
    )
    assert often == pytest.approx(once, abs=0.011)


def test_a_level_that_calibration_mends_costs_a_member_no_weight():
    assert choice(behrt=expit(logit(TRUTH) - 2), linear=TRUTH).weights["behrt"] == 0.5


def test_only_an_outcome_with_enough_events_gets_weights_of_its_own():
    event = np.tile(TUNING.event, 3)
    event[100:, 2] = NOT_AT_RISK
    tuning = replace(TUNING, event=event, duration_days=np.tile(TUNING.duration_days, 3))
    behrt, linear = np.hstack([TRUTH, FLAT, FLAT]), np.hstack([FLAT, TRUTH, FLAT])
    chosen = choice(tuning=tuning, behrt=behrt, linear=linear)
    first, second = chosen.by_outcome.values()
    assert first["behrt"] > 0.7 > chosen.weights["behrt"] > 0.3 > second["behrt"]
    assert f"outcome 1 ({second['behrt']:.0%}, {second['linear']:.0%})" in chosen.reason


@pytest.mark.parametrize(
    ("pretrained", "splits", "share"), [(True, "tuning", 1 / 2), (False, "train and tuning", 1 / 3)]
)
def test_a_pretrained_network_has_an_equal_share_and_is_calibrated_on_tuning_alone(
    tmp_path, pretrained, splits, share
):
    """Nobody of `tuning` has the outcome, so it neither moves a share nor gives an offset."""
    subjects = [Subject([Visit([5], label=(9, 1) if n % 2 else (365, 0))]) for n in range(200)]
    subjects += [Subject([Visit([5], label=(365, 0))], "tuning")] * 20
    folders = {name: tmp_path / name for name in ("behrt", "linear", "blend")}
    for folder in folders.values():
        folder.mkdir()
    data = SimpleNamespace(prepared=prepare(tmp_path, subjects, causes=2))
    save_random_model(folders["behrt"], TINY)
    facts = {
        "behrt": SimpleNamespace(model={"pretrained": pretrained}),
        "linear": fit.function(folders["linear"], data, "linear", 0),
    }
    members = {
        name: SimpleNamespace(
            facts=facts[name],
            folder=folders[name],
            files={path.name: None for path in folders[name].iterdir()},
            file=folders[name].joinpath,
        )
        for name in facts
    }
    model = blend.function(folders["blend"], data, TINY, members, "cpu").model
    assert model["weights"]["behrt"] == pytest.approx(share)
    assert f" {splits}" in model["recalibration"]["note"]
    assert any(model["recalibration"]["by_outcome"]["mortality"]) != pretrained
