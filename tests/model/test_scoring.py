import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.model.behrt.predictor import LINEAR_SHARE
from ehrpipe.model.hazards import cumulative_incidence
from ehrpipe.model.scoring import Scorer
from ehrpipe.tensors.vocabulary import EMPTY, SPECIAL_CODES, Vocabulary
from tests.model.models import (
    EVERY_MODEL,
    TINY,
    every_visit,
    random_linear_path,
    random_model,
    save_random_model,
    survival_batch,
)
from tests.tensors.cohorts import Subject, Visit, prepare, random_subjects, shard_of, with_details


def last_risk(scorer, visits):
    return scorer.risks(shard_of([Subject(visits)]), np.array([len(visits) - 1]))[0, -1]


@pytest.mark.parametrize("settings", EVERY_MODEL)
def test_a_risk_depends_neither_on_later_visits_nor_on_batch_mates(tmp_path, settings):
    scorer = Scorer(save_random_model(tmp_path, settings), "cpu")
    subjects = sorted(
        with_details(random_subjects(30, most_codes=12)), key=lambda s: -len(s.visits)
    )
    longest, shard = subjects[0], shard_of(subjects)
    assert sum(len(visit.codes) for visit in longest.visits) > 3 * settings.max_length
    together = scorer.risks(shard, every_visit(shard))
    assert together.std(0).min() > 1e-3
    for number in range(len(longest.visits)):
        known = shard_of([replace(longest, visits=longest.visits[: number + 1])])
        alone = scorer.risks(known, np.array([number]))
        np.testing.assert_allclose(alone[0], together[number], atol=1e-5, rtol=0)


@pytest.mark.parametrize("settings", EVERY_MODEL)
def test_a_risk_depends_on_earlier_visits(tmp_path, settings):
    scorer = Scorer(save_random_model(tmp_path, settings), "cpu")
    risks = [last_risk(scorer, [Visit([code]), Visit([9])]) for code in (5, 6)]
    assert abs(risks[0] - risks[1]) > 1e-4


@pytest.mark.parametrize("attention", ["visit_causal", "full"])
def test_scoring_gives_what_training_batches_give_plus_the_offsets(tmp_path, attention):
    settings, subjects = replace(TINY, attention=attention), with_details(random_subjects(20))
    shard, model = shard_of(subjects), random_model(settings)
    scorer = Scorer(save_random_model(tmp_path, settings, offsets=(0.5, -1.0)), "cpu")
    risks = scorer.risks(shard, every_visit(shard))
    batch, _ = survival_batch(prepare(tmp_path, subjects), settings)
    logits = model(batch.inputs, batch.landmark_rows, batch.landmark_visits).detach()[:, 0]
    linear = torch.from_numpy(random_linear_path().logits(shard, batch.label_index.numpy())[:, 0])
    logits = logits.lerp(linear, LINEAR_SHARE)
    expected = cumulative_incidence(logits + torch.tensor([0.5, -1.0]))[:, [3, 8], 0]
    np.testing.assert_allclose(risks[batch.label_index], expected, atol=1e-6)


def test_visits_may_be_asked_for_in_any_order_twice_or_not_at_all(tmp_path):
    scorer, shard = Scorer(save_random_model(tmp_path, TINY), "cpu"), shard_of(random_subjects(9))
    asked = np.array([17, 2, 17, 0])
    everything = scorer.embeddings(shard, every_visit(shard))
    np.testing.assert_allclose(scorer.embeddings(shard, asked), everything[asked], atol=1e-5)
    assert scorer.risks(shard_of([]), asked[:0]).shape == (0, 2)
    assert scorer.embeddings(shard, asked[:0]).shape == (0, 32)
    with pytest.raises(IndexError):
        scorer.risks(shard, np.array([-1]))


@pytest.mark.parametrize("settings", EVERY_MODEL[::2])
def test_a_code_is_explained_by_the_risk_of_the_record_without_it(tmp_path, settings):
    scorer = Scorer(save_random_model(tmp_path, settings), "cpu")
    past = [Visit([5, 6]), Visit([7]), Visit([5, 8])]
    shard = shard_of([Subject([Visit([30])]), Subject([*past, Visit([9])])])
    explained = scorer.explain(shard, 3, top=9)

    def without(code):
        return [Visit([c for c in visit.codes if c != code] or [EMPTY]) for visit in past]

    expected = {c: last_risk(scorer, past) - last_risk(scorer, without(c)) for c in (5, 6, 7, 8)}
    assert dict(explained) == pytest.approx(expected, abs=1e-6)
    assert explained == sorted(explained, key=lambda pair: -abs(pair[1]))
    assert scorer.explain(shard, 3, top=2) == explained[:2]


def test_a_record_without_codes_has_nothing_to_explain(tmp_path):
    scorer = Scorer(save_random_model(tmp_path, TINY), "cpu")
    assert scorer.explain(shard_of([Subject([Visit([EMPTY])])]), 0) == []


def test_a_newer_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UsageError, match="Upgrade"):
        Scorer(tmp_path)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no model"):
        Scorer(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: Vocabulary((*SPECIAL_CODES, "other")).save(folder),
        lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"),
        lambda folder: (folder / "config.json").write_text("{"),
    ],
    ids=["another vocabulary", "weights", "config"],
)
def test_a_damaged_model_is_refused(tmp_path, damage):
    damage(save_random_model(tmp_path, TINY))
    with pytest.raises(DamagedOutputError):
        Scorer(tmp_path)
