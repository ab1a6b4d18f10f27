import tracemalloc
from dataclasses import replace

import numpy as np
import psutil
import pytest

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.tensors.loader import batches
from ehrpipe.tensors.windows import WindowRule, length_buckets
from tests.tensors.cohorts import Subject, Visit, prepare, random_subjects

RULE = WindowRule(16)


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr("ehrpipe.tensors.loader.GROUP_TOKENS", 500)


def order_of(some_batches):
    return [batch.label_index.tolist() for batch in some_batches]


@pytest.mark.parametrize("rule", [RULE, WindowRule(16, cut_at_landmark=True)])
@pytest.mark.parametrize("batch_size", [None, 7])
def test_each_landmark_comes_once_with_its_own_visit_and_label(tmp_path, rule, batch_size):
    subjects = [
        replace(s, visits=[v if v.gap_days % 3 else replace(v, label=None) for v in s.visits])
        for s in random_subjects(80)
    ]
    landmarks = [(s.split, v) for s in subjects for v in s.visits if v.label]
    prepared = prepare(tmp_path, subjects, shards=9)
    seen = []
    for batch in batches(prepared, "held_out", rule, batch_size=batch_size, shuffle=True):
        for n, index in enumerate(batch.label_index.tolist()):
            visit, row = landmarks[index][1], batch.landmark_rows[n]
            own = (batch.visit_ids[row] == batch.landmark_visits[n]) & batch.attention_mask[row]
            assert batch.codes[row, own == 1].tolist() == visit.codes
            assert (batch.duration_days[n].item(), batch.event[n]) == pytest.approx(visit.label)
            seen.append(index)
    assert sorted(seen) == [i for i, (split, _) in enumerate(landmarks) if split == "held_out"]


def test_a_subject_without_a_landmark_is_served_too(tmp_path):
    prepared = prepare(tmp_path, [Subject([Visit([7, 8])])], shards=3)
    [batch] = batches(prepared, "train", RULE)
    assert (batch.codes.tolist(), len(batch.event)) == ([[7, 8]], 0)
    assert list(batches(prepared, "tuning", RULE)) == []


def test_shuffled_passes_differ_and_follow_from_the_seed(tmp_path):
    prepared = prepare(tmp_path, random_subjects(80), shards=4)
    loader, twin, other = (
        batches(prepared, "train", RULE, batch_size=4, shuffle=True, seed=seed)
        for seed in (1, 1, 2)
    )
    passes = [order_of(loader), order_of(loader)]
    assert passes == [order_of(twin), order_of(twin)]
    assert passes[1] != passes[0] != order_of(other)
    assert len(passes[0]) == len(passes[1]) == len(loader)


def test_unshuffled_batches_of_a_fixed_size_are_in_label_order(tmp_path):
    loader = batches(prepare(tmp_path, random_subjects(80), shards=4), "train", RULE, batch_size=4)
    indices = np.concatenate(order_of(loader)).tolist()
    assert indices == sorted(indices) == np.concatenate(order_of(loader)).tolist()


def test_an_epoch_can_be_entered_midway_and_shared_out(tmp_path):
    prepared = prepare(tmp_path, random_subjects(80), shards=4)
    loader = batches(prepared, "train", RULE, batch_size=4, shuffle=True)
    assert order_of(loader.epoch(2, start=5, step=3)) == order_of(loader.epoch(2))[5::3]


def test_buckets_keep_to_the_budget_with_under_five_percent_padding():
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(40), 1.35, 10_000).clip(1, 512).astype(int)
    buckets = length_buckets(lengths, 4096, random)
    slots = [len(bucket) * lengths[bucket].max() for bucket in buckets]
    assert sorted(np.concatenate(buckets)) == list(range(len(lengths)))
    assert max(slots) <= 4096
    assert lengths.sum() > 0.95 * sum(slots)


def test_a_window_longer_than_the_budget_is_a_batch_by_itself():
    assert [b.tolist() for b in length_buckets(np.array([2, 9, 2]), 4)] == [[1], [0, 2]]


def test_a_label_file_cut_short_is_reported_as_damaged(tmp_path):
    prepared = prepare(tmp_path, random_subjects(4))
    prepared.labels[1].write_bytes(prepared.labels[1].read_bytes()[:-9])
    with pytest.raises(DamagedOutputError, match="label file"):
        batches(prepared, "train", RULE)


def test_more_shards_take_no_more_memory_and_no_open_files(tmp_path):
    wide = Subject([Visit(range(5, 40), label=(1.0, 0))] * 50)
    one = prepare(tmp_path, [wide] * 20, shards=1)

    def cost(copies):
        prepared = replace(one, shards=one.shards * copies, labels=one.labels * copies)
        tracemalloc.start()
        files = [psutil.Process().num_fds() for _ in batches(prepared, "train", WindowRule(512))]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, max(files)

    cost(1)  # imports
    (few_bytes, few_files), (many_bytes, many_files) = cost(2), cost(16)
    assert many_bytes < 1.5 * few_bytes
    assert many_files <= few_files


@pytest.mark.parametrize(
    ("split", "size", "advice"), [("test", 1, "held_out"), ("train", 0, "1 or")]
)
def test_a_wrong_split_or_size_gets_advice(tmp_path, split, size, advice):
    with pytest.raises(UsageError, match=advice):
        batches(prepare(tmp_path, []), split, RULE, batch_size=size)
