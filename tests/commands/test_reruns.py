"""The same command reruns exactly what changed, and says why."""

import os

import polars as pl
import pytest

from ehrpipe import open_run
from ehrpipe.cohort import steps
from ehrpipe.errors import UsageError
from ehrpipe.sources import reading
from ehrpipe.sources.buckets import partition_of
from tests.deliveries import QUICK_MODEL, checks, copy_tables, edit_table, refused, run, validate

pytestmark = pytest.mark.slow

MODEL = {"train", "blend", "freeze", "predict", "tuning", "evaluate"}
OF_A_TASK = {"labels", "audit", "profile", "validate"}
OF_TOKENS = {"tokens", "gate", "token-totals", "shards"}


def ran(result):
    return {stage for stage, state in result.summary["stages"].items() if state == "ran"}


def test_an_unchanged_run_reruns_nothing_even_from_a_copy(simulated, trained, tmp_path):
    result = run("run", copy_tables(simulated, tmp_path / "data"), trained, *QUICK_MODEL)
    assert ran(result) == set()
    assert result.summary["stages"].keys() > MODEL


@pytest.mark.parametrize(
    ("command", "override", "stages", "why"),
    [
        ("run", "training.seed=1", {"fit", *MODEL}, ("train", "training settings changed")),
        (
            "run",
            "validation.max_faulty_share=0.2",
            {"validate", "freeze"},
            ("validate", "validation settings changed"),
        ),
        (
            "prepare",
            "model.max_length=32",
            {"gate", "token-totals", "validate"},
            ("gate", "window changed"),
        ),
    ],
)
def test_a_setting_reruns_what_depends_on_it(simulated, trained, command, override, stages, why):
    result = run(command, simulated, trained, *QUICK_MODEL, override)
    assert ran(result) == stages
    assert result.summary["reruns"][why[0]]["why"] == [why[1]]


def test_a_second_task_reads_cleans_and_checks_no_row_again(clinic, tmp_path):
    (clinic / "times.csv").write_text("MRN,time\n007,2022-01-01\n007,2022-01-01")
    own = "{table: events, type: expect_column_values_to_not_be_null, kwargs: {column: code}}"
    settings = (f"validation.expectations=[{own}]", "validation.thresholds.outcome_found.fail=1")

    def prepared(*task):
        return run("prepare", clinic, tmp_path / "out", *settings, *task)

    first = prepared()
    second = prepared("task=readmission")
    assert ran(second) == OF_A_TASK
    assert checks(second.summary).keys() >= checks(first.summary).keys()

    # Landmarks that are no visits' ends need tokens of their own, and only their own table is read.
    listed = prepared("task.name=listed", "task.landmarks={file: times, time: time}")
    assert ran(listed) == OF_A_TASK | OF_TOKENS | {"read", "cohort_table", "rejects"}
    assert listed.summary["reruns"]["read"]["ran"] == 1
    assert listed.summary["ledger"]["landmarks"] == {
        "read": 2,
        "kept": 1,
        "set_aside": {"duplicate": 1},
    }
    assert checks(listed.summary)["duplicate:landmarks"] == ("warn", 1, 2)
    assert checks(listed.summary)["ledger_balances"] == ("pass", 0, 4)

    again = prepared()
    assert ran(again) == set()
    assert again.summary["checks"] == first.summary["checks"]


def test_a_new_stage_version_reruns_that_stage(simulated, trained, monkeypatch):
    monkeypatch.setattr(steps.tokens, "version", 0)
    result = run("run", simulated, trained, *QUICK_MODEL)
    assert ran(result) == {"tokens"}
    assert result.summary["reruns"]["tokens"]["why"] == ["stage version changed"]


def test_a_new_release_runs_the_data_stages_again_and_keeps_the_model(
    simulated, trained, monkeypatch
):
    monkeypatch.setattr("ehrpipe.__version__", "99")
    assert validate(simulated, trained, *QUICK_MODEL).summary["model"]
    result = run("run", simulated, trained, *QUICK_MODEL)
    assert result.summary["reruns"]["shards"]["why"] == ["ehrpipe's version changed"]
    assert result.summary["stages"]["train"] == "cached"


def test_new_input_of_the_same_size_and_date_never_gives_old_output(clinic, tmp_path):
    validate(clinic, tmp_path / "out")
    path = clinic / "diagnoses.csv"
    before = path.stat()
    path.write_text(path.read_text().replace("E11.9", "E10.9"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = validate(clinic, tmp_path / "out")
    assert result.summary["reruns"]["read"] == {
        "ran": 1,
        "cached": 2,
        "why": ["input files changed"],
    }
    assert "DX//E10.9" in result.tokens()["code"]


def test_with_a_frozen_vocabulary_only_the_changed_subjects_partitions_are_rebuilt(
    simulated, trained, tmp_path
):
    data, out = copy_tables(simulated, tmp_path / "data"), tmp_path / "out"
    frozen = (f"vocabulary.from={trained}", "execution.partitions=2")
    run("prepare", data, out, *frozen)
    changed = edit_table(data, "diagnoses_icd", lambda rows: rows)["subject_id"][:1].to_list()
    edit_table(
        data, "diagnoses_icd", lambda rows: rows.filter(~pl.col("subject_id").is_in(changed))
    )
    result = run("prepare", data, out, *frozen)
    rebuilt = len({partition_of(subject, 2) for subject in changed})
    assert [result.summary["reruns"][stage]["ran"] for stage in ("tokens", "shards")] == [
        rebuilt
    ] * 2
    assert result.tokens().equals(validate(data, tmp_path / "fresh", *frozen).tokens())


def test_predictions_last_as_long_as_the_data_they_were_made_from(simulated, trained, tmp_path):
    before = open_run(trained).predictions()
    assert validate(simulated, trained, *QUICK_MODEL).predictions().equals(before)
    data = copy_tables(simulated, tmp_path / "data")
    edit_table(data, "diagnoses_icd", lambda rows: rows.head(-5))
    with pytest.raises(UsageError, match="has no predictions"):
        run("prepare", data, trained, *QUICK_MODEL).predictions()
    assert not (trained / "predictions.parquet").exists()


def test_an_input_that_changes_while_it_is_read_is_noticed(clinic, tmp_path, monkeypatch):
    original = reading.write_buckets

    def append_meanwhile(*arguments):
        original(*arguments)
        with (clinic / "diagnoses.csv").open("a") as file:
            file.write("007,E1,V70.0\n")

    with monkeypatch.context() as patch:
        patch.setattr(reading, "write_buckets", append_meanwhile)
        assert "diagnoses.csv: the file changed while it was being read" in refused(
            clinic, tmp_path / "out"
        )
    assert "DX//V70.0" in validate(clinic, tmp_path / "out").tokens()["code"]
