"""`evaluate` gives a frozen model's figures on labelled data, and says what could mislead."""

import re
import shutil

import numpy as np
import polars as pl
import pytest

import ehrpipe
from ehrpipe.commands.inspect import trace
from ehrpipe.errors import DataError, UsageError
from ehrpipe.evaluation.horizons import calendar_periods
from tests.deliveries import CASES, MAPPING, ROOT, copy_tables, deliver
from tests.layouts import write_layout
from tests.sharing.conftest import LINEAR

pytestmark = pytest.mark.slow

RISKS = ["subject_id", "prediction_time", "risk_30d", "risk_365d"]


@pytest.fixture(scope="module")
def evaluated(simulated, out, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    ehrpipe.evaluate(simulated, out, folder)
    return folder


def test_the_training_data_gives_the_labels_risks_and_figures_of_training(evaluated, out):
    ours, theirs = ehrpipe.open_run(evaluated), ehrpipe.open_run(out)
    assert ours.labels().equals(theirs.labels())
    assert ours.predictions().select(RISKS).equals(theirs.predictions().select(RISKS))
    metrics = ours.summary["metrics"]
    periods = metrics["horizons"]["365"]["periods"]
    unseen = theirs.labels().filter(split="held_out")
    assert metrics["horizons"]["365"]["auc"] == theirs.summary["metrics"]["horizons"]["365"]["auc"]
    assert metrics["landmarks"] == len(unseen) == sum(p["landmarks"] for p in periods)
    assert sum(p["events"] for p in periods) == (unseen["event"] == 1).sum()
    assert periods[0]["name"] in (evaluated / "report.html").read_text()


def test_landmarks_that_the_model_learnt_from_are_counted(evaluated, out):
    learnt = (ehrpipe.open_run(out).labels()["split"] != "held_out").sum()
    assert ehrpipe.open_run(evaluated).summary["evaluated"]["learnt_from"] == learnt
    assert f"learnt from {learnt:,} of these" in (evaluated / "report.html").read_text()


def test_from_a_date_only_later_landmarks_count(simulated, out, model_zip, tmp_path, caplog):
    labels = ehrpipe.open_run(out).labels().drop("split")
    day = labels["prediction_time"].sort()[len(labels) // 2].date()
    run = ehrpipe.evaluate(simulated, model_zip, tmp_path, from_date=day)
    later = labels.filter(pl.col("prediction_time").dt.date() >= day)
    assert run.labels().drop("split").equals(later)
    assert run.summary["metrics"]["landmarks"] == len(later) == len(run.predictions())
    assert run.summary["evaluated"]["learnt_from"] is None and "cannot tell" in caplog.text


def test_a_broken_delivery_is_refused_and_the_last_results_stay(
    simulated, out, evaluated, tmp_path
):
    data, folder = copy_tables(simulated, tmp_path / "d"), copy_tables(evaluated, tmp_path / "e")
    (data / "hosp" / "diagnoses_icd.csv.gz").unlink()
    with pytest.raises(DataError, match="training_table:diagnoses"):
        ehrpipe.evaluate(data, out, folder)
    with pytest.warns(UserWarning, match="Run 000002 failed"):
        assert len(ehrpipe.open_run(folder).predictions())


def test_training_and_evaluation_keep_to_their_own_folders(simulated, out, evaluated):
    with pytest.raises(UsageError, match="holds an evaluation"):
        ehrpipe.train(evaluated)
    with pytest.raises(UsageError, match="a folder of its own"):
        ehrpipe.evaluate(simulated, out, out)


def test_a_date_that_could_be_read_two_ways_is_refused(simulated, out, tmp_path):
    with pytest.raises(UsageError, match="YYYY-MM-DD"):
        ehrpipe.evaluate(simulated, out, tmp_path, from_date="01/02/2024")


def small_site(folder, mapping=MAPPING, names=("subjects", "visits", "events")):
    people = range(40)
    tables = (
        ["id,birth,death", *(f"s{n},1950-01-01,{'2020-06-01' * (n % 3 == 0)}" for n in people)],
        ["id,visit,start,end", *(f"s{n},v{n},2020-01-01,2020-01-05" for n in people)],
        ["id,visit,code", *(f"s{n},v{n},C{n % 2}" for n in people)],
    )
    return deliver(folder, mapping, **dict(zip(names, map("\n".join, tables), strict=True)))


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    ehrpipe.run(small_site(folder / "data"), folder / "out", settings=LINEAR)
    return folder / "out"


def test_the_end_of_follow_up_is_the_deliverys_own_or_that_of_its_data(small_model, tmp_path):
    data = small_site(tmp_path / "data", MAPPING.replace("2025-12-31", "2020-07-04"))
    stated = ehrpipe.evaluate(data, small_model, tmp_path / "stated")
    assert stated.labels()["duration_days"].max() == 181
    (data / "ehrpipe.yaml").unlink()
    assumed = ehrpipe.evaluate(data, small_model, tmp_path / "assumed")
    assert assumed.labels()["duration_days"].max() == 148  # the day of the deaths


def test_a_report_that_hides_small_counts_warns_with_rounded_counts(small_model, tmp_path):
    data, settings = small_site(tmp_path / "data"), {"report.min_count": 11}
    ehrpipe.evaluate(data, small_model, tmp_path / "out", settings=settings)
    report = (tmp_path / "out" / "report.html").read_text()
    [shown] = set(re.findall(r"learnt from (\S+) of these \S+ landmarks", report))
    assert shown != str(ehrpipe.open_run(tmp_path / "out").summary["evaluated"]["learnt_from"])


@pytest.mark.parametrize(
    ("stay", "birth", "is_left_out"),
    [("2019-12", "1950", True), ("2019-12", "1951", False), ("2020-02", "1950", False)],
)
def test_other_landmarks_of_the_people_whom_it_learnt_from_are_left_out_until_its_data_ends(
    small_model, tmp_path, stay, birth, is_left_out
):
    data = small_site(tmp_path / "data")
    for name, old, new in (("visits.csv", "2020-01", stay), ("subjects.csv", "1950", birth)):
        (data / name).write_text((data / name).read_text().replace(old, new))
    found = ehrpipe.evaluate(data, small_model, tmp_path / "out").summary
    learnt = (ehrpipe.open_run(small_model).labels()["split"] != "held_out").sum()
    assert found["evaluated"]["learnt_from"] == learnt * is_left_out
    assert found["metrics"]["landmarks"] == 40 - learnt * is_left_out


def test_another_sites_whole_mapping_replaces_the_models(small_model, tmp_path):
    mapping = MAPPING.replace("file: subjects", "file: people")
    mapping = mapping.replace("events: {file: events", "findings: {file: findings")
    data = small_site(tmp_path / "data", mapping, ("people", "visits", "findings"))
    for name in ("subjects", "events"):
        (data / f"{name}.csv").unlink()
    run = ehrpipe.evaluate(data, small_model, tmp_path / "out", config=data / "ehrpipe.yaml")
    assert run.predictions()[RISKS].equals(ehrpipe.open_run(small_model).predictions()[RISKS])


def test_another_preset_is_refused_for_its_codes_and_still_gives_the_same_outcomes(
    simulated, out, model_zip, tmp_path
):
    data = tmp_path / "data"
    write_layout(simulated, "omop-5.4", data)
    with pytest.raises(DataError, match="--accept-drift"):
        ehrpipe.evaluate(data, model_zip, tmp_path / "out", preset="omop")
    run = ehrpipe.evaluate(data, model_zip, tmp_path / "out", preset="omop", accept_drift=True)
    columns = ["subject_id", "event"]
    assert run.labels()[columns].equals(ehrpipe.open_run(out).labels()[columns])


def test_readmission_counts_the_stays_that_the_evaluated_site_calls_inpatient(tmp_path):
    def site(name, kind):
        people, stay = range(40), "s{0},{0}-{1},2020-01-{1},2020-01-{1},{2}".format
        visits = [stay(n, 10, kind) for n in people]
        visits += [stay(n, 20, "clinic" if n % 4 else kind) for n in people]
        mapping = MAPPING.replace('"kind?"}', f"kind, inpatient_kinds: [{kind}]}}")
        return deliver(
            tmp_path / name,
            mapping.replace("file: subjects", f"file: {name}"),
            visits="\n".join(["id,visit,start,end,kind", *visits]),
            events="\n".join(["id,visit,code", *(f"s{n},{n}-10,C{n % 2}" for n in people)]),
            **{name: "\n".join(["id,birth,death", *(f"s{n},1950-01-01," for n in people)])},
        )

    trained = ehrpipe.run(site("ours", "ward"), tmp_path / "a", task="readmission", settings=LINEAR)
    data = site("theirs", "stationaer")
    run = ehrpipe.evaluate(data, tmp_path / "a", tmp_path / "b", config=data / "ehrpipe.yaml")
    assert run.labels().drop("split").equals(trained.labels().drop("split"))
    assert (run.summary["landmarks"], run.summary["outcomes"]) == (50, 10)


@pytest.mark.parametrize(
    ("first", "last", "names"),
    [
        ("2023-11", "2024-04", ["2023 Q4", "2024 Q1", "2024 Q2"]),
        ("2020-01", "2023-01", ["2020", "2021", "2022", "2023"]),
        ("1961-01", "1989-01", [f"{year} to {year + 4}" for year in range(1960, 1990, 5)]),
    ],
)
def test_periods_are_the_shortest_of_which_there_are_at_most_twelve(first, last, names):
    months = np.arange(np.datetime64(first), np.datetime64(last) + 1).astype("datetime64[us]")
    periods = dict(calendar_periods(months))
    assert list(periods) == names and (sum(periods.values()) == 1).all()


def test_a_model_of_release_1_is_exported_and_evaluated_with_its_own_risks(tmp_path, caplog):
    shutil.unpack_archive(CASES / "format-1.zip", tmp_path)
    model = ehrpipe.export_model(tmp_path / "out", tmp_path / "model.zip", allow_rare=True)
    assert "cannot tell whether a code" in caplog.text and "cannot tell" in model.card
    stored = ehrpipe.open_run(tmp_path / "out")
    for number, path in enumerate((tmp_path / "model.zip", tmp_path / "out")):
        run = ehrpipe.evaluate(tmp_path / "data", path, tmp_path / f"evaluated-{number}")
        risks = run.predictions()["risk_365d"].to_numpy()
        assert risks == pytest.approx(stored.predictions()["risk_365d"].to_numpy(), abs=1e-5)
    assert run.summary["evaluated"]["learnt_from"] == (stored.labels()["split"] != "held_out").sum()
    traced = dict(trace(tmp_path / "evaluated-0", stored.labels()["subject_id"][-1]))
    assert traced["Risk by landmark"]["risk_365d"][-1] == pytest.approx(risks[-1], abs=1e-4)
    subject = stored.subject(stored.labels()["subject_id"][-1])
    assert subject.survival_curve()["risk"][-1] == pytest.approx(risks[-1], abs=1e-5)
    assert set(subject.explain()["code"]) <= {*subject.timeline()["code"], "[UNK]"}


def test_a_model_of_rotterdam_alone_holds_in_the_german_trial(public_data, tmp_path):
    sites = {}
    for name in ("rotterdam", "gbsg"):
        (tmp_path / name).mkdir()
        shutil.copy(public_data / "rotterdam-gbsg" / f"{name}.csv.gz", tmp_path / name)
        sites[name] = {"data": tmp_path / name, "config": ROOT / "examples" / f"{name}.yaml"}
    ehrpipe.run(out=tmp_path / "out", **sites["rotterdam"])
    ehrpipe.export_model(tmp_path / "out", tmp_path / "model.zip")
    for name in ("out", "rotterdam"):
        shutil.rmtree(tmp_path / name)
    run = ehrpipe.evaluate(model=tmp_path / "model.zip", out=tmp_path / "trial", **sites["gbsg"])
    found = run.summary["metrics"]["horizons"]["1826"]
    assert (run.summary["subjects"], found["events"]) == (686, 285)
    assert found["auc"]["value"] >= 0.71
