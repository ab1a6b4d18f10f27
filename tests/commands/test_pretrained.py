"""Pretraining in a folder: who shares it, what it may see, and where it goes."""

import polars as pl
import pytest

from ehrpipe import api, open_run
from ehrpipe.errors import UsageError
from ehrpipe.graphs import pretraining
from ehrpipe.registry import history
from ehrpipe.registry.unseen import learnt_subjects
from ehrpipe.simulation.mimic import simulate
from ehrpipe.store.folder import Folder
from tests.deliveries import copy_tables, edit_table, run

pytestmark = pytest.mark.slow

QUICK = ("model.size=tiny", "training.pretraining_epochs=1", "evaluation.baselines=false")
PRETRAINED = (*QUICK, "model.kind=pretrained")


def weights(out):
    [path] = out.glob("store/pretrain/*/pretrained.safetensors")
    return path.read_bytes()


@pytest.fixture(scope="module")
def first(simulated, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    run("run", simulated, out, *PRETRAINED, "execution.partitions=1")
    return out


def test_other_tasks_reuse_it_also_with_landmarks_inside_stays(simulated, first, tmp_path):
    out, in_stay = copy_tables(first, tmp_path / "out"), "{after_visit_start: [12h]}"
    for task in ("readmission", f"{{name: early, outcome: death, landmarks: {in_stay}}}"):
        summary = run("run", simulated, out, *PRETRAINED, f"task={task}").summary
        assert (summary["stages"]["pretrain"], summary["model"]["epochs"]) == ("cached", [])


def test_no_held_out_subject_moves_a_weight_not_even_by_ending_the_data(simulated, first, tmp_path):
    labels, data = open_run(first).labels(), copy_tables(simulated, tmp_path / "data")
    is_held_out = pl.col("subject_id").is_in(
        labels.filter(split="held_out")["subject_id"].implode()
    )

    def a_month_later(rows):
        times = pl.col("^(admittime|dischtime|deathtime|starttime|charttime)$")
        later = times.str.to_datetime().dt.offset_by("30d").dt.strftime("%F %T")
        return rows.with_columns(pl.when(is_held_out).then(later).otherwise(times))

    edit_table(data, "diagnoses_icd", lambda rows: rows.filter(~is_held_out))
    edit_table(
        data,
        "patients",
        lambda r: r.with_columns(gender=pl.when(is_held_out).then(pl.lit("F")).otherwise("gender")),
    )
    edit_table(data, "admissions", a_month_later)
    loose = "validation.max_faulty_share=1", "execution.partitions=3"
    run("run", data, tmp_path / "out", *PRETRAINED, *loose)
    assert weights(tmp_path / "out") == weights(first)


def test_by_default_it_is_skipped_where_few_visits_follow_another(simulated, tmp_path, monkeypatch):
    settings = "model={kind: behrt, size: tiny}", "training.epochs=1", "evaluation.baselines=false"
    model = run("run", simulated, tmp_path, *settings).summary["model"]
    assert not model["pretrained"] and "too few visits in sequence" in model["pretraining_note"]
    monkeypatch.setattr(pretraining, "FEWEST_LATER_STEPS", 100)
    for pays in (False, True):
        monkeypatch.setattr(pretraining, "_beats_prior_use", lambda _, pays=pays: pays)
        model = api.train(tmp_path).summary["model"]
        assert model["pretrained"] == pays and model["pretraining"]["groups"]


def test_a_zip_serves_another_site_with_its_own_vocabulary(first, tmp_path):
    api.export_model(first, tmp_path / "model.zip")
    simulate(tmp_path / "site", 200, seed=5)
    settings = "model.kind=pretrained", f"training.pretrained_from={tmp_path / 'model.zip'}"
    summary = run("run", tmp_path / "site", tmp_path / "out", *settings, QUICK[2]).summary
    assert "pretrain" not in summary["stages"]
    assert summary["model"]["from_another_model"] and summary["model"]["held_out_seen"] is None


def test_a_zip_is_refused_by_its_own_folder_once_other_subjects_are_held_out(
    simulated, first, tmp_path
):
    out = copy_tables(first, tmp_path / "out")
    api.export_model(out, tmp_path / "model.zip")
    settings = f"training.pretrained_from={tmp_path / 'model.zip'}", "splits.seed=1"
    with pytest.raises(UsageError, match="learnt from subjects who are held out here"):
        run("run", simulated, out, *PRETRAINED, *settings)


def test_an_evaluation_leaves_out_whom_only_pretraining_has_read(simulated, tmp_path):
    old = "task.eligibility.min_age=60"
    run("run", simulated, tmp_path / "out", *PRETRAINED, old)
    everyone = run("prepare", simulated, tmp_path / "all").labels()
    learnt = history.latest_passed(out := Folder.open(tmp_path / "out"), "train")
    known = set(learnt_subjects(out, learnt).value["subject_id"])
    assert set(everyone.filter(pl.col("split") != "held_out")["subject_id"]) <= known
    assert known.isdisjoint(everyone.filter(split="held_out")["subject_id"])
