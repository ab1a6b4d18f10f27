"""Every ending of a command is recorded as what it was, apart from the verdict on the data."""

import json

import pytest

from ehrpipe import open_run, predict, train
from ehrpipe.engine.stage import Job
from ehrpipe.errors import DataError, UsageError
from tests.deliveries import QUICK_MODEL, copy_tables, edit_table, run

pytestmark = pytest.mark.slow


def raise_in(monkeypatch, stage, error):
    fill = Job.fill

    def failing(job, folder):
        if job.stage.name == stage:
            raise error
        return fill(job, folder)

    monkeypatch.setattr(Job, "fill", failing)


def ending(out):
    summary = json.loads((out / "summary.json").read_text())
    assert summary == open_run(out).summary
    return summary["command"], summary["status"], summary["verdict"], summary["model"]


@pytest.mark.parametrize("command", ["run", "train"])
@pytest.mark.parametrize(
    ("stage", "error", "status"),
    [
        ("train", OSError(5, "Input/output error"), "failed"),
        ("train", KeyboardInterrupt(), "interrupted"),
        ("evaluate", UsageError("It cannot be done."), "failed"),
    ],
)
def test_a_training_that_dies_claims_no_model_and_leaves_the_last_one_in_use(
    simulated, trained, monkeypatch, command, stage, error, status
):
    before, settings = (trained / "predictions.parquet").read_bytes(), ["training.seed=1"]
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        raise_in(patch, stage, error)
        if command == "run":
            run("run", simulated, trained, *QUICK_MODEL, *settings)
        else:
            train(trained, settings=settings)
    assert ending(trained) == (command, status, "passed", None)
    assert (trained / "predictions.parquet").read_bytes() == before
    with pytest.warns(UserWarning, match="Run 000002 (failed|was interrupted)"):
        open_run(trained).predictions()
    report = (trained / "report.html").read_text()
    assert "The data passed validation" in report and "failed validation" not in report


def test_a_command_that_stops_before_the_checks_gives_no_verdict(simulated, trained, monkeypatch):
    raise_in(monkeypatch, "labels", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        run("prepare", simulated, trained, "task.horizons_days=[60]", "splits.seed=1")
    assert ending(trained) == ("prepare", "interrupted", None, None)
    with pytest.warns(UserWarning, match="Run 000002 was interrupted"):
        assert len(open_run(trained).predictions()) > 0


def test_data_that_fails_is_the_only_ending_that_blames_the_data(simulated, trained, tmp_path):
    data = copy_tables(simulated, tmp_path / "data")
    edit_table(data, "diagnoses_icd", lambda rows: rows.head(3))
    with pytest.raises(DataError, match=r"report\.html$"):
        run("run", data, trained, *QUICK_MODEL)
    assert ending(trained) == ("run", "failed", "failed", None)
    assert "The data failed validation" in (trained / "report.html").read_text()


def test_the_shards_of_a_run_whose_training_died_can_be_trained_on(
    simulated, tmp_path, monkeypatch
):
    def look_and_die(job, folder, fill=Job.fill):
        if job.stage.name != "train":
            return fill(job, folder)
        assert ending(tmp_path)[1] == "unfinished"  # what a SIGKILL would leave
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(Job, "fill", look_and_die)
        run("run", simulated, tmp_path, *QUICK_MODEL)
    with pytest.raises(UsageError, match="has no model"):
        predict(simulated, tmp_path)
    assert train(tmp_path).summary["model"]["run"] == "000002"


def test_train_records_the_settings_that_it_was_given(trained):
    result = train(trained, settings={"model.max_length": 4})
    assert result.summary["max_length"] == 4
    assert max(batch.codes.shape[1] for batch in open_run(trained).batches("train")) == 4
