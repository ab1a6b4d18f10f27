"""A model holds all that scoring needs, and refuses a delivery unlike its training data."""

import random
import shutil

import polars as pl
import pytest

from ehrpipe import predict, train
from ehrpipe.commands import upkeep
from ehrpipe.engine.stage import Job
from ehrpipe.errors import DataError
from ehrpipe.store.folder import Folder
from tests.deliveries import CASES, LINEAR, MAPPING, deliver, predicted, raised, run

pytestmark = pytest.mark.slow

WITH_LABS = MAPPING.replace(
    "  follow_up_ends",
    "    labs: {file: labs, code: test, value: value, unit: unit}\n  follow_up_ends",
)


def hospital():
    draw, tables = random.Random(0), {"subjects": [], "visits": [], "events": [], "labs": []}
    for n in range(60):
        death = "2021-03-01" if n % 3 == 0 else None
        tables["subjects"].append({"id": f"s{n}", "birth": "1950-01-01", "death": death})
        for month in (1, 5, 9):
            ids = {"id": f"s{n}", "visit": f"{n}-{month}"}
            tables["visits"].append(
                ids | {"start": f"2020-0{month}-01", "end": f"2020-0{month}-03"}
            )
            tables["events"] += [ids | {"code": f"D{code}"} for code in draw.sample(range(20), 4)]
            value = draw.randint(50, 1400)
            tables["labs"].append(ids | {"test": "ferritin", "value": value, "unit": "ug/L"})
    return {name: pl.DataFrame(rows) for name, rows in tables.items()}


def delivered(folder, subjects=60, **changes):
    kept = pl.col("id").str.slice(1).cast(pl.Int32) < subjects
    tables = {n: changes.get(n, lambda t: t)(rows.filter(kept)) for n, rows in hospital().items()}
    return deliver(
        folder, WITH_LABS, **{n: t.write_csv() for n, t in tables.items() if t is not None}
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    run("run", delivered(folder / "data"), folder / "out", *LINEAR[:2])
    return folder / "out"


def in_other_units(unit):
    return lambda rows: rows.with_columns(value=pl.col("value") / 1000, unit=pl.lit(unit))


@pytest.mark.parametrize(
    ("check", "subjects", "changes"),
    [
        ("training_table:labs", 60, {"labs": lambda rows: None}),
        ("training_volume:events", 60, {"events": lambda rows: rows.gather_every(100)}),
        ("training_volume:events", 4, {"events": lambda rows: rows.clear()}),
        ("training_codes:events", 60, {"events": lambda t: t.with_columns(pl.col("code") + "x")}),
        ("training_codes:events", 1, {"events": lambda t: t.with_columns(pl.col("code") + "x")}),
        ("training_units", 1, {"labs": in_other_units("mg/L")}),
        ("training_values", 60, {"labs": in_other_units("ug/L")}),
    ],
)
def test_a_broken_delivery_is_refused_unless_its_drift_is_accepted(
    model, tmp_path, check, subjects, changes
):
    data, to = delivered(tmp_path / "data", subjects, **changes), tmp_path / "s.csv"
    with pytest.raises(DataError, match=check):
        predict(data, model, to)
    assert not to.exists()
    assert check in raised(predicted(data, model, to, accept_drift=True))


@pytest.mark.parametrize(
    ("subjects", "changes", "warnings"),
    [
        (1, {}, []),
        (1, {"labs": lambda rows: rows.clear()}, ["training_volume:labs"]),  # all others had some
        (60, {"labs": lambda rows: rows.with_columns(unit=pl.lit("µg / l"))}, []),
    ],
)
def test_a_sound_delivery_passes_however_small(model, tmp_path, subjects, changes, warnings):
    summary = predicted(
        delivered(tmp_path / "data", subjects, **changes), model, tmp_path / "s.csv"
    )
    assert summary["scored"] == 3 * subjects
    assert [name for name in raised(summary) if name.startswith("training_")] == warnings


def test_a_model_of_format_1_refuses_a_delivery_without_its_table(tmp_path):
    shutil.unpack_archive(CASES / "format-1.zip", tmp_path)
    next((tmp_path / "data").rglob("diagnoses*")).unlink()
    with pytest.raises(DataError, match="training_table:diagnoses"):
        predict(tmp_path / "data", tmp_path / "out")


def test_a_later_command_with_another_mapping_changes_no_risk(model, tmp_path):
    out, data = shutil.copytree(model, tmp_path / "out"), delivered(tmp_path / "data")
    before = predict(data, out)
    # It gives the same tokens, so the model stays current, but it cannot read the old tables.
    renamed = delivered(tmp_path / "renamed", events=lambda t: t.rename({"code": "dx"}))
    assert run("prepare", renamed, out, "source.events.events.code=dx").summary["model"]
    upkeep.clean(Folder.open(out))
    assert predict(data, out).equals(before)


def test_a_model_that_is_replaced_and_cleaned_away_while_it_scores_still_scores(
    model, tmp_path, monkeypatch
):
    out, data = shutil.copytree(model, tmp_path / "out"), delivered(tmp_path / "data")
    train(out, settings={"model.kind": "boosted", "training.seed": 2})
    before, fill = predict(data, out), Job.fill

    def retrain_meanwhile(job, folder):
        if job.label == "ingest/000":
            for seed in (3, 4):  # the model before the current one is kept for a rollback
                train(out, settings={"model.kind": "boosted", "training.seed": seed})
            assert upkeep.clean(Folder.open(out)).runs == 1
        return fill(job, folder)

    monkeypatch.setattr(Job, "fill", retrain_meanwhile)
    assert predict(data, out).equals(before)
    assert before["model"].str.starts_with("000002-").all()
