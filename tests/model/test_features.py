from dataclasses import replace

import numpy as np
import pytest

from ehrpipe.model.tabular.features import Features
from ehrpipe.tensors.hierarchy import Hierarchy
from ehrpipe.tensors.shards import record_at
from ehrpipe.tensors.vocabulary import IN_PROGRESS, SPECIAL_CODES, Vocabulary
from tests.model.models import every_visit
from tests.tensors.cohorts import (
    Subject,
    Visit,
    random_subjects,
    shard_of,
    vocabulary_of,
    with_details,
)

FEATURES = Features(vocabulary_of())


def matrix(subjects, visits=None, features=FEATURES):
    shard = shard_of(subjects)
    visits = every_visit(shard) if visits is None else np.array(visits)
    rows = np.zeros((len(visits), len(features.names)), np.float32)
    for places, block in features.blocks(shard, visits):
        rows[places] = block.toarray()
    return rows


def column(rows, *name, features=FEATURES):
    return rows[:, features.names.index(name)].tolist()


def test_a_code_is_followed_within_its_subject_up_to_the_landmark():
    visits = [Visit([8]), Visit([8, 9], gap_days=300), Visit([10], gap_days=80)]
    rows = matrix([Subject(visits)] * 2)
    expected = {
        ("code 8", "seen"): [1, 1, 1],
        ("code 8", "count"): np.log([1, 2, 2]),
        ("code 8", "in this visit"): [1, 1, 0],
        ("code 8", "in the first visit"): [1, 1, 1],
        ("code 9", "seen"): [0, 1, 1],
        ("code 9", "early onset"): [0, 0.5, 0.5],
        ("code 9", "recency"): [0, 1, 1 / 3],
        ("", "earlier visits"): np.log1p([0, 1, 2]),
        ("", "visits in the past year"): np.log1p([0, 1, 1]),
    }
    for name, values in expected.items():
        assert column(rows, *name) == pytest.approx([*values, *values]), name


def test_exact_values_are_summarised_over_all_visits_so_far():
    # Within each visit the result rose by 1 to the value that is given.
    visits = [Visit([20], values={20: 2}), Visit([8]), Visit([20], values={20: -1})]
    rows = matrix([Subject(visits)])
    expected = {
        "last": [2, 2, -1],
        "first": [1, 1, 1],
        "mean": [1.5, 1.5, 0],
        "lowest": [1, 1, -2],
        "highest": [2, 2, 2],
        "recent": [2, 2, 0],
        "change": [1, 1, -2],
    }
    assert {name: column(rows, "code 20", name) for name in expected} == expected


def test_traits_are_known_at_every_landmark():
    rows = matrix([Subject([Visit([8])] * 2, traits={0: np.nan, 1: 0.5}), Subject([Visit([8])])])
    assert column(rows, "smoker", "present") == [1, 1, 0]
    assert column(rows, "height", "value") == [0.5, 0.5, 0]


def test_in_format_1_a_bin_stands_for_its_middle():
    codes = (*SPECIAL_CODES, "LAB//Q1", "LAB//Q2")
    features = Features(Vocabulary(codes, {"LAB": (7.0,)}, bins_only=True))
    rows = matrix([Subject([Visit([5]), Visit([6])])], features=features)
    assert column(rows, "LAB", "last", features=features) == pytest.approx([-0.6745, 0.6745], 1e-3)


def test_neither_later_visits_nor_other_subjects_change_a_bit_of_a_row(monkeypatch):
    monkeypatch.setattr("ehrpipe.model.tabular.features.PAIRS_PER_BLOCK", 100)
    subjects = with_details(random_subjects(8, most_codes=12))
    alone = [
        matrix([replace(subject, visits=subject.visits[: number + 1])], [number])[0]
        for subject in subjects
        for number in range(len(subject.visits))
    ]
    np.testing.assert_array_equal(matrix(subjects), alone)


def test_visits_may_be_asked_for_in_any_order_or_twice():
    subjects, asked = with_details(random_subjects(9)), [17, 2, 17, 0]
    np.testing.assert_array_equal(matrix(subjects, asked), matrix(subjects)[asked])


TRENDING = Features(vocabulary_of(), trend_days=(1, 60))


def rows_of(shard, visits, features=TRENDING):
    rows = np.zeros((len(visits), features.width), np.float32)
    for places, block in features.blocks(shard, np.array(visits)):
        rows[places] = block.toarray()
    return rows


def test_a_trend_weighs_each_result_by_its_age():
    visits = [Visit([20], values={20: 2}), Visit([20], gap_days=1, values={20: -1})]
    rows = rows_of(shard_of([Subject([*visits, Visit([8], gap_days=2)])]), [2])
    # The results are 3.25 and 2.25 days old.
    mean = np.average([2, -1], weights=np.exp([-3.25, -2.25]))
    expected = {
        "freshness": (1 + 24 * 2.25) ** -0.25,
        "mean over 1 day": mean,
        "change over 1 day": -1 - mean,
        "results over 60 days": np.log1p(np.exp(-3.25 / 60) + np.exp(-2.25 / 60)),
    }
    found = {name: column(rows, "code 20", name, features=TRENDING)[0] for name in expected}
    assert found == pytest.approx(expected, abs=1e-3)


def test_an_ancestor_is_seen_whenever_a_code_below_it_is():
    hierarchy = Hierarchy(ancestors={"code 8": ("code 30",), "code 9": ("code 30",)})
    features = Features(replace(vocabulary_of(), hierarchy=hierarchy))
    visits = [Visit([7]), Visit([8, 9]), Visit([7], gap_days=80), Visit([9])]
    rows = matrix([Subject(visits)], features=features)
    assert column(rows, "code 30", "seen") == [0, 1, 1, 1]
    assert column(rows, "code 30", "count") == pytest.approx(np.log([1, 2, 2, 3]))
    assert column(rows, "code 30", "recency") == pytest.approx([0, 1, 1 / 3, 1])


def in_steps(subjects, partial):
    """`partial` has a flag for each visit. A third of the visits become steps of a stay."""
    shard = shard_of(subjects)
    in_progress = np.nan_to_num(shard.gap_days).astype(int) % 3 == 0
    kinds = np.where(in_progress, IN_PROGRESS, shard.visit_kinds).astype(np.uint16)
    gaps = np.array([visit.gap_days for subject in subjects for visit in subject.visits], "f4")
    return replace(shard, is_partial=np.array(partial), visit_kinds=kinds, gap_days=gaps)


@pytest.mark.parametrize("seed", range(3))
def test_a_step_gets_the_row_of_a_record_of_the_finished_steps_and_itself(monkeypatch, seed):
    monkeypatch.setattr("ehrpipe.model.tabular.features.PAIRS_PER_BLOCK", 1_000)
    subjects = with_details(random_subjects(6, seed=seed, most_codes=12))
    count = sum(len(subject.visits) for subject in subjects)
    shard = in_steps(subjects, np.random.default_rng(seed).random(count) < 0.4)
    shard = replace(shard, codes=shard.codes % 9 + 14)  # so that a step may repeat a code
    together = rows_of(shard, range(count))
    for own in range(count):
        record = record_at(shard, np.array([own]))
        np.testing.assert_array_equal(together[own], rows_of(record, every_visit(record)[-1:])[0])
        np.testing.assert_array_equal(together[own], rows_of(shard, [own])[0])
