from dataclasses import replace

import numpy as np
import pytest

from ehrpipe.model.scoring import Scorer
from tests.model.models import EVERY_MODEL, TINY, every_visit, history_of, trained
from tests.tensors.cohorts import RISKY_CODE, prepare, random_subjects, shard_of


def auc(scores, outcomes):
    differences = scores[outcomes][:, None] - scores[~outcomes]
    return (np.sign(differences).mean() + 1) / 2


def risks_and_outcomes(bundle, subjects):
    shard = shard_of(subjects)
    outcomes = np.array([visit.label[1] == 1 for s in subjects for visit in s.visits])
    return Scorer(bundle, "cpu").risks(shard, every_visit(shard))[:, -1], outcomes


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    prepared = prepare(tmp_path_factory.mktemp("noise"), random_subjects(300, seed=1))
    return prepared, random_subjects(700, seed=2)


@pytest.mark.parametrize("settings", EVERY_MODEL)
def test_noise_gives_an_auc_of_one_half_also_beyond_the_window(tmp_path, noise, settings):
    prepared, unseen = noise
    bundle = trained(tmp_path, prepared, settings, epochs=3, batch_tokens=256)
    # The sampling error is about 0.017. A model that sees later visits scores 0.65 and more.
    assert auc(*risks_and_outcomes(bundle, unseen)) == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["visit_causal", "full", "hierarchical"])
def test_a_risky_code_is_learnt_calibrated_and_named(tmp_path, attention):
    prepared = prepare(tmp_path, random_subjects(1200, seed=1, hazard_ratio=5))
    bundle = trained(tmp_path, prepared, replace(TINY, attention=attention), epochs=3)
    unseen = random_subjects(700, seed=2, hazard_ratio=5)
    risky = np.array([RISKY_CODE in visit.codes for s in unseen for visit in s.visits])
    risks, outcomes = risks_and_outcomes(bundle, unseen)
    assert auc(risks, outcomes) > auc(risky * 1.0, outcomes) - 0.03 > 0.58
    assert risks[risky].mean() == pytest.approx(1 - np.exp(-5 * 365 / 700), abs=0.08)
    assert risks[~risky].mean() == pytest.approx(1 - np.exp(-365 / 700), abs=0.08)
    assert history_of(bundle)["recalibration"]["offsets"] is not None
    [(code, change)] = Scorer(bundle, "cpu").explain(shard_of(unseen), risky.argmax(), top=1)
    assert code == RISKY_CODE and change > 0.1
