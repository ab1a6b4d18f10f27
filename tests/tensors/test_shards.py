import subprocess
import sys

import numpy as np
import pytest

from ehrpipe.errors import DamagedOutputError
from ehrpipe.tensors.shards import join_shards, open_shard, read_shard, write_shard
from tests.tensors.cohorts import random_subjects, shard_of


def assert_same(actual, expected):
    for name, array in vars(expected).items():
        np.testing.assert_array_equal(getattr(actual, name), array, strict=True)


@pytest.mark.parametrize("subjects", [0, 5])
@pytest.mark.parametrize("load", [open_shard, read_shard])
def test_a_shard_reads_back_as_written(tmp_path, subjects, load):
    shard = shard_of(random_subjects(subjects))
    write_shard(shard, tmp_path)
    assert_same(load(tmp_path), shard)


def test_an_open_shard_cannot_be_written_to(tmp_path):
    write_shard(shard_of(random_subjects(2)), tmp_path)
    with pytest.raises(ValueError, match="read-only"):
        open_shard(tmp_path).codes[0] = 9


def test_joined_shards_equal_one_shard_of_all_their_subjects():
    subjects = random_subjects(7)
    parts = [[], subjects[:3], [], subjects[3:]]
    assert_same(join_shards([shard_of(part) for part in parts]), shard_of(subjects))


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
    modules = ["tensors.windows", "tensors.prepared", "config.model", "tables.tokens"]
    imports = "; ".join(f"import ehrpipe.{module}" for module in modules)
    code = f"{imports}; import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
