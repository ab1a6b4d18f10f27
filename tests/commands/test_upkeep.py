"""Verifying, cleaning and permissions."""

import json
import shutil
import stat
import subprocess
import sys

import pytest

from ehrpipe import open_run, train
from ehrpipe.commands import upkeep
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.store import records
from ehrpipe.store.folder import MARKER, Folder
from tests.deliveries import (
    CASES,
    QUICK_MODEL,
    WITH_ONLY_TRAINING_LIBRARIES,
    copy_tables,
    edit_table,
    ehrpipe,
    predicted,
    refused,
    run,
)

pytestmark = pytest.mark.slow


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 2 // 3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "pattern",
    [
        "store/shards/*/codes.npy",
        "store/shards/*/manifest.json",
        "store/labels/*/labels.parquet",
        "store/train/*/model.safetensors",
        "predictions.parquet",
        "runs/000001.json",
    ],
)
def test_verify_finds_one_flipped_byte_and_a_rerun_repairs_it(simulated, trained, pattern):
    before = open_run(trained).predictions()
    (path,) = trained.glob(pattern)
    flip_a_byte(path)
    assert upkeep.verify(Folder.open(trained))[1] == [path.relative_to(trained).as_posix()]
    assert run("run", simulated, trained, *QUICK_MODEL).predictions().equals(before)
    assert upkeep.verify(Folder.open(trained))[1] == []


def test_a_damaged_shard_never_reaches_a_model_and_exits_with_4(trained):
    flip_a_byte(next(trained.glob("store/shards/*/ages.npy")))
    with pytest.raises(DamagedOutputError, match=r"ages\.npy: does not match its digest"):
        open_run(trained).batches("train")
    assert ehrpipe("train", trained, "--set", "training.seed=5").returncode == 4
    assert ehrpipe("verify", trained).returncode == 4


def test_clean_keeps_the_latest_run_the_latest_model_and_pins(simulated, trained, tmp_path):
    data, out = copy_tables(simulated, tmp_path / "data"), Folder.open(trained)
    for _ in range(3):
        edit_table(data, "diagnoses_icd", lambda rows: rows.head(-5))
        run("prepare", data, trained)
    edit_table(data, "admissions", lambda rows: rows.head(20))
    refused(data, trained)
    records.pin(out, "child", "000002")
    cleaned = upkeep.clean(out)
    assert records.run_ids(out) == ["000001", "000002", "000004", "000005"]
    assert (cleaned.runs, upkeep.verify(out)[1]) == (1, [])
    assert len(list(trained.glob("store/shards/*"))) == 3
    records.unpin(out, "child")
    assert upkeep.clean(out).runs == 1
    assert predicted(simulated, trained, tmp_path / "s.csv")["model"]["run"] == "000001"


def test_training_on_an_older_run_leaves_the_newest_delivery_the_default(simulated, trained):
    run("prepare", simulated, trained, *QUICK_MODEL, task="readmission")
    assert train(trained, run="1").summary["task"]["name"] == "mortality"
    upkeep.clean(Folder.open(trained))
    assert train(trained).summary["task"]["name"] == "readmission"


def test_clean_keeps_a_model_that_scoring_has_named(simulated, trained, tmp_path):
    for seed in (1, 2):
        train(trained, settings=[f"training.seed={seed}"])
    for _ in range(2):
        assert (
            predicted(simulated, trained, tmp_path / "s.csv", "scoring.model=2")["scores_from_run"]
            == "000002"
        )
        upkeep.clean(Folder.open(trained))


def test_outputs_are_private_unless_shared_with_the_group(tmp_path):
    out = tmp_path / "out"

    def modes():
        return {
            (p.is_dir(), stat.S_IMODE(p.stat().st_mode) & 0o777) for p in (out, *out.rglob("*"))
        }

    run("run", CASES / "clinic", out, *QUICK_MODEL)
    assert modes() == {(True, 0o700), (False, 0o600)}
    run(
        "run",
        CASES / "clinic",
        out,
        *QUICK_MODEL,
        "output.shared_with_group=true",
        task="readmission",
    )
    assert modes() == {(True, 0o770), (False, 0o660)}
    run("validate", CASES / "clinic", out)
    assert modes() == {(True, 0o770), (False, 0o660)}


def test_a_folder_of_someone_elses_is_not_taken_over(tmp_path):
    (tmp_path / "work" / "thesis").mkdir(parents=True)
    assert "did not make" in refused(CASES / "clinic", tmp_path, error=UsageError)
    assert (tmp_path / "work" / "thesis").exists()


@pytest.mark.parametrize("pattern", [MARKER, "runs/000001.json", "store/tokens/*/manifest.json"])
def test_a_newer_format_is_refused_and_left_alone(simulated, trained, pattern):
    (path,) = trained.glob(pattern)
    newer = json.dumps(json.loads(path.read_text()) | {"format_version": 99})
    path.write_text(newer)
    with pytest.raises(UsageError, match=r"has format 99.*Upgrade ehrpipe"):
        open_run(trained).tokens()
    assert "Upgrade ehrpipe" in refused(simulated, trained, error=UsageError)
    assert path.read_text() == newer


BARE = WITH_ONLY_TRAINING_LIBRARIES + "from ehrpipe.cli import main\nmain()"


def test_a_copied_folder_trains_on_a_bare_image(simulated, tmp_path):
    run("prepare", simulated, tmp_path / "here", "training.epochs=1", "model.size=tiny")
    there = shutil.copytree(tmp_path / "here", tmp_path / "there")
    shutil.rmtree(tmp_path / "here")
    done = subprocess.run(
        [sys.executable, "-c", BARE, "train", there], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    result = open_run(there)
    assert len(result.predictions()) == len(result.labels())
    assert result.summary["metrics"]["horizons"].keys() == {"30", "90", "365"}
