"""`forget` leaves no row of a subject in any file, and leaves the models in use."""

import logging
import os
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from threading import Event

import polars as pl
import pyarrow as pa
import pytest

import ehrpipe
from ehrpipe.commands import predict, upkeep
from ehrpipe.commands.export_meds import export_meds
from ehrpipe.commands.forget import as_read, forget
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.registry.issued import ModelNote
from ehrpipe.store.folder import Folder
from ehrpipe.store.issues import Issues
from tests.deliveries import CASES, LINEAR, hospital, run

pytestmark = pytest.mark.slow

GONE = "=mrn 90210"  # a spreadsheet gets it with an apostrophe
# The tests work on a copy of `out`, so all of these lie outside it.
DELIVERED = ("out/scores.parquet", "elsewhere.csv", "out/lists/ward.csv")


@cache
def decoded(suffix, content):
    """With all that a table's buffers hold, even where no row points to it."""
    if suffix == ".parquet":
        return content + repr(pl.read_parquet(content).rows()).encode()
    if suffix not in (".arrow", ".arrows"):
        return content
    table = (pa.ipc.open_file if suffix == ".arrow" else pa.ipc.open_stream)(content).read_all()
    chunks = (chunk for column in table.columns for chunk in column.chunks)
    buffers = (buffer.to_pybytes() for chunk in chunks for buffer in chunk.buffers() if buffer)
    return b"".join(buffers) + repr(table.to_pylist()).encode()


def files_naming(subject, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(
        path.relative_to(folder).as_posix()
        for path in files
        if subject in path.name or subject.encode() in decoded(path.suffix, path.read_bytes())
    )


def renamed(folder, old, new):
    for path in folder.glob("*.csv"):
        rows = pl.read_csv(path, infer_schema=False)
        rows.with_columns(pl.col("id").replace(old, new)).write_csv(path)
    return folder


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Two tasks, with scores, a list, an evaluation, an export and what killed runs leave."""
    folder = tmp_path_factory.mktemp("forget")
    data, out = renamed(hospital(folder / "data", 240), "s5", GONE), folder / "out"
    settings = (*LINEAR, "task.horizons_days=[365]")
    run("run", data, out, *settings, "task.name=second")
    labels = run("run", data, out, *settings).labels()
    assert labels.filter(subject_id=GONE)["split"].item() != "held_out"
    model = {"model": out, "task": "mortality"}
    for to in (out / "scores.parquet", folder / "elsewhere.csv"):
        ehrpipe.predict(data, to=to, **model)
    ehrpipe.predict(data, to=out / "lists/ward.csv", worklist=True, reasons=0, **model)
    ehrpipe.evaluate(data, out=out / "monitor", **model)
    export_meds(out, out / "meds")
    for name in (
        "work/.entry.a1b2c3d4.partial/x",
        "lists/.ward.csv.a1b2c3d4.partial",
        "meds/.rows.parquet.a1b2c3d4.partial",
        "ehrpipe-issued/mortality/20200101/.scores.parquet.a1b2c3d4.partial",
    ):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(GONE)
    for name in (".old.csv.work/ehrpipe-runs.json", f"checkpoints/{'a' * 24}/state"):
        (out / name).parent.mkdir(parents=True)
        (out / name).write_text(GONE)
    return folder


@pytest.fixture
def out(service, tmp_path):
    return Path(shutil.copytree(service / "out", tmp_path / "out"))


def assert_is_whole_without_the_subject(out):
    assert files_naming(GONE, out) == []
    for folder in (out, out / "monitor"):
        assert upkeep.verify(Folder.open(folder))[1] == []


def test_no_file_names_the_subject_and_the_others_keep_their_rows(service, out, caplog):
    tables = ("predictions.parquet", "tasks/second/predictions.parquet", "scores.parquet")
    before = [pl.read_parquet(out / name) for name in tables]
    listed = (out / "lists/ward.csv").read_text().splitlines()
    assert {"lists/ward.csv", *tables} < set(files_naming(GONE, out))
    issues = ehrpipe.issued(out)
    with caplog.at_level(logging.DEBUG):
        found = forget(out, [f" {GONE} "])

    assert_is_whole_without_the_subject(out)
    for name, rows in zip(tables, before, strict=True):
        assert pl.read_parquet(out / name).equals(rows.filter(pl.col("subject_id") != GONE))
    assert (out / "lists/ward.csv").read_text().splitlines() == [x for x in listed if GONE not in x]
    assert len(pl.read_parquet(out / "meds/metadata/subject_splits.parquet")) == 239
    assert found.learnt_by == ["run 000001 (second)", "run 000002 (mortality)"]
    assert found.copies_elsewhere == [str(service / name) for name in DELIVERED]
    assert [len(ehrpipe.issued_scores(out, one)) for one in issues["issue"][:2]] == [239, 239]
    assert found.files_of_others == found.settings == []
    assert GONE not in caplog.text + "".join(found.lines())
    assert forget(out, [GONE]).removed_from == []


def test_the_models_still_score_and_are_compared_promoted_and_exported(service, out, tmp_path):
    held_out = ehrpipe.open_run(out).labels().filter(split="held_out")["subject_id"][0]
    forget(out, [GONE])
    assert forget(out, [held_out]).learnt_by == []
    assert len(forget(out, [ehrpipe.open_run(out).labels().filter(split="train")[0, 0]]).learnt_by)
    for refused, error in (
        (lambda: ehrpipe.train(out), UsageError),
        (ehrpipe.open_run(out).tokens, DamagedOutputError),
    ):
        with pytest.raises(error, match="`ehrpipe forget` has removed its rows"):
            refused()
    data = hospital(tmp_path / "data", 240)
    again = ehrpipe.predict(data, out, out / "scores.parquet", task="mortality")
    assert again["risk_365d"].sort().equals(pl.read_csv(service / "elsewhere.csv")[:, 2].sort())
    assert ehrpipe.export_model(out, tmp_path / "model.zip", task="mortality", allow_rare=True).card
    decision = run("run", data, out, *LINEAR, "task.horizons_days=[365]").summary["model"]
    assert "landmarks that neither learnt from" in decision["promotion"]["reason"]
    assert ehrpipe.promote(out, 2) == "000002"
    upkeep.clean(Folder.open(out))
    assert_is_whole_without_the_subject(out)


def test_a_file_that_was_edited_or_copied_is_named_and_left_as_it_is(out):
    shutil.copy(out / "lists/ward.csv", out / f"notes on {GONE}.csv")
    with (out / "lists/ward.csv").open("a") as file:
        file.write("\n")
    edited = (out / "lists/ward.csv").read_bytes()
    assert forget(out, [GONE]).files_of_others == ["lists/ward.csv", "notes on [ID].csv"]
    assert (out / "lists/ward.csv").read_bytes() == edited


def test_an_id_that_nothing_has_changes_no_result(out):
    assert forget(out, ["nobody"]).lines()[0].startswith("No stored row has this ID")
    assert len(ehrpipe.open_run(out).tokens()) and (out / "faulty_rows.csv").exists()


def test_a_mistyped_id_among_others_is_told_of_by_its_place(out):
    found = forget(out, [GONE, "s7O", "s70"])
    assert found.unknown == [2] and "No stored row has ID 2 of those given" in found.lines()[1]


def test_the_task_of_a_model_that_is_gone_is_searched_for_the_id(out):
    note = ModelNote({"landmarks": {"query": "SELECT * FROM cohort WHERE id <> 'X9'"}}, "", {})
    note.save(Issues.of_task(Folder.open(out), "mortality"), "gone")
    assert forget(out, ["X9"]).settings == ["task.landmarks.query"]


def test_it_waits_for_a_scoring_that_goes_to_another_folder(service, out, tmp_path, monkeypatch):
    keep, wait, forgetting, is_waiting = predict.keep_issued, Folder.await_scorings, [], Event()

    def waiting(folder, seconds):
        with pytest.raises(UsageError, match="is still scoring"):
            wait(folder, 0)
        is_waiting.set()
        wait(folder, seconds)

    def kept_late(*given, **options):
        forgetting.append(pool.submit(forget, out, [GONE]))
        assert is_waiting.wait(60)
        keep(*given, **options)

    monkeypatch.setattr(Folder, "await_scorings", waiting)
    monkeypatch.setattr(predict, "keep_issued", kept_late)
    with ThreadPoolExecutor() as pool:
        ehrpipe.predict(service / "data", out, tmp_path / "late.csv", task="mortality", latest=True)
    assert str(tmp_path / "late.csv") in forgetting[0].result().copies_elsewhere
    assert_is_whole_without_the_subject(out)


def test_a_kill_at_any_step_is_completed_by_running_it_again(out, tmp_path, monkeypatch):
    """The folder is copied just before each rename and removal, as a kill would leave it.

    The same step on one more entry or work folder, or on the list of findings, is like the last.
    """
    states, steps = [], Counter()

    def copying_first(change):
        def changed(path, *rest, **options):
            target = Path(rest[0] if rest else path)
            step = change, re.sub(r"store/.*|[^/]*\.work/", "", target.as_posix())
            steps[step] += 1
            # `rmtree` gives a `dir_fd`.
            if not options and os.path.lexists(path) and steps[step] in (1, 2, 12):
                states.append(tmp_path / str(len(states)))
                shutil.copytree(out, states[-1], copy_function=os.link)
            return change(path, *rest, **options)

        return changed

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        whole = forget(out, [GONE])
    assert len(states) > 30
    for state in states[:-1]:  # at the last, it has finished
        assert forget(state, [GONE]).learnt_by == whole.learnt_by
        assert_is_whole_without_the_subject(state)


@pytest.mark.parametrize("version", ["1", "2", "2-streams"])
def test_a_folder_of_an_earlier_format_forgets_and_keeps_its_risks(tmp_path, version):
    shutil.unpack_archive(CASES / f"format-{version}.zip", tmp_path)
    out = tmp_path / "out"
    before = ehrpipe.open_run(out).predictions()
    subject = before.filter(split="train")["subject_id"][0]
    assert forget(out, [f"{subject}.0"]).learnt_by[0].startswith("run 000001")
    assert files_naming(subject, out) == upkeep.verify(Folder.open(out))[1] == []
    again = ehrpipe.predict(tmp_path / "data", out)["risk_365d"].to_list()
    assert again == pytest.approx(before["risk_365d"].to_list(), abs=1e-5)
    ehrpipe.export_model(out, tmp_path / "again.zip", allow_rare=True)


def test_an_id_is_matched_as_the_readers_spell_it():
    assert as_read([" 007 ", "11.0"]) == {"007", "11", "11.0"}
    with pytest.raises(UsageError, match="give an ID"):
        as_read([" "])


def test_a_setting_that_names_the_id_is_told_of_and_a_file_named_for_it_is_removed(tmp_path):
    data, out = renamed(hospital(tmp_path / "data", 240), "s5", "X77"), tmp_path / "out"
    run("run", data, out, *LINEAR, "source.subjects.where={id: {not: [s6]}}")
    ehrpipe.predict(data, out, out / "X77.csv", subject="X77")
    assert forget(out, ["X77", "s6"]).settings == ["source.subjects.where.id.not"]
    assert files_naming("X77", out) == []
