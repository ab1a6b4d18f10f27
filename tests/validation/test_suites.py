"""The suites on small tensors, each with one fault put in."""

import dataclasses
import logging

import great_expectations as gx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from ehrpipe.schemas import suites
from great_expectations.data_context.data_context.context_factory import project_manager

from ehrpipe.config.settings import ValidationSettings
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary
from ehrpipe.tensors.windows import WindowRule, plan_windows
from ehrpipe.validation import tensor_checks
from ehrpipe.validation.checks import Measure, sum_measures
from ehrpipe.validation.gate import shard_frames
from ehrpipe.validation.row_checks import contract_measures
from ehrpipe.validation.verdict import apply_thresholds

VOCABULARY = 20
TOKENS = pl.DataFrame(
    {
        "subject_index": [0, 0, 0, 0, 0, 0, 1, 1, 1, 2],
        "visit_id": [0, 0, 1, 1, 2, 2, 0, 1, 1, 0],
        "code_id": range(10, 20),
        "age": [50] * 10,
    }
)
# Its windows hold 6, 3 and 1 tokens.
SHARD = Shard(
    codes=TOKENS["code_id"].to_numpy().astype(np.int32),
    ages=TOKENS["age"].to_numpy().astype(np.uint8),
    visit_ids=TOKENS["visit_id"].to_numpy().astype(np.int32),
    blocks=np.zeros(10, np.uint8),
    visit_offsets=np.array([0, 2, 4, 6, 7, 9, 10]),
    subject_offsets=np.array([0, 3, 5, 6]),
    gap_days=np.ones(6, np.float32),
    sex=np.zeros(3, np.uint8),
    split=np.zeros(3, np.uint8),
)


def broken(*tested):
    measures = sum_measures(measure for suite in tested for measure in suite.measures)
    assert not any(measure.error for measure in measures)
    return {measure.kind: measure.failed for measure in measures if measure.failed}


def check_windows():
    windows = plan_windows(SHARD, WindowRule(8))
    return tensor_checks.check_windows(SHARD, windows, VOCABULARY, 8)


def slot(tensor, row, position, value):
    def change(padded):
        getattr(padded, tensor)[row, position] = value
        return padded

    return change


@pytest.mark.parametrize(
    ("column", "row", "value", "found"),
    [
        ("visit_id", 5, 2, {}),
        ("visit_id", 5, 1, {"monotone_visit_ids": 1}),  # a step back
        ("visit_id", 5, 4, {"monotone_visit_ids": 1}),  # a gap
        ("visit_id", 9, 1, {"monotone_visit_ids": 1}),  # a subject that starts at 1
        ("subject_index", 9, 0, {"monotone_visit_ids": 1}),  # a subject that comes back
        ("code_id", 2, VOCABULARY, {"ids_in_range": 1}),
        ("age", 2, 91, {"ids_in_range": 1}),
        ("code_id", [0, 7], 0, {"no_real_pad_id": 2}),
    ],
)
def test_each_token_is_tested(column, row, value, found):
    tokens = TOKENS.with_columns(TOKENS[column].clone().scatter(row, value))
    assert broken(tensor_checks.check_tokens(tokens, VOCABULARY)) == found


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (slot("visit_ids", 0, 5, 1), {"monotone_visit_ids": 1}),
        (slot("codes", 1, 0, -1), {"ids_in_range": 1}),
        (slot("codes", 0, 0, 0), {"no_real_pad_id": 1}),
        (lambda p: p.replace(ages=p.ages[:, :-1]), {"aligned_lengths": 3}),
        (
            slot("attention_mask", 0, 2, 0),
            {"mask_sum": 1, "mask_ones_then_zeros": 1, "padding_values": 1},
        ),
        (slot("attention_mask", 1, 4, 2), {"mask_sum": 1, "mask_ones_then_zeros": 1}),
        (slot("visit_ids", 2, 0, 1), {"visit_zero_is_real": 1}),
        # What lies under mask 0 is no token, whatever it holds.
        (slot("codes", 1, 5, 9_999), {"padding_values": 1}),
        (slot("visit_ids", 1, 3, 7), {"padding_values": 1}),
        (slot("values", 1, 3, np.nan), {"padding_values": 1}),
        (slot("elapsed_days", 1, 3, 0.5), {"padding_values": 1}),
        (lambda p: p.replace(stay_days=p.stay_days[:, 1:]), {"aligned_lengths": 3}),
    ],
)
def test_each_window_and_slot_is_tested(monkeypatch, change, found):
    pad_windows = tensor_checks.pad_windows
    monkeypatch.setattr(tensor_checks, "pad_windows", lambda *args: change(pad_windows(*args)))
    assert broken(*check_windows()) == found


def test_every_tensor_of_a_window_has_its_length_tested():
    padded = tensor_checks.pad_windows(SHARD, plan_windows(SHARD, WindowRule(8)), np.arange(3))
    tested = {
        name for one in suites.windows(8).expectations for name in getattr(one, "column_list", ())
    }
    assert {f"{name}_length" for name in padded.keys() - {"sex"}} <= tested


@pytest.mark.parametrize(
    ("arrays", "why"),
    [
        ({}, ""),
        ({"visit_kinds": np.full(6, 99, np.uint16)}, "kind not_nullable"),
        ({"stay_days": np.full(6, np.nan, np.float32)}, "stay_days not_nullable"),
        ({"gap_days": np.full(6, -1, np.float32)}, "gap_days greater_than_or_equal_to"),
        ({"trait_codes": np.array([0, 1]), "trait_values": np.ones(2, "f4")}, "trait not_nullable"),
    ],
)
def test_a_shards_visits_and_traits_are_held_against_their_models(arrays, why):
    vocabulary = Vocabulary(SPECIAL_CODES, traits=("SMOKER",))
    frames = shard_frames(dataclasses.replace(SHARD, **arrays), vocabulary)
    assert "".join(measure.detail for measure in contract_measures(frames)) == why


def test_results_cover_every_slot_however_they_are_batched(monkeypatch):
    monkeypatch.setattr(tensor_checks, "_SLOTS_PER_BATCH", 6)
    monkeypatch.setattr(tensor_checks, "_CELLS_PER_RUN", 1)
    tested = check_windows()
    assert broken(*tested) == {}
    for suite, rows in zip(tested, (3, 10, 2), strict=True):
        result = tensor_checks.merged(suite.results)
        assert {one["result"]["element_count"] for one in result["results"]} == {rows}


def test_an_expectation_that_cannot_run_is_an_error(monkeypatch):
    monkeypatch.setattr(tensor_checks, "token_rows", lambda _: {"codes": np.array([10])})
    errors = {m.kind for m in tensor_checks.check_tokens(TOKENS, VOCABULARY).measures if m.error}
    assert errors == {"monotone_visit_ids", "ids_in_range"}


def test_every_failing_check_fails_however_many_there_are():
    measures = [Measure(f"table_present:t{number}", 1, 1) for number in range(300)]
    assert {c["status"] for c in apply_thresholds(measures, ValidationSettings())[0]} == {"fail"}


def test_a_program_keeps_its_own_great_expectations_context_and_logging(tmp_path):
    theirs = gx.get_context(mode="ephemeral")
    rows = pd.DataFrame({"share": [0.2], "warn_above": [0.1], "fail_above": [1.0]})
    assert not suites.delivery().run(rows)["success"]
    suites.build_data_docs([], tmp_path)
    assert project_manager.get_current_project() is theirs
    assert logging.getLogger("great_expectations").propagate
