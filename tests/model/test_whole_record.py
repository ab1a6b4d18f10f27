"""What the default model learns that codes and bins cannot tell it, and how it uses its folds."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from ehrpipe.evaluation.ranking import auc
from ehrpipe.model.behrt import survival
from ehrpipe.model.behrt.predictor import BehrtPredictor
from ehrpipe.model.behrt.survival import plan_folds
from ehrpipe.model.risks import incidence_by_cause
from ehrpipe.model.scoring import Scorer
from ehrpipe.tensors.labels import NOT_AT_RISK
from tests.model.models import TINY, every_visit, history_of, trained, trained_with_linear
from tests.tensors.cohorts import Subject, Visit, prepare, random_subjects, shard_of, with_details

FOUR_EMBEDDINGS = replace(TINY, sex_embedding=False, gap_embedding=False, whole_record=False)
LONG_VISIT = list(range(6, 26))  # with one code more, the window has no room for the last nine

# Each gives a subject in whom one thing is high if `x` is.
CARRIERS = {
    "a value": lambda x: Subject([Visit([20], values={20: x})]),
    "a trait": lambda x: Subject([Visit([6])], traits={1: x}),
    "the length of a stay": lambda x: Subject([Visit([6], stay_days=5 + 4 * x)]),
    "the kind of a stay": lambda x: Subject([Visit([6], kind=3 + (x > 0))]),
}
# The network cannot see these, so it takes the linear model beside it.
OUTSIDE_THE_WINDOW = {
    "a code past the visit's cap": lambda x: Subject([Visit([*LONG_VISIT, 38 + (x > 0)])]),
    "a value past the visit's cap": lambda x: Subject([Visit([*LONG_VISIT, 29], values={29: x})]),
    "a code before the window": lambda x: Subject(
        [Visit([38 + (x > 0)]), *[Visit(range(6, 18))] * 3]
    ),
}


def risks(saved, subjects, outcome=0):
    shard = shard_of(subjects)
    logits = Scorer(saved, "cpu").logits(shard, shard.subject_offsets[1:] - 1)
    return incidence_by_cause(logits)[:, outcome, -1]


def labelled(subject, dies):
    last = replace(subject.visits[-1], label=(10.0, 1) if dies else (30.0, 0))
    return replace(subject, visits=[*subject.visits[:-1], last])


@pytest.mark.slow
@pytest.mark.parametrize("carrier", CARRIERS | OUTSIDE_THE_WINDOW)
def test_the_whole_record_reaches_the_risk_and_four_embeddings_miss_it(tmp_path, carrier):
    levels = np.random.default_rng(0).uniform(-1, 1, 100)
    subjects = [labelled((CARRIERS | OUTSIDE_THE_WINDOW)[carrier](x), x > 0) for x in levels]
    prepared = prepare(tmp_path, subjects, horizons_days=(30,))
    train = trained if carrier in CARRIERS else trained_with_linear
    whole = risks(train(tmp_path / "whole", prepared, epochs=3, batch_tokens=120), subjects)
    four = risks(trained(tmp_path / "four", prepared, FOUR_EMBEDDINGS, batch_tokens=800), subjects)
    assert auc(whole[:, 0], levels > 0) > 0.95
    assert np.ptp(four) < 1e-5


def test_each_outcome_is_learnt_from_its_own_labels_and_causes(tmp_path):
    subjects = [labelled(Subject([Visit([code])]), code == 5) for code in (5, 6, 7, 8)] * 40
    prepared = prepare(tmp_path, subjects, shards=1, horizons_days=(30,), causes=2)
    table = pq.read_table(prepared.labels[0])
    # The second outcome: 6 has it, 7 meets its competing event, and 8 is not at risk of it.
    table = table.append_column("duration_days_1", pa.array([30.0, 10.0, 10.0, 0.0] * 40))
    table = table.append_column("event_1", pa.array([0, 1, 2, NOT_AT_RISK] * 40, pa.int8()))
    pq.write_table(table, prepared.labels[0])
    prepared = replace(prepared, outcomes=("a", "b"), outcome_causes=(1, 2))
    saved = trained(tmp_path, prepared, epochs=8, batch_tokens=16)
    first, second = (risks(saved, subjects[:4], outcome) for outcome in (0, 1))
    assert (first[:, 0] > 0.5).tolist() == [True, False, False, False]
    assert first[:, 1].max() < 1e-9
    assert (second[:3] > 0.5).tolist() == [[False, False], [True, False], [False, True]]


@pytest.mark.slow
def test_no_network_learns_from_its_own_fold_and_the_model_is_their_mean(tmp_path):
    subjects = with_details(random_subjects(50))
    flipped = [labelled(s, True) if s.split == "tuning" else s for s in subjects]
    shard = shard_of(subjects)
    ours, theirs = (
        BehrtPredictor.load(
            trained(
                tmp_path / name, prepare(tmp_path / name, cohort), epochs=1, cross_validate=None
            )
        )
        for name, cohort in (("a", subjects), ("b", flipped))
    )
    assert len(ours.networks) == history_of(tmp_path / "a" / "saved")["networks"] == 5
    each = np.array([ours.of_fold(fold).logits(shard, every_visit(shard)) for fold in range(5)])
    pairs = zip(ours.networks, theirs.networks, strict=True)
    changed = [not torch.allclose(a.head.all_bins, b.head.all_bins, atol=1e-5) for a, b in pairs]
    assert changed == [False, *[True] * 4]
    np.testing.assert_allclose(ours.logits(shard, every_visit(shard)), each.mean(0), atol=1e-5)


@pytest.mark.parametrize(
    ("cases", "small_cohort_tokens", "networks"),
    [(49, 0, 5), (50, 0, 1), (499, 10_000, 5), (500, 10_000, 1)],
)
def test_cross_validation_is_for_cohorts_with_few_cases_in_tuning(
    tmp_path, monkeypatch, cases, small_cohort_tokens, networks
):
    monkeypatch.setattr(survival, "SMALL_COHORT_TOKENS", small_cohort_tokens)
    case = labelled(Subject([Visit([5])]), True)
    prepared = prepare(tmp_path, [case] * 50 + [replace(case, split="tuning")] * cases)
    assert plan_folds(prepared, TINY.window, None).count == networks
