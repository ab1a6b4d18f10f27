"""No risk sees past its landmark, and no weight sees past `held_out_from`."""

import shutil
from datetime import datetime
from typing import get_args

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrpipe import api
from ehrpipe.config.model import Attention
from ehrpipe.evaluation.ranking import auc
from ehrpipe.model.scoring import Scorer
from ehrpipe.tensors.shards import record_at
from tests.cohort.wards import FIRST_DAY, HOUR, IN_HOSPITAL, LANDMARKS, wards
from tests.deliveries import run
from tests.engine import chain

LINEAR = ("model.kind=linear", "evaluation.baselines=false")
QUICK = (
    *("model.size=tiny", "training.epochs=1", "training.cross_validate=false"),
    "evaluation.baselines=false",
)
INTO_STAY = (LANDMARKS["after_visit_start"], *IN_HOSPITAL)
WEIGHTS = ("*.safetensors", "*.npz", "vocabulary.json")
RISKS = ("subject_id", "prediction_time", "risk_30d")


@pytest.mark.parametrize("kind", LANDMARKS)
def test_nothing_that_follows_the_landmark_reaches_its_record(tmp_path, kind):
    first, redrawn = (
        chain(wards(tmp_path / str(seed), 200, seed), LANDMARKS[kind], *IN_HOSPITAL, scoring=True)
        for seed in (0, 1)
    )
    assert not first.ingested.frames["events"].equals(redrawn.ingested.frames["events"])
    vars(redrawn)["vocabulary"] = first.vocabulary  # the promise is for a given model
    labels = [steps.labels.frames["labels"] for steps in (first, redrawn)]
    assert_frame_equal(*(rows.select("subject_id", "prediction_time") for rows in labels))
    before, after = (
        record_at(steps.shard, rows["visit_index"].to_numpy())
        for steps, rows in zip((first, redrawn), labels, strict=True)
    )
    assert len(before.sex) == 200 and before.holds("values")
    np.testing.assert_equal(vars(before), vars(after))


@pytest.mark.slow
def test_no_encoder_sees_what_follows_the_landmark(tmp_path):
    data, out = wards(tmp_path / "data", 1000), tmp_path / "out"
    redrawn = wards(tmp_path / "redrawn", 1000, future_seed=1)
    run("prepare", data, out, *INTO_STAY, "splits.held_out=0.7")
    steps = chain(redrawn, *INTO_STAY, f"vocabulary.from={out}", scoring=True)
    landmarks = steps.labels.frames["labels"]
    for attention in get_args(Attention):
        trained = api.train(
            out, settings=(*QUICK, "model.kind=behrt", f"model.attention={attention}")
        )
        before = trained.predictions()
        scorer = Scorer(out / trained.summary["model"]["folder"], "cpu")
        risks = scorer.risks(steps.shard, landmarks["visit_index"].to_numpy())
        after = landmarks.with_columns(risk_30d=risks[:, 0].astype(float))
        assert len(before) == 1000 and before["risk_30d"].n_unique() > 900
        assert_frame_equal(after.select(RISKS), before.select(RISKS), abs_tol=1e-6)

        # The past is noise, so only a leak could rank the held-out deaths. Its AUC would be 1.
        rows = before.with_columns(trained.labels()["event"]).filter(split="held_out")
        area = auc(rows["risk_30d"].to_numpy(), (rows["event"] == 1).to_numpy())
        assert area == pytest.approx(0.5, abs=0.08)


def census_at_hour_24(data, folder):
    """The export that the hospital would have made then, if all stays began on its first day."""
    census, now = shutil.copytree(data, folder), str(FIRST_DAY + 24 * HOUR)
    tables = {p.stem: pl.read_csv(p, infer_schema=False) for p in census.glob("*.csv")}
    is_billed = pl.col("time").is_null() & pl.col("visit").str.ends_with("-0")
    is_timed = pl.col("time").str.contains(":") & (pl.col("time") <= now)
    tables["events"].filter(is_billed | is_timed).write_csv(census / "events.csv")
    ended = pl.when(pl.col("end") <= now).then("end")
    tables["visits"].with_columns(ended).write_csv(census / "visits.csv")
    tables["subjects"].drop("death").write_csv(census / "subjects.csv")
    return census


def risks_by_hour(scorer, data, *settings):
    """Of each landmark, with its subject and its hour of the stay."""
    fixed = ("inputs.step_days=6h", "source.subjects.death=null", *IN_HOSPITAL)
    steps = chain(data, *fixed, *settings, scoring=True)
    rows = steps.labels.frames["labels"].with_columns(
        hour=(pl.col("prediction_time") - FIRST_DAY).dt.total_hours()
    )
    risks = scorer.risks(steps.shard, rows["visit_index"].to_numpy())
    return rows.select("subject_id", "hour", risk=risks[:, 0])


@pytest.fixture(scope="module")
def on_a_grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    data, redrawn = (wards(folder / str(seed), 200, seed, days=1) for seed in (0, 1))
    run("prepare", data, folder / "out", "task.landmarks={every: 6h}", *IN_HOSPITAL)
    return folder / "out", data, redrawn, census_at_hour_24(data, folder / "census")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "kind: linear",
        "kind: boosted",
        *(f"kind: behrt, attention: {a}" for a in get_args(Attention)),
    ],
)
def test_on_a_grid_no_risk_depends_on_later_rows_or_on_other_landmarks(on_a_grid, model):
    out, data, redrawn, census = on_a_grid
    trained = api.train(out, settings=(*QUICK, f"model={{{model}}}"))
    scorer = Scorer(out / trained.summary["model"]["folder"], "cpu")

    def risks(tables, landmarks, hours):
        rows = risks_by_hour(
            scorer, tables, f"vocabulary.from={out}", f"task.landmarks={landmarks}"
        )
        return rows.filter(pl.col("hour").is_in(hours))

    on_grid = risks(data, "{every: 6h}", [12, 24])
    assert len(on_grid) == 400 and on_grid["risk"].n_unique() > 2
    for tables, landmarks in [
        (redrawn, "{every: 6h}"),
        (census, "{every: 6h}"),
        (data, "{after_visit_start: [12h, 24h]}"),
        (data, "{every: 4h}"),
    ]:
        assert_frame_equal(risks(tables, landmarks, [12, 24]), on_grid, abs_tol=1e-6)
    off_grid = risks(data, "{after_visit_start: 22h}", [22])
    assert_frame_equal(risks(census, "{every: 2h}", [22]), off_grid, abs_tol=1e-6)


def changed_from(cut, source, target):
    """Other results, ends and deaths from the cut on, and many new subjects and codes."""
    target.mkdir()
    (target / "ehrpipe.yaml").write_bytes((source / "ehrpipe.yaml").read_bytes())
    tables = {p.stem: pl.read_csv(p, infer_schema=False) for p in source.glob("*.csv")}

    def late(column):
        return pl.col(column) >= str(cut.date())

    def delayed(column):
        return pl.when(late(column)).then(pl.lit("2021-06-01 10:00:00")).otherwise(column)

    straddling = tables["visits"].filter(late("end"))["visit"].implode()
    unknown = late("time") | (pl.col("time").is_null() & pl.col("visit").is_in(straddling))
    newcomers = pl.DataFrame({"id": [f"new{n}" for n in range(300)]}).with_columns(
        birth=pl.lit("1950-01-01"), visit="id", start=pl.lit("2021-01-01"), end=pl.lit("2021-01-09")
    )
    tables["subjects"] = tables["subjects"].with_columns(death=delayed("death"))
    tables["visits"] = tables["visits"].with_columns(end=delayed("end"))
    tables["events"] = tables["events"].with_columns(
        code=pl.when(unknown).then(pl.lit("NEW//") + pl.col("code")).otherwise("code"),
        value=pl.when(unknown).then(pl.lit("123")).otherwise("value"),
    )
    for name, rows in tables.items():
        if name in ("subjects", "visits"):
            rows = pl.concat([newcomers, rows], how="diagonal").select(rows.columns)
        rows.write_csv(target / f"{name}.csv")
    return target


def trained_before_and_after_a_change(folder, *settings):
    """Two runs on data that differ only from the held-out date on, with their folders."""
    cut, data = datetime(2020, 1, 25), wards(folder / "data", 400, days=40)
    study = (f"splits.held_out_from={cut.date()}", "source.follow_up_ends=last_record", *settings)
    for partitions, tables in enumerate((data, changed_from(cut, data, folder / "other")), start=1):
        out = folder / f"out{partitions}"
        yield run("run", tables, out, *study, f"execution.partitions={partitions}").summary, out


def contents(folder, *patterns):
    return {path.name: path.read_bytes() for pattern in patterns for path in folder.glob(pattern)}


@pytest.mark.slow
def test_nothing_from_the_held_out_date_on_moves_a_weight(tmp_path):
    settings, models = ("task.horizons_days=60", "training.pretraining_epochs=1", *QUICK), []
    for summary, out in trained_before_and_after_a_change(tmp_path, *settings):
        assert summary["model"]["members"] == ["behrt", "linear", "boosted"]
        metrics = summary["metrics"]  # some subjects have landmarks on both sides
        assert 0 < metrics["new_subjects"]["landmarks"] < metrics["landmarks"]
        models.append(contents(out / summary["model"]["folder"], *WEIGHTS))
    assert any(name.endswith(".safetensors") for name in models[0])
    assert models[0] == models[1]


@pytest.mark.slow
def test_nor_does_it_change_what_is_learnt_from_landmarks_inside_stays(tmp_path):
    settings = (LANDMARKS["after_visit_start"], "task.horizons_days=3", *LINEAR)
    before, after = (
        contents(out, "store/earlier/*/*.npy", "store/earlier/*/labels.parquet")
        | contents(out / summary["model"]["folder"], *WEIGHTS)
        for summary, out in trained_before_and_after_a_change(tmp_path, *settings)
    )
    assert {"codes.npy", "labels.parquet", "vocabulary.json"} < before.keys()
    assert before == after


@pytest.mark.slow
def test_a_census_of_patients_still_in_hospital_gets_the_risks_that_they_have_later(tmp_path):
    data, out = wards(tmp_path / "data", 300, days=1), tmp_path / "out"
    trained = run("run", data, out, *INTO_STAY, *LINEAR)

    scores = api.predict(census_at_hour_24(data, tmp_path / "census"), out)
    assert_frame_equal(scores.select(RISKS), trained.predictions().select(RISKS), abs_tol=1e-6)


@pytest.mark.slow
def test_new_data_is_scored_at_the_times_of_its_own_cohort_table(tmp_path):
    data, out = wards(tmp_path / "data", 200), tmp_path / "out"
    run("run", data, out, LANDMARKS["file"], *IN_HOSPITAL, *LINEAR)
    few = tmp_path / "few.csv"
    few.write_text("\n".join((data / "cohort.csv").read_text().splitlines()[:4]))
    scores = api.predict(data, out, settings=[f"task.landmarks.file={few}"])
    assert scores["source_visit_id"].to_list() == ["s0", "s1", "s2"]
