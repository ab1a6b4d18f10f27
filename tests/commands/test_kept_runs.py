"""`output.keep_runs`: a scheduled folder stops growing, and loses nothing that is in use."""

import pytest

import ehrpipe
from ehrpipe.commands import upkeep
from ehrpipe.errors import UsageError
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from tests.deliveries import LINEAR, deliver, hospital, refused, run

KEEP_ONE = "output.keep_runs=1"


def tonight(tmp_path, code):
    return deliver(tmp_path / "data", events=f"id,visit,code\na,v1,{code}")


@pytest.mark.slow
def test_a_folder_stops_growing_whether_its_nights_pass_or_fail(tmp_path):
    out, entries = tmp_path / "out", []
    for code in "AB":
        run("prepare", tonight(tmp_path, code), out, KEEP_ONE, accept_drift=True)
    for code in "CDE":
        data = deliver(tonight(tmp_path, code), subjects=f"id,birth,death\n{code}")
        refused(data, out, KEEP_ONE, "validation.max_faulty_share=0")
        entries.append(len(list(out.glob("store/*/*"))))
    assert records.run_ids(Folder.open(out)) == ["000002", "000005"]
    assert entries[1] == entries[2]
    assert upkeep.verify(Folder.open(out))[1] == []
    assert ehrpipe.open_run(out, 2).tokens()["code"].to_list() == ["B"]


@pytest.mark.slow
def test_the_current_model_and_the_one_before_it_outlast_the_runs_that_are_kept(tmp_path):
    out = tmp_path / "out"
    for subjects in (400, 410, 420):
        run("run", hospital(tmp_path / "data", subjects), out, *LINEAR, KEEP_ONE)
    run("prepare", hospital(tmp_path / "data", 430), out, *LINEAR, KEEP_ONE)
    assert records.run_ids(Folder.open(out)) == ["000002", "000003", "000004"]
    assert ehrpipe.rollback(out) == "000002"
    assert ehrpipe.predict(tmp_path / "data", out)["model"][0].startswith("000002")


def test_what_is_fitted_for_a_pinned_run_stays_until_the_pin_is_gone(tmp_path):
    out = Folder.create(tmp_path / "out")
    upkeep.clean(out)
    fitted = out.subfolder("store", "fit", "0" * 24)
    records.pin(out, "child", "000001", seconds=60)
    upkeep.clean(out)
    assert fitted.exists()
    records.unpin(out, "child")
    upkeep.clean(out)
    assert not fitted.exists()


def test_a_folder_that_cannot_be_cleaned_warns_and_fails_no_command(tmp_path, caplog):
    out = Folder.create(tmp_path / "out")
    upkeep.clean(out)
    (out.subfolder("pins") / "child.json").write_text("{")
    with out.locked("prepare"), upkeep.keeping_only(out, 1, "mortality"):
        pass
    assert "older runs were not removed" in caplog.text


def test_at_least_one_run_is_kept(tmp_path):
    message = refused(
        tonight(tmp_path, "A"), tmp_path / "out", "output.keep_runs=0", error=UsageError
    )
    assert "keep_runs: must be at least 1" in message
