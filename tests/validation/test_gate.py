"""Good data is corrupted between the stages, and the gate must refuse it."""

import dataclasses
import json
from dataclasses import replace
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from ehrpipe import open_run
from ehrpipe.cohort import labelling, steps
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.tables import fit_vocabulary, ingest
from ehrpipe.tensors import loader
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.validation import tensor_checks
from tests.deliveries import CASES, checks, deliver, raised, refused, run, validate
from tests.engine import Study
from tests.validation.tables import in_memory

CLINIC = CASES / "clinic"
AFTER_CONTRACTS = {"token_after_landmark", "event_rate"}


def corrupt(monkeypatch, module, name, change):
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: change(original(*a, **k)))


def cell(column, row, value):
    return lambda rows: rows.with_columns(rows[column].clone().scatter(row, value))


def refusal():
    summary, error = in_memory(CLINIC)
    assert "The data failed validation" in str(error)
    return checks(summary)


@pytest.mark.parametrize(
    ("check", "count", "change"),
    [
        ("monotone_visit_ids:tokens", 1, cell("visit_id", 5, 0)),  # a step back
        ("no_real_pad_id:windows", 2, cell("code_id", [0, 7], 0)),
        ("contract:tokens", 1, cell("code_id", 0, None)),
        ("token_after_landmark", 2, cell("known_at", [0, 1], datetime(2022, 4, 6))),
    ],
)
def test_the_gate_refuses_corrupt_token_rows(monkeypatch, check, count, change):
    corrupt(monkeypatch, steps, "token_rows", change)
    assert refusal()[check][:2] == ("fail", count)


def test_the_leak_audit_counts_the_tokens_that_a_landmark_sees():
    study = Study(CLINIC)
    last = study.labels.group_by("subject_index").agg(last=pl.col("visit_id").max())
    seen = study.tokens.join(last, "subject_index").filter(pl.col("visit_id") <= pl.col("last"))
    assert len(study.labels) < len(seen) < len(study.tokens)
    assert study.checks["token_after_landmark"] == ("pass", 0, len(seen))


def test_tokens_that_break_their_contract_have_no_passing_result(monkeypatch, tmp_path):
    corrupt(monkeypatch, steps, "token_rows", cell("code_id", 0, None))
    assert "contract:tokens" in refused(CLINIC, tmp_path)
    assert not (tmp_path / "store" / "shards").exists()
    assert [path.name for path in (tmp_path / "gx").iterdir()] == ["delivery.json"]


def test_the_gate_refuses_a_mask_that_hides_visit_zero(monkeypatch):
    def masked_by_visit_id(padded):
        return padded.replace(attention_mask=(padded.visit_ids > 0).view(np.uint8))

    corrupt(monkeypatch, tensor_checks, "pad_windows", masked_by_visit_id)
    assert refusal()["visit_zero_is_real:windows"] == ("fail", 4, 4)


@pytest.mark.parametrize(("tensor", "value"), [("codes", 7), ("values", np.nan)])
def test_the_gate_refuses_padding_that_holds_anything(monkeypatch, tensor, value):
    def filled(padded):
        getattr(padded, tensor)[-1, -1] = value  # the shortest window comes last
        return padded

    corrupt(monkeypatch, tensor_checks, "pad_windows", filled)
    assert refusal()["padding_values:windows"][:2] == ("fail", 1)


def test_the_gate_and_the_loader_share_one_window_builder():
    assert tensor_checks.pad_windows is loader.pad_windows


@pytest.mark.parametrize(
    ("check", "change"),
    [
        ("subject_in_two_splits", cell("split", 0, "held_out")),
        ("at_risk_at_landmark", cell("prediction_time", 4, datetime(2022, 11, 20))),
        ("contract:labels", cell("duration_days", 0, -1.0)),
    ],
)
def test_the_audit_refuses_corrupt_labels(monkeypatch, check, change):
    def relabelled(made):
        return replace(made, frames={"labels": change(made.frames["labels"])})

    corrupt(monkeypatch, labelling, "build_labels", relabelled)
    found = refusal()
    assert found[check][:2] == ("fail", 1)
    assert found.keys().isdisjoint(AFTER_CONTRACTS) == (check == "contract:labels")


def test_the_audit_refuses_a_code_that_train_never_had(monkeypatch):
    corrupt(
        monkeypatch, fit_vocabulary, "fit_vocabulary", lambda v: Vocabulary((*v.codes, "DX//new"))
    )
    assert refusal()["vocabulary_from_train"][:2] == ("fail", 1)


def test_a_row_that_vanishes_unbalances_the_ledger(monkeypatch, tmp_path):
    def less_one_event(groups):
        return RowGroups.of(groups.rows().head(-1)) if "code" in groups.own else groups

    corrupt(monkeypatch, ingest, "load_part", less_one_event)
    assert "ledger_balances: 1 of 3 tables" in refused(CLINIC, tmp_path)
    assert not (tmp_path / "store" / "shards").exists()


def test_a_run_reports_the_broken_contract_that_ends_its_checks(monkeypatch, tmp_path):
    def broken(made):
        subjects = cell("sex", 0, "other")(made.frames["subjects"])
        return dataclasses.replace(made, frames=made.frames | {"subjects": subjects})

    corrupt(monkeypatch, ingest, "settle_partition", broken)
    assert "subjects: 1 of 1 partitions" in refused(CLINIC, tmp_path)
    assert checks(open_run(tmp_path).summary).keys().isdisjoint(AFTER_CONTRACTS)


@pytest.mark.slow
def test_great_expectations_results_cover_every_row(simulated, tmp_path):
    summary = validate(simulated, tmp_path, "execution.partitions=2").summary

    def rows(suite):
        result = json.loads((tmp_path / "gx" / f"{suite}.json").read_text())
        (count,) = {one["result"]["element_count"] for one in result["results"]}
        return count

    assert rows("tokens") == summary["tokens"]
    assert rows("windows") == summary["subjects"]  # no record here needs a second window
    assert rows("real_slots") == summary["tokens"]
    slots = rows("real_slots") + rows("padding")
    assert checks(summary)["mask_ones_then_zeros:windows"] == ("pass", 0, slots)


def test_a_short_window_is_reported_as_truncation():
    summary, _ = in_memory(CLINIC, "model={max_length: 4, attention: visit_causal}")
    assert checks(summary)["truncation"] == ("warn", 1, 11)


def test_a_step_holds_16_tokens_for_each_place_in_half_a_window(tmp_path):
    data = deliver(tmp_path, events="id,visit,code\n" + "".join(f"a,v1,C{n}\n" for n in range(40)))
    assert checks(in_memory(data, "model.max_length=4")[0])["truncation"] == ("warn", 8, 40)


@pytest.mark.slow
def test_a_flipped_byte_in_a_shard_is_reported_and_repaired(tmp_path):
    run("prepare", CLINIC, tmp_path)
    (path,) = tmp_path.glob("store/shards/*/codes.npy")
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + b"\x01")
    assert raised(validate(CLINIC, tmp_path).summary)["shard_digests"] == 1
    repaired = run("prepare", CLINIC, tmp_path).summary
    assert repaired["reruns"]["shards"]["why"] == ["its stored output was damaged"]
    assert path.read_bytes() == whole
    arrays = len(list(path.parent.glob("*.npy")))
    assert checks(run("prepare", CLINIC, tmp_path).summary)["shard_digests"] == ("pass", 0, arrays)
