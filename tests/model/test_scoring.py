import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.model.risks import incidence_by_cause, time_bins
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.tabular.features import Features
from ehrpipe.model.tabular.linear import Coefficients
from ehrpipe.model.tabular.proportional import ProportionalHazards
from ehrpipe.tensors.vocabulary import EMPTY, SPECIAL_CODES, Vocabulary
from tests.model.models import (
    EVERY_MODEL,
    TINY,
    every_visit,
    random_model,
    save_random_model,
    survival_batch,
)
from tests.tensors.cohorts import (
    Subject,
    Visit,
    prepare,
    random_subjects,
    shard_of,
    vocabulary_of,
    with_details,
)


def random_linear(seed=0):
    features, shape = Features(vocabulary_of()), (1, len(time_bins((30, 365))) - 1, 2)
    columns = np.arange(len(features.names), dtype=np.int32)
    weights = np.random.default_rng(seed).normal(0, 0.03, (1, len(columns)))
    terms = Coefficients(columns, weights, np.zeros(1))
    return ProportionalHazards(features, terms, np.full(shape, -3.0), np.ones((1, *shape)))


def random_blend(folder, settings):
    save_random_model(folder, settings)
    (folder / "linear.safetensors").write_bytes(random_linear().to_bytes())
    return Scorer.of_members(folder, ["task"], (30, 365), {"behrt": 0.75, "linear": 0.25}, "cpu")


def last_risk(scorer, visits):
    return scorer.risks(shard_of([Subject(visits)]), np.array([len(visits) - 1]))[0, -1]


@pytest.mark.parametrize("settings", EVERY_MODEL)
def test_a_risk_depends_neither_on_later_visits_nor_on_batch_mates(tmp_path, settings):
    scorer = random_blend(tmp_path, settings)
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


@pytest.mark.parametrize("attention", ["steps", "visit_causal", "full"])
def test_scoring_weighs_what_training_batches_give_and_adds_the_offsets(tmp_path, attention):
    settings, subjects = replace(TINY, attention=attention), with_details(random_subjects(20))
    shard, model = shard_of(subjects), random_model(settings)
    scorer = random_blend(tmp_path, settings)
    scorer.calibration = replace(scorer.calibration, offsets=np.array([[0.5, -1.0]]))
    (tmp_path / "copy").mkdir()
    scorer.save(tmp_path / "copy")
    risks = Scorer(tmp_path / "copy", "cpu").risks(shard, every_visit(shard))
    [batch] = survival_batch(prepare(tmp_path, subjects), settings)
    logits = model(batch.inputs, batch.landmark_rows, batch.landmark_visits).detach().numpy()
    linear = random_linear().logits(shard, batch.label_index.numpy())
    expected = incidence_by_cause(0.75 * logits + 0.25 * linear + [0.5, -1.0])[:, 0, [3, 8], 0]
    np.testing.assert_allclose(risks[batch.label_index], expected, atol=1e-6)


def test_the_linear_paths_of_format_2_keep_their_half_of_behrt(tmp_path):
    """The stored cases have one network. This model has two, as a small cohort's has five."""
    shard = shard_of(with_details(random_subjects(9)))
    today, visits = random_blend(tmp_path, TINY), every_visit(shard)
    network, linear = (member.logits(shard, visits) for member in today.members.values())
    paths = [random_linear(seed) for seed in (1, 2)]
    arrays = {}
    for name, array in safetensors.numpy.load_file(tmp_path / "model.safetensors").items():
        arrays |= {name.removeprefix("fold0."): array, name.replace("fold0", "fold1"): array.copy()}
    for fold, path in enumerate(paths):
        stored = safetensors.numpy.load(path.to_bytes())
        arrays |= {f"linear{fold}.{name}": array for name, array in stored.items()}
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    both = ["behrt", "linear"]
    older = {"config.json": {"networks": 2}, "blend.json": {"members": both, "in_use": both}}
    for name, keys in older.items():
        document = json.loads((tmp_path / name).read_text()) | keys | {"format_version": 2}
        (tmp_path / name).write_text(json.dumps(document))

    behrt = (network + np.mean([path.logits(shard, visits) for path in paths], axis=0)) / 2
    found = Scorer(tmp_path, "cpu").logits(shard, visits)
    np.testing.assert_allclose(found, (behrt + linear) / 2, atol=1e-5)


def test_opening_a_model_imports_no_torch(tmp_path):
    opening = "from ehrpipe.model.scoring import Scorer; Scorer(sys.argv[1])"
    script = f"import sys; {opening}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, random_blend(tmp_path, TINY).folder], check=True)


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
    scorer = random_blend(tmp_path, settings)
    past = [Visit([5, 6]), Visit([7]), Visit([5, 8])]
    shard = shard_of([Subject([Visit([30])]), Subject([*past, Visit([9])])])
    explained = scorer.explain(shard, 3, top=9)

    def without(code):
        return [Visit([c for c in visit.codes if c != code] or [EMPTY]) for visit in past]

    expected = {c: last_risk(scorer, past) - last_risk(scorer, without(c)) for c in (5, 6, 7, 8)}
    assert dict(explained) == pytest.approx(expected, abs=1e-6)
    assert explained == sorted(explained, key=lambda pair: -abs(pair[1]))
    assert scorer.explain(shard, 3, top=2) == explained[:2]


def test_codes_and_traits_are_ranked_together_and_described(tmp_path):
    scorer, subject = random_blend(tmp_path, TINY), Subject([Visit([8, 9])], traits={1: 2.0})
    scorer.descriptions = {"code 8": "eight"}
    reasons = scorer.reasons(shard_of([subject]), 0)
    described = {reason.code: reason.description for reason in reasons}
    assert described == {"code 8": "eight", "code 9": None, "height": None}
    assert reasons == sorted(reasons, key=lambda reason: -abs(reason.risk_added))
    having, lacking = scorer.risks(shard_of([subject, replace(subject, traits={})]), [0, 1])[:, -1]
    [(trait, change)] = scorer.explain_traits(shard_of([subject]), 0)
    assert (trait, change) == (1, pytest.approx(having - lacking, abs=1e-6))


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
        last_risk(Scorer(tmp_path), [Visit([5])])


def test_an_outcome_with_weights_of_its_own_is_scored_with_them(tmp_path):
    members = {"linear": random_linear(1), "boosted": random_linear(2)}
    for name, one in members.items():
        baseline, slopes = one.log_baseline.repeat(2, 0), one.slopes.repeat(2, 1)
        two = replace(one, log_baseline=baseline, slopes=slopes)
        (tmp_path / f"{name}.safetensors").write_bytes(two.to_bytes())
    vocabulary_of().save(tmp_path)
    weights, own = {"linear": 0.5, "boosted": 0.5}, {"b": {"linear": 0, "boosted": 1}}
    Scorer.of_members(tmp_path, ["a", "b"], (30, 365), weights, outcome_weights=own)
    shard = shard_of(random_subjects(5))
    linear, boosted = (member.logits(shard, every_visit(shard)) for member in members.values())
    found = Scorer(tmp_path).logits(shard, every_visit(shard))
    np.testing.assert_allclose(found, np.hstack([(linear + boosted) / 2, boosted]), atol=1e-6)


def test_a_member_with_one_cause_is_blended_with_the_incidence_of_one_with_two(tmp_path):
    two = random_linear()
    one = replace(two, log_baseline=two.log_baseline[..., :1], slopes=two.slopes[..., :1])
    for name, member in {"linear": two, "boosted": one}.items():
        (tmp_path / f"{name}.safetensors").write_bytes(member.to_bytes())
    vocabulary_of().save(tmp_path)
    shard = shard_of(random_subjects(5))

    def risks(weight):
        weights = {"linear": 1 - weight, "boosted": weight}
        scorer = Scorer.of_members(tmp_path, ["task"], (30, 365), weights)
        return scorer.risks(shard, every_visit(shard))

    np.testing.assert_allclose(risks(1e-9), risks(0), atol=1e-6)
    assert ((risks(0) < risks(0.5)) & (risks(0.5) < risks(1))).all()
