"""`splits.folds`: each subject is held out once, and scored by a model that never saw it."""

import shutil
import subprocess
import sys

import polars as pl
import pytest

from ehrpipe import export_model, open_run, train
from ehrpipe.commands.upkeep import clean, verify
from ehrpipe.errors import UsageError
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from ehrpipe.tensors.vocabulary import Vocabulary
from tests.deliveries import (
    LINEAR,
    QUICK_MODEL,
    WITH_ONLY_TRAINING_LIBRARIES,
    hospital,
    raised,
    refused,
    run,
)

BY_SITE = (*LINEAR, "source.subjects.attributes=[site]", "splits={by: site, folds: 3, tuning: 0}")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Three sites of unequal size, each with a code of its own."""
    data = hospital(tmp_path_factory.mktemp("sites"), 400)
    site = pl.Series("site", ["A"] * 280 + ["B"] * 80 + ["C"] * 40)
    pl.read_csv(data / "subjects.csv").with_columns(site).write_csv(data / "subjects.csv")
    events = pl.read_csv(data / "events.csv")
    pl.concat([events, events.with_columns(code="AT//" + site)]).write_csv(data / "events.csv")
    return data


@pytest.fixture(scope="module")
def by_site(sites):
    run("run", sites, sites.parent / "by-site", *BY_SITE)
    return sites.parent / "by-site"


def test_each_subject_is_held_out_once_in_folds_of_one_size(sites, tmp_path):
    settings = (*LINEAR, "splits.folds=4", "evaluation.baselines=true", "execution.partitions=2")
    result = run("run", sites, tmp_path, *settings)
    risks, metrics = result.predictions(), result.summary["metrics"]
    assert risks["subject_id"].equals(result.labels()["subject_id"])
    assert risks.group_by("fold", "split").len().sort("fold").rows() == [
        (fold, "held_out", 100) for fold in (1, 2, 3, 4)
    ]
    assert set(result.labels()["split"]) == {"train", "tuning"}
    assert result.summary["model"]["fitted"]["linear"]["landmarks"] == metrics["subjects"] == 400
    assert not raised(result.summary).keys() & {"events_in_splits", "splits_not_empty"}

    pooled = metrics["horizons"]["365"]
    assert pooled["members"][0]["auc"]["value"] == pytest.approx(pooled["auc"]["value"], abs=0.03)
    assert pooled["auc"]["value"] > 0.7 and pooled["baselines"][0]["auc"]["value"] == 0.5
    assert result.evaluate(risks).metrics["horizons"]["365"]["auc"] == pooled["auc"]


def test_each_site_is_a_fold_whose_vocabulary_lacks_its_codes(by_site):
    out = Folder.open(by_site)
    record, folds = records.latest(out), open_run(by_site).predictions()["fold", "site"].unique()

    def known(run):
        codes = Vocabulary.load(run.entry(out, "vocabulary").folder).codes
        return {code[4:] for code in codes if code.startswith("AT//")}

    assert len(folds) == folds["site"].n_unique() == 3 and known(record) == set("ABC")
    for fold, site in folds.rows():
        assert known(record.fold(fold - 1)) == set("ABC") - {site}


def test_a_folds_own_outcomes_do_not_move_its_risks(sites, by_site, tmp_path):
    data = shutil.copytree(sites, tmp_path / "data")
    subjects = pl.read_csv(data / "subjects.csv", infer_schema=False)
    subjects = subjects.with_columns(death=pl.when(pl.col("site") != "B").then("death"))
    subjects.write_csv(data / "subjects.csv")
    after = run("run", data, tmp_path / "out", *BY_SITE).predictions()
    before = open_run(by_site).predictions()
    assert after.filter(site="B").equals(before.filter(site="B"))
    assert not after.filter(site="C").equals(before.filter(site="C"))


def test_the_folds_outlast_clean_and_serve_train_and_export(sites, by_site, tmp_path):
    out = shutil.copytree(by_site, tmp_path / "out")
    run("validate", sites, out, *BY_SITE)
    clean(Folder.open(out))
    again = train(out)
    assert set(again.summary["stages"].values()) == {"cached"}
    assert again.predictions().equals(open_run(by_site).predictions())
    assert verify(Folder.open(out))[1] == []
    shipped = export_model(out, tmp_path / "model.zip", allow_rare=True).predict(sites)
    assert shipped["risk_365d"].sum() != again.predictions()["risk_365d"].sum()
    assert not run("prepare", sites, out, *BY_SITE, "splits.folds=2").summary["metrics"]


def test_a_run_that_failed_before_its_folds_were_made_is_not_trained_on(sites, tmp_path):
    refused(sites, tmp_path, *BY_SITE, "splits.folds=4", error=UsageError, command="run")
    with pytest.raises(UsageError, match="were not all prepared"):
        train(tmp_path)


@pytest.mark.slow
def test_folds_are_trained_and_compared_with_an_index_on_a_bare_image(simulated, tmp_path):
    run("prepare", simulated, tmp_path, *LINEAR, "splits.folds=2", "evaluation.compare=[charlson]")
    script = f"{WITH_ONLY_TRAINING_LIBRARIES}\nimport ehrpipe\nehrpipe.train({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], check=True)
    [score] = open_run(tmp_path).summary["metrics"]["horizons"]["365"]["scores"]
    assert score["landmarks"] == len(open_run(tmp_path).labels()) and score["auc"]


@pytest.mark.slow
def test_each_fold_pretrains_anew_and_borrows_no_network_that_saw_it(simulated, tmp_path):
    settings = (*QUICK_MODEL, "model.kind=behrt", "splits.folds=2")
    result = run("run", simulated, tmp_path / "a", *settings, "training.pretraining_epochs=1")
    assert result.summary["reruns"]["pretrain"]["ran"] == 3
    borrowing = (*settings, f"training.pretrained_from={tmp_path / 'a'}")
    message = refused(simulated, tmp_path / "a", *borrowing, error=UsageError, command="run")
    assert "learnt from subjects who are held out here" in message


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("splits.folds=1", "must be between 2 and 50"),
        ("splits.folds=4", "is 4, but the cohort has only 3 values of site"),
        ("splits.held_out_from=2020-01-01", "holds every subject out once"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(sites, tmp_path, setting, message):
    assert message in refused(sites, tmp_path, *BY_SITE, setting, error=UsageError)
