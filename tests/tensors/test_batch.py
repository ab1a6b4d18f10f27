from dataclasses import replace

import pytest
import torch

from ehrpipe.errors import DataError
from ehrpipe.tensors.loader import batches
from ehrpipe.tensors.windows import WindowRule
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
    assert {tensor.dtype for tensor in batch.inputs[:4]} == {torch.int64}


def test_a_batch_moves_to_a_device_whole_and_without_being_read(batch):
    assert {tensor.device.type for tensor in dict(batch.to("meta")).values()} == {"meta"}


@pytest.mark.parametrize(
    ("name", "place", "value", "rule"),
    [
        ("attention_mask", (0, 1), 2, "only 0 and 1"),
        ("attention_mask", (0, 1), 0, "then only zeros"),
        ("attention_mask", (1, slice(None)), 0, "at least one 1"),
        ("codes", (1, 3), 7, "padding must hold 0"),
        ("ages", (1, 3), 60, "padding must hold 0"),
        ("visit_ids", (1, 3), 1, "padding must hold 0"),
        ("counts", (1, 3), 1, "padding must hold 0"),
        ("value_mask", (1, 3), 1, "padding must hold 0"),
        ("elapsed_days", (1, 3), 2, "padding must hold 0"),
        ("trait_values", (1, 0), 2, "padding must hold 0"),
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
        replace(batch, **{name: tensor})


@pytest.mark.parametrize(
    "name",
    [
        "codes",
        "ages",
        "visit_ids",
        "attention_mask",
        "sex",
        "event",
        "values",
        "counts",
        "stay_days",
        "trait_mask",
        "outcome_event",
    ],
)
def test_a_tensor_cut_differently_is_refused(batch, name):
    with pytest.raises(DataError, match=r"one shape|for each"):
        replace(batch, **{name: batch[name][..., :-1]})
