import os
import shutil
import subprocess
import sys

import pytest

from ehrpipe import open_run
from ehrpipe.cli import main
from ehrpipe.commands import upkeep
from ehrpipe.store.folder import Folder
from tests.deliveries import CASES, LINEAR, QUICK_MODEL, ROOT, copy_tables, edit_table, run


@pytest.fixture
def call(monkeypatch, capsys):
    def with_arguments(*arguments):
        monkeypatch.setattr(sys, "argv", ["ehrpipe", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return with_arguments


@pytest.fixture(scope="module")
def good(simulated, tmp_path_factory):
    out = tmp_path_factory.mktemp("good") / "out"
    run("run", simulated, out, *LINEAR)
    return out


def truncate(data):
    path = data / "hosp" / "prescriptions.csv.gz"
    path.write_bytes(path.read_bytes()[:-500])


@pytest.mark.filterwarnings("ignore:Run .* failed")
@pytest.mark.parametrize(
    ("spoil", "code", "message"),
    [
        (shutil.rmtree, 2, "data does not exist"),
        (lambda data: (data / "hosp" / "admissions.csv.gz").unlink(), 2, 'no table "admissions"'),
        (
            lambda data: edit_table(data, "patients", lambda t: t.drop("dod")),
            2,
            'patients.csv.gz has no column "dod"',
        ),
        (
            lambda data: edit_table(data, "admissions", lambda t: t.clear()),
            3,
            "table_has_rows:visits",
        ),
        (truncate, 3, "prescriptions.csv.gz: the compressed file is truncated"),
        (
            lambda data: (data / "ehrpipe.yaml").write_text("trainig: {}"),
            2,
            'Did you mean "training"',
        ),
    ],
    ids=["folder", "table", "column", "empty table", "truncated gzip", "config key"],
)
@pytest.mark.slow
def test_bad_input_gets_one_message_and_leaves_the_last_good_output(
    call, simulated, good, tmp_path, spoil, code, message
):
    data, out = copy_tables(simulated, tmp_path / "data"), shutil.copytree(good, tmp_path / "out")
    spoil(data)
    exit_code, printed, errors = call("run", data, "--out", out, "--no-prefect")
    assert (exit_code, printed, errors.count("error:"), errors.count(message)) == (code, "", 1, 1)
    assert upkeep.verify(Folder.open(out))[1] == []
    assert open_run(out).predictions().equals(open_run(good).predictions())
    assert (out / "predictions.parquet").read_bytes() == (good / "predictions.parquet").read_bytes()


def test_data_from_before_a_failed_run_comes_with_a_warning(call, clinic, tmp_path):
    arguments = ("prepare", clinic, "--out", tmp_path / "out", "--no-prefect")
    assert call(*arguments)[0] == 0
    assert call(*arguments, "--set", "validation.max_faulty_share=0")[0] == 3
    result = open_run(tmp_path / "out")
    assert result.summary["status"] == "failed"
    with pytest.warns(UserWarning, match="This data is from run 000001"):
        assert len(result.tokens()) == 11


@pytest.mark.slow
def test_four_subjects_in_eight_partitions_run_to_the_end_with_plain_lines(call, tmp_path):
    code, printed, progress = call(
        "run",
        CASES / "clinic",
        "--out",
        tmp_path,
        "--no-prefect",
        "--set",
        "execution.partitions=8",
        *(f"--set={setting}" for setting in QUICK_MODEL),
    )
    assert code == 0
    assert "read: running" in progress and "\x1b" not in progress
    assert "4 subjects, 2 deaths, 7 visits, 11 tokens, 6 landmarks" in printed
    assert open_run(tmp_path).predictions()["risk_365d"].is_between(0, 1).sum() == 6
    assert "DX//038.9" in call("inspect", tmp_path, "--subject", "7")[1]


@pytest.mark.slow
def test_each_command_on_a_folder_takes_the_task_that_is_named(call, clinic, tmp_path):
    out, scores, model = tmp_path / "out", tmp_path / "s.csv", tmp_path / "m.zip"
    for task in ("mortality", "readmission"):
        run("run", clinic, out, "model.kind=linear", task=task)
    scoring = ("predict", clinic, "--model", out, "--to", scores, "--no-prefect")
    code, _, errors = call(*scoring)
    assert code == 2 and "mortality" in errors and "readmission" in errors
    for arguments, words in (
        (scoring, "Using the model of run 000001"),
        (("export-model", out, "--to", model, "--allow-rare"), "the model of run 000001"),
        (("inspect", out, "--subject", "7"), "000001"),
        (("export-meds", out, "--to", tmp_path / "meds"), "(run 000001)"),
        (("models", out), "000001"),
        (("promote", out, "1"), "000001"),
        (("train", out), "run 000001"),
    ):
        code, printed, errors = call(*arguments, "--task", "mortality")
        assert (code, words in printed + errors, "000002" in printed) == (0, True, False), arguments
    assert call("promote", out, "2", "--task", "mortality")[0] == 2
    assert "no earlier model" in call("rollback", out, "--task", "readmission")[2]


@pytest.mark.slow
def test_one_subject_is_printed_and_then_forgotten(call, simulated, good, tmp_path):
    out = shutil.copytree(good, tmp_path / "out")
    subject = open_run(out).labels()["subject_id"][0]
    code, printed, _ = call(
        "predict", simulated, "--model", out, "--subject", subject, "--no-prefect"
    )
    assert code == 0 and subject in printed and "0 read" not in printed
    code, printed, errors = call("forget", out, "--subject", subject)
    assert code == 0 and "Rows were removed" in printed and subject not in printed + errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("clean o --keep 0", "--keep: give a number of 1 or more."),
        ("serve --data d --out o --port 70000", "--port: give a number from 0 to 65535."),
        ("predict d --model m --to s.csv --horizon 30", "need --worklist"),
        ("evaluate d --model m --out o --from 01/02/2024", '--from "01/02/2024"'),
        ("predict d --model m --to s.csv --data-docs", "unrecognized arguments"),
        ("predict d --model m", "with --to, or name one --subject"),
        ("prepare d", "required: --out"),
    ],
)
def test_a_wrong_flag_is_named(call, arguments, message):
    code, _, errors = call(*arguments.split())
    assert code == 2 and message in errors


def test_a_stray_value_is_not_quoted(call):
    code, _, errors = call("forget", "out", "--subject", "P-111", "P-222", "--subjct=P-333")
    assert code == 2 and "VALUE --subjct." in errors and "P-" not in errors


def test_init_never_overwrites_a_config(call, clinic):
    before = (clinic / "ehrpipe.yaml").read_text()
    assert call("init", clinic)[0] == 2
    assert (clinic / "ehrpipe.yaml").read_text() == before


@pytest.mark.slow
def test_a_command_whose_reader_has_left_still_finishes(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["validate", CASES / "clinic", "--out", tmp_path, "--no-prefect"]
    command = [sys.executable, "-m", "ehrpipe", *arguments]
    done = subprocess.run(command, stdout=writer, stderr=writer, cwd=ROOT)
    os.close(writer)
    assert (done.returncode, open_run(tmp_path).summary["status"]) == (0, "passed")


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ehrpipe", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    imported = imported_by("--help")
    assert "argparse" in imported
    assert not imported & {"numpy", "polars", "torch", "prefect", "great_expectations", "pyarrow"}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["models", "verify"])
def test_a_command_on_a_folder_imports_only_what_it_uses(good, command):
    imported = imported_by(command, good)
    assert "ehrpipe.store.folder" in imported
    assert not imported & {"polars", "torch", "prefect", "great_expectations", "pandas"}
