"""Each archive holds simulated tables and what a release made of them. Never write one again."""

import shutil

import polars as pl
import pytest

from ehrpipe import (
    issued,
    issued_scores,
    models,
    open_run,
    predict,
    promote,
    promotions,
    rollback,
    train,
)
from ehrpipe.commands import upkeep
from ehrpipe.commands.inspect import trace
from ehrpipe.errors import UsageError
from ehrpipe.registry import history
from ehrpipe.registry.promotions import read_log
from ehrpipe.store import records
from ehrpipe.store.documents import write_document
from ehrpipe.store.entries import read_sealed, sealed
from ehrpipe.store.folder import PROMOTIONS, Folder
from tests.deliveries import CASES, LINEAR, predicted, run

pytestmark = pytest.mark.slow


def assert_gives_the_stored_risks(folder, model, task=None):
    predicted(folder / "data", folder / model, folder / "again.parquet", task=task)
    again = pl.read_parquet(folder / "again.parquet")["risk_365d"].to_list()
    stored = open_run(folder / "out", task=task).predictions()["risk_365d"].to_list()
    assert again == pytest.approx(stored, abs=1e-5)


@pytest.mark.parametrize("version", ["1", "2", "2-streams"])
def test_a_folder_of_each_format_opens_whole(tmp_path, version):
    shutil.unpack_archive(CASES / f"format-{version}.zip", tmp_path)
    result = open_run(tmp_path / "out")
    assert upkeep.verify(Folder.open(tmp_path / "out"))[1] == []
    assert len(result.tokens()) == result.summary["tokens"] > 0
    assert len(result.labels()) == len(result.predictions()) >= result.summary["landmarks"] > 0
    assert sum(int(batch.attention_mask.sum()) for batch in result.batches("train")) > 0
    sections = dict(trace(tmp_path / "out", result.labels()["subject_id"][0]))
    assert len(sections["Source rows: diagnoses"]) > 0 and len(sections["Risk by landmark"]) > 0
    assert len(result.subject(result.labels()["subject_id"][0]).timeline()) > 0
    assert len(models(tmp_path / "out")) == 1
    assert_gives_the_stored_risks(tmp_path, "out")
    assert train(tmp_path / "out", settings=["training.seed=3"]).summary["stages"]["train"] == "ran"


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_folder_of_each_format_accepts_a_second_task(tmp_path, version):
    shutil.unpack_archive(CASES / f"format-{version}.zip", tmp_path)
    out = tmp_path / "out"
    (first,), predictions = (
        history.tasks(Folder.open(out)),
        (out / "predictions.parquet").read_bytes(),
    )
    run("run", tmp_path / "data", out, *LINEAR, "output.keep_runs=1", task="readmission")
    upkeep.clean(Folder.open(out))
    assert {line.task: line.state for line in models(out)} == dict.fromkeys(
        (first, "readmission"), "current"
    )
    assert (out / "tasks" / first / "predictions.parquet").read_bytes() == predictions
    assert upkeep.verify(Folder.open(out))[1] == []
    assert_gives_the_stored_risks(tmp_path, "out", first)


def test_an_older_folder_has_the_task_of_its_current_model_whatever_it_held_before(tmp_path):
    shutil.unpack_archive(CASES / "format-2.zip", tmp_path)
    out = Folder.open(tmp_path / "out")
    document = read_sealed(out.root / "runs/000001.json") | {"id": "000002"}
    first = document["summary"]["task"]["name"]
    document["summary"]["run"] = document["summary"]["model"]["run"] = "000002"
    document["summary"]["task"]["name"] = document["config"]["task"]["name"] = "later"
    write_document(out.root / "runs/000002.json", sealed(document))
    records.write_run_ids(out, ["000001", "000002"])
    (event,) = read_log(out)
    write_document(out.root / PROMOTIONS, {"events": [event, event | {"run": "000002"}]})
    assert history.tasks(out) == ["later"]
    assert history.latest_passed(out, "train").id == "000002"
    assert [line.state for line in models(out.root)] == ["replaced", "current"]
    with pytest.raises(UsageError, match="no earlier model"):
        rollback(out.root)
    promote(out.root, 1)
    assert history.tasks_in_use(out) == sorted([first, "later"])


def test_a_shared_model_of_format_2_keeps_its_risks(tmp_path):
    """It is a blend of all three families, with values, traits and two outcomes."""
    shutil.unpack_archive(CASES / "format-2.zip", tmp_path)
    assert_gives_the_stored_risks(tmp_path, "model.zip")


def test_a_folder_of_format_3_keeps_its_pretraining_its_tasks_and_what_was_issued(tmp_path):
    """Readmission is read from the pretrained heads, and the blend for mortality is a zip too."""
    shutil.unpack_archive(CASES / "format-3.zip", tmp_path)
    data, out = tmp_path / "data", tmp_path / "out"
    assert upkeep.verify(Folder.open(out))[1] == []
    assert [(event.task, event.by) for event in promotions(out)] == [
        ("readmission", "ehrpipe@localhost"),
        ("mortality", "ehrpipe@localhost"),
    ]
    issues, stored = issued(out), open_run(out, task="mortality")
    assert issues["kind"].to_list() == ["scores", "scores", "worklist"]
    repeated = issued_scores(out, issues["issue"][1])  # stored as changes to the first
    assert sorted(repeated["risk_365d"]) == pytest.approx(sorted(stored.predictions()["risk_365d"]))
    assert issued_scores(out, issues["issue"][2])["rank"].drop_nulls().len() == 5
    assert len(stored.subject(stored.labels()["subject_id"][0]).outlook(days=365)) > 0

    for model, task, risk in (
        (out, "readmission", "risk_30d"),
        (out, "mortality", "risk_365d"),
        (tmp_path / "model.zip", "mortality", "risk_365d"),
    ):
        before = open_run(out, task=task).predictions()
        again = before.join(predict(data, model, task=task), ["subject_id", "prediction_time"])
        assert again[f"{risk}_right"].to_list() == pytest.approx(before[risk].to_list(), abs=1e-5)
    retrained = train(out, task="mortality", settings=["training.seed=3"]).summary
    assert retrained["model"]["pretrained"]
