"""The command `pretrain`, which needs no task and disturbs none, and a subject's outlook."""

import logging
import shutil
import subprocess
import sys

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrpipe import api, open_run
from ehrpipe.commands.upkeep import clean
from ehrpipe.errors import UsageError
from ehrpipe.store.folder import Folder
from tests.deliveries import (
    LINEAR,
    WITH_ONLY_TRAINING_LIBRARIES,
    command_line,
    deliver,
    refused,
    run,
)

pytestmark = pytest.mark.slow

QUICK = ("model.size=tiny", "training.pretraining_epochs=1")
READ_OFF = ("model.kind=pretrained", "evaluation.baselines=false")
HEART = "task={name: heart, outcome: {codes: DX//HEART}, horizons_days: 90"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Nobody dies. In the third visit, SMOKES leads to LUNG and SNORES to HEART."""
    subjects, visits, events = ["id,birth,death"], ["id,visit,start,end"], ["id,visit,code"]
    for n in range(400):
        subjects.append(f"s{n},1950-01-01,")
        codes = [("DX//SMOKES", "RX//A", "DX//LUNG"), ("DX//SNORES", "RX//A", "DX//HEART")][n % 2]
        for month, code in zip((1, 3, 5), codes, strict=True):
            visits.append(f"s{n},{n}-{month},2020-0{month}-01 08:00,2020-0{month}-02 09:00")
            events.append(f"s{n},{n}-{month},{code}")
    # An open stay, and one that was never closed.
    visits += ["s0,open,2020-05-03 08:00,", "s1,stale,2018-01-01 08:00,"]
    tables = {"subjects": subjects, "visits": visits, "events": events}
    texts = {name: "\n".join(lines) for name, lines in tables.items()}
    return deliver(tmp_path_factory.mktemp("data"), **texts)


def copies_of(out, task):
    return {path.name: path.read_bytes() for path in (out / "tasks" / task).iterdir()}


@pytest.mark.parametrize("landmarks", ["visit_end", "{every: 12h}"])
def test_it_needs_no_outcome_and_a_later_run_finds_it_stored(data, tmp_path, landmarks):
    task = f"{HEART}, landmarks: {landmarks}}}"
    summary = run("pretrain", data, tmp_path, *QUICK, *[task] * ("every" in task)).summary
    assert (summary["deaths"], summary["landmarks"]) == (0, None)
    assert "labels" not in summary["stages"] and summary["pretraining"]["groups"]
    assert "Pretraining report" in (tmp_path / "report.html").read_text()
    with pytest.raises(UsageError, match=r"no shards for a task\. Run `ehrpipe prepare`"):
        api.train(tmp_path)
    later = run("run", data, tmp_path, *QUICK, *READ_OFF, task)
    assert later.summary["stages"]["pretrain"] == "cached"
    assert later.summary["model"]["pretraining"] == summary["pretraining"]
    assert len(later.subject("s2").outlook(30, at="2020-01-03")) == 3


def test_it_leaves_a_tasks_report_model_and_baseline_as_they_were(data, tmp_path):
    settings = (f"{HEART}}}", *QUICK, *LINEAR)
    first = run("run", data, tmp_path, *settings)
    before = copies_of(tmp_path, "heart")
    for pretrained in (run("pretrain", data, tmp_path, *settings), api.pretrain(tmp_path)):
        with pytest.raises(UsageError, match="task=NAME"):
            pretrained.labels()
    assert copies_of(tmp_path, "heart") == before
    assert [model.run for model in api.models(tmp_path)] == ["000001"]
    assert len(api.predict(data, tmp_path))
    assert api.train(tmp_path).summary["task"]["name"] == "heart"
    assert run("validate", data, tmp_path, *settings).summary["checks"] == first.summary["checks"]
    with pytest.raises(UsageError, match="no pretrained network"):
        first.subject("s2").outlook()


def test_clean_keeps_a_pretraining_until_its_data_is_replaced(data, tmp_path):
    def pretrainings_after(*settings):
        for _ in range(2):
            run("run", data, tmp_path, f"{HEART}}}", *LINEAR, *settings)
        clean(Folder.open(tmp_path))
        return len(list(tmp_path.glob("store/pretrain/*")))

    never_in_use = (*LINEAR, *QUICK, *READ_OFF, "scoring.promotion=manual")
    run("run", data, tmp_path, f"{HEART}}}", *never_in_use)
    assert pretrainings_after() == 1
    assert pretrainings_after("splits.seed=1") == 0


def test_on_a_bare_image_it_resumes_after_a_kill_and_ends_with_the_same_weights(
    data, tmp_path, caplog
):
    settings = ("model.size=tiny", "training={pretraining_epochs: 30, patience: 30}")
    out = tmp_path / "out"
    run("prepare", data, out, f"{HEART}}}", *settings)
    undisturbed = shutil.copytree(out, tmp_path / "undisturbed")
    with subprocess.Popen(command_line("pretrain", out), stderr=subprocess.PIPE, text=True) as job:
        next(line for line in job.stderr if "epoch 3 of" in line)
        job.kill()
    clean(Folder.open(out))
    caplog.set_level(logging.INFO)
    assert api.pretrain(out).summary["stages"]["pretrain"] == "ran"
    assert "epoch 30 of" in caplog.text and "epoch 1 of" not in caplog.text

    bare = WITH_ONLY_TRAINING_LIBRARIES + "from ehrpipe.cli import main\nmain()"
    subprocess.run([sys.executable, "-c", bare, "pretrain", undisturbed], check=True)
    [ours], [theirs] = (
        f.glob("store/pretrain/*/pretrained.safetensors") for f in (out, undisturbed)
    )
    assert ours.read_bytes() == theirs.read_bytes()


def test_an_outlook_ranks_the_new_diagnoses_from_what_was_known_by_then(data, tmp_path):
    run("pretrain", data, tmp_path, "model.size=tiny", "training.pretraining_epochs=20")
    smoker, snorer = map(open_run(tmp_path).subject, ("s2", "s3"))
    early = [one.outlook(days=90, at="2020-03-10") for one in (smoker, snorer)]
    assert [rows["code"][0] for rows in early] == ["DX//LUNG", "DX//HEART"]
    assert set(early[0]["code"]) == {"DX//LUNG", "DX//HEART", "DX//SNORES"}
    assert early[0]["risk"][0] > 0.5 > early[0]["risk"][1]
    assert_frame_equal(smoker.outlook("2160h", at="2020-04-30"), early[0])
    assert set(smoker.outlook(90, prefix="")["code"]) == {"DX//HEART", "DX//SNORES"}
    assert smoker.outlook(90, "2020-01-03", "RX//").select(pl.col("code")).item() == "RX//A"
    with pytest.raises(UsageError, match="days: give more than 0 and at most"):
        smoker.outlook(days=10_000)
    with pytest.raises(UsageError, match="No visit of this subject has ended by that time"):
        smoker.outlook(at="2019-01-01")


def test_a_request_that_means_nothing_is_refused(data, tmp_path):
    with pytest.raises(UsageError, match="with --out OUT, or else a prepared output folder"):
        api.pretrain(data)
    usage = {"error": UsageError}
    off = "training.pretraining_epochs=0"
    assert "0 turns pretraining off" in refused(data, tmp_path, off, command="pretrain", **usage)
    assert "is for `ehrpipe pretrain`" in refused(data, tmp_path, "task.name=pretraining", **usage)
