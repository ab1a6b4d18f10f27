import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from ehrpipe.errors import DamagedOutputError
from ehrpipe.tensors.shards import (
    join_shards,
    open_shard,
    read_shard,
    records_until,
    take_records,
    write_shard,
)
from tests.tensors.cohorts import Subject, Visit, random_subjects, shard_of, with_details


def assert_same(actual, expected):
    for name, array in vars(expected).items():
        np.testing.assert_array_equal(getattr(actual, name), array, strict=True)


@pytest.mark.parametrize("subjects", [0, 5])
@pytest.mark.parametrize("load", [open_shard, read_shard])
def test_a_shard_reads_back_as_written(tmp_path, subjects, load):
    shard = shard_of(with_details(random_subjects(subjects)))
    write_shard(shard, tmp_path)
    assert_same(load(tmp_path), shard)


def test_an_open_shard_cannot_be_written_to(tmp_path):
    write_shard(shard_of(random_subjects(2)), tmp_path)
    with pytest.raises(ValueError, match="read-only"):
        open_shard(tmp_path).codes[0] = 9


def test_joined_shards_equal_one_shard_of_all_their_subjects():
    subjects = random_subjects(3) + with_details(random_subjects(4, seed=1))
    parts = [[], subjects[:3], [], subjects[3:]]
    assert_same(join_shards([shard_of(part) for part in parts]), shard_of(subjects))


def test_an_array_that_a_shard_lacks_reads_as_its_default_and_is_not_written(tmp_path):
    write_shard(shard_of([Subject([Visit([5, 6])])]), tmp_path)
    shard = open_shard(tmp_path)
    assert not (tmp_path / "values.npy").exists()
    assert np.isnan(shard.values).all() and len(shard.values) == 2
    assert (shard.counts.tolist(), shard.trait_offsets.tolist()) == ([1, 1], [0, 0])


def test_an_array_of_another_length_is_refused(tmp_path):
    write_shard(shard_of(with_details(random_subjects(3))), tmp_path)
    np.save(tmp_path / "counts.npy", np.ones(2, np.uint16))
    with pytest.raises(DamagedOutputError, match="do not match"):
        open_shard(tmp_path)


def test_records_taken_from_a_shard_keep_their_values_and_traits():
    subjects = [s for s in with_details(random_subjects(9)) if len(s.visits) > 2]
    shard, chosen = shard_of(subjects), [(2, 1), (0, 3), (2, 2)]
    first = shard.subject_offsets[[subject for subject, _ in chosen]]
    taken = take_records(shard, first, first + [count for _, count in chosen])
    assert_same(
        taken, shard_of([replace(subjects[s], visits=subjects[s].visits[:n]) for s, n in chosen])
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-4]),
        lambda path: np.save(path, np.zeros(3)),
        lambda path: np.save(path, np.array([{}], dtype=object)),
    ],
    ids=["missing", "empty", "truncated", "another type", "pickled"],
)
@pytest.mark.parametrize("load", [open_shard, read_shard])
def test_a_damaged_array_is_refused(tmp_path, damage, load):
    write_shard(shard_of(random_subjects(3)), tmp_path)
    damage(tmp_path / "codes.npy")
    with pytest.raises(DamagedOutputError, match=r"codes\.npy"):
        load(tmp_path)


def test_preparing_data_does_not_import_torch():
    modules = ["tensors.windows", "tensors.labels", "model.behrt.training", "tables.tokens"]
    imports = "; ".join(f"import ehrpipe.{module}" for module in modules)
    code = f"{imports}; import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_records_are_cut_after_the_last_visit_that_is_wanted():
    visits = [Visit([5]), Visit([6, 7]), Visit([8])]
    shard = shard_of([Subject(visits), Subject(visits), Subject(visits)])
    cut, places = records_until(shard, np.array([6, 1, 0]))
    assert cut.codes.tolist() == [5, 6, 7, 5]
    assert cut.subject_offsets.tolist() == [0, 2, 3]
    assert places.tolist() == [2, 1, 0]
