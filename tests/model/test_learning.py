from dataclasses import replace

import numpy as np
import pytest

from ehrpipe.model.behrt import token_encoder
from ehrpipe.model.behrt.token_encoder import token_bias
from ehrpipe.model.scoring import Scorer
from tests.model.models import EACH_CHOICE, TINY, TOKENS, every_visit, trained
from tests.tensors.cohorts import RISKY_CODE, Subject, Visit, prepare, random_subjects, shard_of


def auc(scores, outcomes):
    differences = scores[outcomes][:, None] - scores[~outcomes]
    return (np.sign(differences).mean() + 1) / 2


def risks_and_outcomes(saved, subjects):
    shard = shard_of(subjects)
    outcomes = np.array([visit.label[1] == 1 for s in subjects for visit in s.visits])
    return Scorer(saved, "cpu").risks(shard, every_visit(shard))[:, -1], outcomes


def noise(count, seed):
    """Whatever came before, each visit has a chance of 1 in 4 to be the last before death."""
    random = np.random.default_rng(seed)

    def visit(dies):
        codes = np.unique(random.integers(5, 40, random.integers(1, 6))).tolist()
        return Visit(codes, label=(30.0, int(dies)))

    return [Subject([visit(i == n - 1) for i in range(n)]) for n in random.geometric(0.25, count)]


def auc_on_noise(folder, settings):
    """Its sampling error is about 0.009."""
    prepared = prepare(folder, noise(400, seed=1), horizons_days=(30,))
    saved = trained(folder, prepared, settings, epochs=4, batch_tokens=256, learning_rate=0.01)
    return auc(*risks_and_outcomes(saved, noise(1500, seed=2)))


@pytest.mark.slow
@pytest.mark.parametrize("settings", EACH_CHOICE)
def test_noise_gives_an_auc_of_one_half_also_beyond_the_window(tmp_path, settings):
    assert auc_on_noise(tmp_path, settings) == pytest.approx(0.5, abs=0.035)


def test_the_same_noise_exposes_a_model_that_sees_later_visits(tmp_path, monkeypatch):
    monkeypatch.setattr(token_encoder, "token_bias", lambda _, *rest: token_bias("full", *rest))
    assert auc_on_noise(tmp_path, replace(TOKENS, max_length=16)) > 0.65


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["steps", "visit_causal", "full", "hierarchical"])
def test_a_risky_code_is_learnt_calibrated_and_named(tmp_path, attention):
    prepared = prepare(tmp_path, random_subjects(1200, seed=1, hazard_ratio=5))
    saved = trained(tmp_path, prepared, replace(TINY, attention=attention), epochs=6)
    unseen = random_subjects(700, seed=2, hazard_ratio=5)
    risky = np.array([RISKY_CODE in visit.codes for s in unseen for visit in s.visits])
    risks, outcomes = risks_and_outcomes(saved, unseen)
    assert auc(risks, outcomes) > auc(risky * 1.0, outcomes) - 0.03 > 0.58
    assert risks[risky].mean() == pytest.approx(1 - np.exp(-5 * 365 / 700), abs=0.08)
    assert risks[~risky].mean() == pytest.approx(1 - np.exp(-365 / 700), abs=0.08)
    [(code, change)] = Scorer(saved, "cpu").explain(shard_of(unseen), risky.argmax(), top=1)
    assert code == RISKY_CODE and change > 0.1
