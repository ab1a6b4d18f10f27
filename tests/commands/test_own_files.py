"""ehrpipe changes only the files that it wrote."""

import errno
import json
import shutil

import pytest

from ehrpipe import predict, train
from ehrpipe.commands import upkeep
from ehrpipe.errors import UsageError
from ehrpipe.store import publish, records
from ehrpipe.store.folder import Folder
from tests.deliveries import CASES, copy_tables, predicted, refused, run, validate

pytestmark = pytest.mark.slow


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "name", ["report.html", "summary.json", "predictions.parquet", "faulty_rows.csv", "gx/a.json"]
)
def test_a_users_folder_with_one_of_our_names_is_refused(tmp_path, name):
    mine = put(tmp_path / name)
    put(tmp_path / ".lock", "")
    assert "did not make" in refused(CASES / "clinic", tmp_path, error=UsageError)
    assert mine.read_text() == "mine"


def test_a_file_that_a_user_puts_where_a_later_run_would_write_is_kept(tmp_path):
    validate(CASES / "clinic", tmp_path)
    mine = put(tmp_path / "predictions.parquet")
    message = refused(CASES / "clinic", tmp_path, error=UsageError, command="run")
    assert "predictions.parquet: is not as ehrpipe wrote it" in message
    assert mine.read_text() == "mine"


def test_runs_and_clean_leave_a_users_files_among_ours(simulated, trained):
    names = "work/notes.txt work/tmp_results/a checkpoints/best.pt checkpoints/mine/a runs/a.json"
    mine = [put(trained / name) for name in (*names.split(), "store/train/a/b", ".notes.partial")]
    for days in (10, 20):
        run("prepare", simulated, trained, f"task.horizons_days=[{days}]")
    assert upkeep.clean(Folder.open(trained)).runs == 1
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)


def test_an_output_folder_among_the_tables_hides_none_of_them(simulated, tmp_path):
    data = copy_tables(simulated, tmp_path / "data")
    first, second = (validate(data, data / "hosp").summary for _ in range(2))
    assert second["ledger"] == first["ledger"]
    assert set(second["unread_files"]) <= set(first["unread_files"])


def test_clean_frees_a_disk_that_is_too_full_for_the_run_list(clinic, tmp_path, monkeypatch):
    for days in (300, 400):
        run("prepare", clinic, tmp_path, f"task.horizons_days=[{days}]")
    entries, write = len(list(tmp_path.glob("store/*/*"))), records.write_run_ids

    def write_if_there_is_room(out, ids):
        if len(list(tmp_path.glob("store/*/*"))) == entries:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(out, ids)

    monkeypatch.setattr(records, "write_run_ids", write_if_there_is_room)
    assert upkeep.clean(Folder.open(tmp_path)).runs == 1
    assert records.run_ids(Folder.open(tmp_path)) == ["000002"]
    assert upkeep.verify(Folder.open(tmp_path))[1] == []


@pytest.mark.parametrize("name", ["s.csv", "s.summary.json", "s.report.html", "s.faulty_rows.csv"])
def test_predict_replaces_no_file_that_it_did_not_write(simulated, trained_once, tmp_path, name):
    mine = put(tmp_path / name)
    with pytest.raises(UsageError, match=f"{name}: is not as ehrpipe wrote it"):
        predict(simulated, trained_once, tmp_path / "s.csv")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(mine.name, "mine")]


@pytest.mark.parametrize("header", ["subject_id,birth", "subject_id,prediction_time"])
def test_the_summary_of_other_scores_does_not_make_a_users_file_ours(
    simulated, trained_once, tmp_path, header
):
    predict(simulated, trained_once, tmp_path / "patients.parquet")
    mine = put(tmp_path / "patients.csv", f"{header}\n1,1950-01-01\n")
    with pytest.raises(UsageError, match="will not be replaced"):
        predict(simulated, trained_once, mine)


def test_scores_that_release_1_wrote_are_replaced(simulated, trained_once, tmp_path):
    summary = predicted(simulated, trained_once, tmp_path / "s.csv")
    old = {key: value for key, value in summary.items() if key not in ("written", "verdict")}
    put(tmp_path / "s.summary.json", json.dumps(old | {"format_version": 1}))
    put(tmp_path / "s.csv", "subject_id,prediction_time,risk_30d\n1,2020-01-01,0.5\n")
    assert predicted(simulated, trained_once, tmp_path / "s.csv")["scored"] == summary["scored"]


def test_new_scores_never_lie_beside_the_summary_of_old_ones(
    simulated, trained, tmp_path, monkeypatch
):
    to, copy, seen = tmp_path / "scores" / "s.csv", publish.copy_file, []
    predict(simulated, trained, to)
    train(trained, settings={"training.seed": 1})

    def copy_and_photograph(source, target, mode):
        copy(source, target, mode)
        if target == to:  # what a kill at this moment would leave
            seen.append(shutil.copytree(to.parent, tmp_path / "killed"))

    monkeypatch.setattr(publish, "copy_file", copy_and_photograph)
    predict(simulated, trained, to)
    summary = json.loads((seen[0] / "s.summary.json").read_text())
    assert (summary["status"], summary["scores_from_run"]) == ("unfinished", None)
    assert predicted(simulated, trained, seen[0] / "s.csv")["scores_from_run"] == "000002"
