"""Scoring new tables, and the promise that no prediction sees its future."""

import json
import random
import shutil
from datetime import datetime, timedelta

import polars as pl
import pytest

from ehrpipe import open_run, predict, train
from ehrpipe.commands.inspect import trace
from ehrpipe.errors import DataError, UsageError
from ehrpipe.tensors.vocabulary import CLS
from tests.deliveries import QUICK_MODEL, checks, copy_tables, deliver, edit_table, predicted, run

pytestmark = pytest.mark.slow

BEHRT = (*QUICK_MODEL, "model.kind=behrt")
KEY = ["subject_id", "prediction_time"]
CUT = datetime(2020, 3, 1)


def scored(data, model, to, *overrides, **options):
    predict(data, model, to, settings=overrides, **options)
    return pl.read_parquet(to)


def largest_difference(a, b):
    assert a.select(KEY).equals(b.select(KEY))
    return max((a[name] - b[name]).abs().max() for name in a.columns if name.startswith("risk"))


def test_predict_reproduces_the_runs_predictions(simulated, trained_once, tmp_path):
    found = scored(simulated, trained_once, tmp_path / "s.parquet", "execution.partitions=3")
    expected = open_run(trained_once).predictions().drop("split")
    assert found.columns == [*expected.columns, "model"]
    assert largest_difference(found, expected) < 1e-6
    assert {path.name for path in tmp_path.iterdir()} == {
        "s.parquet",
        "s.report.html",
        "s.summary.json",
        "s.faulty_rows.csv",
    }


def test_predict_needs_no_outcomes_and_can_score_the_latest_visit(
    simulated, trained_once, tmp_path
):
    data = copy_tables(simulated, tmp_path / "data")
    edit_table(data, "patients", lambda rows: rows.drop("dod"))
    edit_table(data, "admissions", lambda rows: rows.drop("deathtime"))
    everything = scored(data, trained_once, tmp_path / "all.parquet")
    latest = scored(data, trained_once, tmp_path / "s.parquet", latest=True, embeddings=True)
    assert (
        largest_difference(latest, everything.group_by("subject_id", maintain_order=True).last())
        < 1e-6
    )
    assert (len(latest), latest["embedding"].dtype) == (300, pl.Array(pl.Float32, 32))


def test_predict_keeps_old_scores_when_the_gate_fails(simulated, trained_once, tmp_path):
    data, to = copy_tables(simulated, tmp_path / "data"), tmp_path / "s.csv"
    predict(data, trained_once, to)
    before = to.read_bytes()
    edit_table(data, "admissions", lambda rows: rows.with_columns(dischtime=pl.lit("?")))
    with pytest.raises(DataError, match="faulty_rows:visits"):
        predicted(data, trained_once, to)
    assert to.read_bytes() == before
    assert json.loads((tmp_path / "s.summary.json").read_text())["scores_from_run"] == "000001"


def test_scoring_uses_the_latest_model_unless_one_is_pinned(simulated, trained, tmp_path):
    first = open_run(trained).predictions()
    train(trained, settings=["model.kind=linear", "scoring.promotion=always"])
    for overrides, run_id in (((), "000002"), (("scoring.model=1",), "000001")):
        found = scored(simulated, trained, tmp_path / "s.parquet", *overrides)
        assert json.loads((tmp_path / "s.summary.json").read_text())["model"]["run"] == run_id
        assert (largest_difference(found, first) < 1e-6) == (run_id == "000001")
    with pytest.raises(UsageError, match="fixed by the model"):
        scored(simulated, trained, tmp_path / "s.parquet", "model.max_length=8")


def test_the_crosswalk_is_frozen_and_csv_ids_stay_text(tmp_path):
    tables = {
        "subjects": "id,birth,death\n=a,1950-01-01,\n-5,1950-01-01,",
        "visits": "id,visit,start,end\n=a,1,2020-01-01,2020-01-05\n-5,2,2020-01-01,2020-01-05",
        "events": "id,visit,code\n=a,1,X",
    }
    data = deliver(tmp_path / "data", walk="from,to\nX,Y", **tables)
    run(
        "run",
        data,
        tmp_path / "out",
        *QUICK_MODEL,
        "source.events.events.crosswalk=walk.csv",
        "splits={tuning: 0, held_out: 0}",
    )
    (data / "walk.csv").unlink()
    summary = predicted(data, tmp_path / "out", tmp_path / "s.csv", embeddings=True)
    assert checks(summary)["unknown_codes"] == ("pass", 0, 2)
    written = pl.read_csv(tmp_path / "s.csv")
    assert (written["subject_id"].to_list(), written.columns[-1]) == (["-5", "'=a"], "embedding_31")


def test_the_order_of_day_and_month_is_frozen_too(tmp_path):
    data = deliver(tmp_path / "data", visits="id,visit,start,end\na,v1,13/01/2020,14/01/2020")
    run("run", data, tmp_path / "out", "model.kind=linear", "splits={tuning: 0, held_out: 0}")
    deliver(data, visits="id,visit,start,end\na,v1,01/02/2020,03/02/2020")
    found = scored(data, tmp_path / "out", tmp_path / "s.parquet")
    assert found["prediction_time"].dt.strftime("%F").item() == "2020-02-03"


def test_a_first_model_that_learnt_from_held_out_subjects_is_refused(
    simulated, trained_once, tmp_path
):
    reuse = (f"training.pretrained_from={trained_once}", f"vocabulary.from={trained_once}")
    with pytest.raises(UsageError, match="learnt from subjects who are held out here"):
        run("run", simulated, tmp_path, *BEHRT, *reuse, "splits.seed=1")


@pytest.mark.parametrize("can_tell", [True, False])
def test_the_report_says_whether_the_first_model_may_have_seen_held_out_subjects(
    simulated, trained_once, tmp_path, can_tell
):
    bundle = open_run(trained_once).summary["model"]["folder"]
    source = trained_once / ("" if can_tell else bundle)
    reuse = (f"training.pretrained_from={source}", f"vocabulary.from={source}")
    second = run("run", simulated, tmp_path, *BEHRT, *reuse)
    assert second.summary["model"]["held_out_seen"] == (0 if can_tell else None)
    report = (tmp_path / "report.html").read_text()
    assert ("none used to train or tune" in report) == can_tell
    assert ("the metrics are too good" in report) != can_tell


def test_inspect_shows_the_windows_of_the_model_that_was_trained(trained):
    subject = open_run(trained).tokens()["subject_id"].mode().min()
    train(trained, settings=["model={kind: behrt, max_length: 16, pooling: cls}"])
    rows = dict(trace(trained, subject))["Tensors"].filter(tensor="codes")["values"]
    assert all(row.split()[0] == str(CLS) and len(row.split()) <= 16 for row in rows)


def test_weights_carry_over_to_another_task_on_the_same_vocabulary(
    simulated, trained_once, tmp_path
):
    reuse = (f"training.pretrained_from={trained_once}", "training.freeze_encoder=true")
    run("run", simulated, tmp_path / "out", *BEHRT, *reuse, task="readmission")
    first, second = (
        scored(simulated, model, tmp_path / "s.parquet", latest=True, embeddings=True)["embedding"]
        for model in (trained_once, tmp_path / "out")
    )
    assert first.to_numpy() == pytest.approx(second.to_numpy(), abs=1e-5)


def test_inspect_traces_a_subject_from_rows_to_risks(trained_once):
    result = open_run(trained_once)
    subject = result.labels()["subject_id"][0]
    sections = dict(trace(trained_once, subject))
    own = pl.col("subject_id") == subject
    assert sections["Run"].rows() == [("000001", "run", "passed")]
    assert sections["Tokens"]["code"].equals(result.tokens().filter(own)["code"])
    sources = [rows for t, rows in sections.items() if "code" in rows and t.startswith("Source")]
    kept = {code for rows in sources for code in rows.filter(fate="kept")["code"]}
    assert kept == set(sections["Tokens"]["code"].str.replace(r"//Q\d+$", ""))
    assert sections["Tensors"]["values"][0].split()[0] == str(sections["Tokens"]["code_id"][0])
    risks = result.predictions().filter(own)["risk_365d"].to_list()
    assert sections["Risk by landmark"]["risk_365d"].to_list() == pytest.approx(risks, abs=1e-4)
    explained = list(sections.values())[-1]["code"]
    assert explained.equals(result.subject(subject).explain()["code"])
    with pytest.raises(UsageError, match="no row of run 000001 has this ID"):
        dict(trace(trained_once, "nobody"))


def tangled_tables():
    """Long records with overlapping stays, late and unlinked results, billing codes and deaths."""
    draw, subjects, stays, events = random.Random(0), [], [], []

    def after(start, days):
        return start + timedelta(minutes=draw.randrange(1, days * 1440))

    for n in range(40):
        death = after(datetime(2020, 5, 20), 300) if n % 2 else None
        subjects.append((f"s{n}", "1950-02-10", death, "FM"[n % 2]))
        for k in range(14):
            start = after(datetime(2020, 1, 1), 110)
            end = after(start, draw.choice([1, 3, 20]))
            stays.append((f"s{n}", f"{n}-{k}", start, end))
            for _ in range(draw.randint(0, 9)):
                link, time = draw.choice(
                    [(f"{n}-{k}", None), (f"{n}-{k}", after(start, 5)), (None, after(start, 9))]
                )
                events.append(
                    (f"s{n}", link, f"C{draw.randrange(25)}", time, draw.random(), time or end)
                )
    names = ("id birth death sex", "id visit start end", "id visit code time value known")
    return [
        pl.DataFrame(rows, n.split(), orient="row", infer_schema_length=None)
        for rows, n in zip((subjects, stays, events), names, strict=True)
    ]


@pytest.fixture(scope="module")
def whole_and_cut(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tangled")
    subjects, stays, events = tangled_tables()
    under_way = stays.filter(pl.col("start") <= CUT).with_columns(
        pl.when(pl.col("end") <= CUT).then("end")
    )
    for name, tables in {
        "whole": (subjects, stays, events),
        "cut": (
            subjects.with_columns(death=None),
            under_way,
            events.filter(pl.col("known") <= CUT),
        ),
    }.items():
        texts = (table.write_csv() for table in tables)
        deliver(folder / name, **dict(zip(("subjects", "visits", "events"), texts, strict=True)))
    assert under_way["end"].null_count() > 10
    run(
        "prepare",
        folder / "whole",
        folder / "out",
        *QUICK_MODEL,
        "model={max_length: 16, sex_embedding: true, gap_embedding: true}",
    )
    return folder


@pytest.mark.parametrize(
    "model",
    [
        "{kind: blend}",
        "{kind: behrt, attention: visit_causal, pooling: cls}",
        "{kind: behrt, attention: visit_causal, pooling: attention}",
        "{kind: behrt, attention: full, pooling: cls}",
        "{kind: behrt, attention: full, pooling: max}",
        "{kind: behrt, attention: hierarchical, pooling: cls}",
        "{kind: behrt, attention: hierarchical, pooling: sqrt}",
    ],
)
def test_cutting_the_tables_back_to_a_date_changes_no_earlier_risk(whole_and_cut, tmp_path, model):
    out = shutil.copytree(whole_and_cut / "out", tmp_path / "out")
    train(out, settings=[f"model={model}"])
    before = open_run(out).predictions().filter(pl.col("prediction_time") <= CUT)
    assert len(before) > 200
    assert before["risk_365d"].std() > 1e-4
    assert (
        largest_difference(scored(whole_and_cut / "cut", out, tmp_path / "s.parquet"), before)
        < 1e-5
    )
