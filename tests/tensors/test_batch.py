import pytest
import torch

from ehrpipe.errors import DataError
from ehrpipe.tensors.batch import LABELS
from ehrpipe.tensors.loader import batches
from ehrpipe.tensors.windows import TENSORS, WindowRule
from tests.tensors.cohorts import Subject, Visit, prepare


@pytest.fixture
def batch(tmp_path):
    long = Subject(
        [Visit([5, 6], values={5: 1.5}), Visit([7]), Visit([8, 9], label=(3.0, 1))], traits={1: 0.5}
    )
    short = Subject([Visit([5, 6], label=(365.0, 0))])
    prepared = prepare(tmp_path, [long, short])
    return next(iter(batches(prepared, "train", WindowRule(8), batch_size=2)))


def test_tensors_are_reached_by_attribute_or_by_key(batch):
    assert batch["codes"] is batch.codes
    assert "attention_mask" in batch
    assert dict(batch)["visit_ids"].tolist() == [[0, 0, 1, 2, 2], [0, 0, 0, 0, 0]]
    assert {tensor.dtype for tensor in dict(batch).values()} == {torch.int64, torch.float32}
    assert batch.codes.dtype == batch.attention_mask.dtype == torch.int64


def test_a_batch_moves_to_a_device_whole_and_without_being_read(batch):
    assert {tensor.device.type for tensor in dict(batch.to("meta")).values()} == {"meta"}


@pytest.mark.parametrize(
    ("name", "place", "value", "rule"),
    [
        ("attention_mask", (0, 1), 2, "only 0 and 1"),
        ("attention_mask", (0, 1), 0, "then only zeros"),
        ("attention_mask", (1, slice(None)), 0, "at least one 1"),
        ("codes", (1, 3), 7, "0 where attention_mask does"),
        ("ages", (1, 3), 60, "0 where attention_mask does"),
        ("visit_ids", (1, 3), 1, "0 where attention_mask does"),
        ("counts", (1, 3), 1, "0 where attention_mask does"),
        ("value_mask", (1, 3), 1, "0 where attention_mask does"),
        ("elapsed_days", (1, 3), 2, "0 where attention_mask does"),
        ("trait_values", (1, 0), 2, "0 where trait_mask does"),
        ("values", (0, 1, 0), 2, "0 where value_mask does"),
        ("values", (0, 0, 0), torch.nan, "finite"),
        ("codes", (0, 2), 0, "pad ID"),
        ("visit_ids", (0, 4), 1, "rise by 0 or 1"),
        ("visit_ids", (0, 2), 2, "rise by 0 or 1"),
        ("visit_ids", (1, slice(2)), 1, "start at 0"),
        ("visit_ids", (0, 4), 3, "a column for each visit"),
        ("landmark_visits", 1, 1, "a visit of its window"),
    ],
)
def test_a_corrupted_value_is_refused(batch, name, place, value, rule):
    tensor = batch[name].clone()
    tensor[place] = value
    with pytest.raises(DataError, match=rule):
        batch.replace(**{name: tensor})


@pytest.mark.parametrize("name", [*sum(TENSORS.values(), ()), *LABELS])
def test_a_tensor_cut_differently_is_refused(batch, name):
    with pytest.raises(DataError, match="an entry for each"):
        batch.replace(**{name: batch[name][..., :-1]})
