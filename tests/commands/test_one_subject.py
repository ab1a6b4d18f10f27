"""One subject on request gets the batch's risks, with the checks that one subject allows."""

import json
from datetime import datetime

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrpipe import issued, load_model
from ehrpipe.cohort import steps
from ehrpipe.engine.request import PredictRequest
from ehrpipe.engine.scoring_plan import plan_scoring
from ehrpipe.errors import DataError, UsageError
from ehrpipe.model.scoring import Scorer
from ehrpipe.simulation.mimic import simulate
from tests.cohort.wards import wards
from tests.deliveries import LINEAR, ehrpipe, raised, run

pytestmark = pytest.mark.slow

# Alone, each of these would be read otherwise than in the batch, or refused.
ODD = {
    "subjects": [
        f"{name},1950-02-03,"
        for name in ("midnights", "floats", "bare", "unseen", "rare", "returns", "inpatient")
    ],
    "visits": [
        "midnights,m,2020-03-01 00:00:00,2020-03-26 00:00:00",
        "floats,f,2020-03-01 08:00:00,2020-03-04 09:00:00",
        "bare,b,2020-03-01 08:00:00,2020-03-04 09:00:00",
        *(f"rare,r{day},2020-03-0{day} 08:00:00,2020-03-0{day} 21:00:00" for day in range(1, 8)),
        *(f"returns,t{day},2019-01-0{day} 08:00:00,2019-01-0{day} 09:00:00" for day in range(1, 6)),
        "returns,t,2020-09-01 08:00:00,",
        "inpatient,i,2020-10-01 08:00:00,",
    ],
    "events": [
        *(f"midnights,m,K,2020-03-{day:02} 00:00:00,{day % 9}" for day in range(1, 26)),
        "floats,f,250.0,2020-03-01 09:00:00,",
        *(f"rare,r{day},RARE,2020-03-0{day} 09:00:00," for day in range(1, 8)),
        "returns,t,K,2020-09-02 10:00:00,3",
        "inpatient,i,K,2020-10-02 21:00:00,3",
    ],
}
OPEN = {"returns": datetime(2020, 9, 2, 10), "inpatient": datetime(2020, 10, 2, 21)}


def add_rows(data, lines):
    for table, own in lines.items():
        with (data / f"{table}.csv").open("a") as file:
            file.writelines(f"{line}\n" for line in own)


def trained(folder, landmarks):
    data = wards(folder / "training", 120)
    add_rows(data, {"events": [f"s{n},s{n}-0,{('250.0', '401.9')[n % 2]},," for n in range(60)]})
    run(
        "run", data, folder / "out", f"task.landmarks={landmarks}", "task.horizons_days=90", *LINEAR
    )
    return folder / "out"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("ends"), "visit_end")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Its folder and its frames. Some of the first subjects die in their stay."""
    data = wards(tmp_path_factory.mktemp("cohort"), 8)
    add_rows(data, ODD | {"events": [*ODD["events"], "s0,s0-0,401.9,,"]})
    frames = {name: pl.read_csv(data / f"{name}.csv", infer_schema=False) for name in ODD}
    assert frames["subjects"]["death"].count()
    return data, frames


def own(frames, subject):
    return {name: rows.filter(id=subject) for name, rows in frames.items()}


@pytest.mark.parametrize("landmarks", ["visit_end", "{every: 12h}"])
def test_every_subject_has_the_risks_of_the_batch(out, cohort, tmp_path, landmarks):
    model = load_model(out if landmarks == "visit_end" else trained(tmp_path, landmarks))
    data, frames = cohort
    batch = model.predict(frames, accept_drift=True)
    assert batch["risk_90d"].n_unique() > 8
    for number, subject in enumerate(frames["subjects"]["id"]):
        expected = batch.filter(subject_id=subject)
        if subject in OPEN:  # alone, an open stay is followed to the subject's last record
            expected = expected.filter(pl.col("prediction_time") <= OPEN[subject])
            assert len(expected) or landmarks == "visit_end"
        assert_frame_equal(model.predict(own(frames, subject)), expected, abs_tol=1e-7)
        if subject in ("midnights", "floats", "unseen", "returns") or number < 2:
            assert_frame_equal(model.predict(data, subject=subject), expected, abs_tol=1e-7)


def test_a_subject_with_no_landmark_gets_no_risk_and_is_told_why(out, cohort, caplog):
    assert load_model(out).predict(own(cohort[1], "unseen")).is_empty()
    assert 'No landmark is left after the rule "has a visit that has ended"' in caplog.text


def test_the_command_says_which_checks_one_subject_does_not_allow(out, cohort, tmp_path):
    to = tmp_path / "one.csv"
    done = ehrpipe(
        "predict", cohort[0], "--model", out, "--subject", "bare", "--to", to, "--no-prefect"
    )
    assert done.returncode == 0, done.stderr
    assert pl.read_csv(to)["subject_id"].to_list() == ["bare"]
    text = to.with_suffix(".summary.json").read_text()
    status = {check["name"]: check["status"] for check in json.loads(text)["checks"]}
    for name in ("table_has_rows:events", "feed_running:events"):
        assert status[name] == "not_applicable"
    for name in ("monotone_visit_ids:tokens", "aligned_lengths:windows", "contract:tokens"):
        assert status[name] == "pass"
    assert list(raised(json.loads(text))) == ["training_volume:events"]  # nearly all have events
    assert "bare" not in text + done.stderr


@pytest.mark.parametrize(
    ("table", "change", "check"),
    [
        ("visits", {"end": pl.lit("2001-01-01 08:00:00")}, "faulty_rows:visits"),
        ("events", {"code": "NEW//" + pl.col("code")}, "training_codes:events"),
    ],
)
def test_faults_in_the_subjects_rows_refuse(out, cohort, table, change, check):
    frames = own(cohort[1], "s1")
    frames[table] = frames[table].with_columns(**change)
    with pytest.raises(DataError, match=check):
        load_model(out).predict(frames, settings={"validation.max_faulty_share": 0.01})


def test_a_table_of_unknown_codes_refuses_though_another_tables_are_known(tmp_path):
    simulate(tmp_path / "data", 200)
    run("run", tmp_path / "data", tmp_path / "out", *LINEAR)
    files = {path.name.partition(".")[0]: path for path in (tmp_path / "data/hosp").glob("*.csv*")}
    frames = {name: pl.read_csv(path, infer_schema=False) for name, path in files.items()}
    subject = frames["diagnoses_icd"]["subject_id"].mode().min()
    frames = {n: f.filter(subject_id=subject) for n, f in frames.items() if "subject_id" in f}
    model = load_model(tmp_path / "out")
    assert len(model.predict(frames))
    frames["diagnoses_icd"] = frames["diagnoses_icd"].with_columns(
        icd_code="??" + pl.col("icd_code")
    )
    with pytest.raises(DataError, match="training_codes:diagnoses"):
        model.predict(frames)


def test_a_faulty_row_among_sound_ones_is_set_aside_as_in_the_batch(out, cohort, caplog):
    model, frames = load_model(out), own(cohort[1], "midnights")
    sound = model.predict(frames)
    unborn = frames["events"].head(1).with_columns(time=pl.lit("1900-01-01 08:00:00"))
    frames["events"] = pl.concat([frames["events"], unborn])
    assert_frame_equal(model.predict(frames), sound)
    assert "before_birth:events: 1 of 26 rows" in caplog.text


def test_a_table_that_is_left_out_is_no_table_without_rows(out, cohort):
    frames = own(cohort[1], "bare")
    del frames["events"]
    with pytest.raises(DataError, match="training_table:events"):
        load_model(out).predict(frames)


def test_faults_in_the_subjects_tensors_refuse(out, cohort, monkeypatch):
    sound = steps.token_rows
    backwards = pl.col("visit_id").reverse()
    monkeypatch.setattr(steps, "token_rows", lambda *given: sound(*given).with_columns(backwards))
    with pytest.raises(DataError, match="monotone_visit_ids"):
        load_model(out).predict(own(cohort[1], "s1"))


def test_an_expectation_on_every_row_holds_for_one_subject_and_one_on_a_mean_does_not(out, cohort):
    def expecting(kind):
        young = {"column": "age_years", "max_value": 9}
        return {"validation.expectations": [{"type": kind, "table": "visits", "kwargs": young}]}

    model, frames = load_model(out), own(cohort[1], "bare")
    assert len(model.predict(frames, settings=expecting("expect_column_mean_to_be_between"))) == 1
    with pytest.raises(DataError, match="expectation:1"):
        model.predict(frames, settings=expecting("expect_column_values_to_be_between"))


def test_a_list_of_one_subject_needs_its_time(out, cohort):
    model, data = load_model(out), cohort[0]
    with pytest.raises(UsageError, match="Give --as-of"):
        model.predict(data, subject="floats", worklist=True)
    listed = model.predict(data, subject="floats", worklist=True, as_of="2020-04-01")
    assert (
        listed["risk_90d"].to_list() == model.predict(data, subject="floats")["risk_90d"].to_list()
    )


def test_what_was_issued_for_frames_has_their_digest(out, cohort):
    model = load_model(out)
    for subject in ("bare", "floats", "bare"):
        model.predict(own(cohort[1], subject))
    first, other, again = issued(out)["data_digest"][-3:]
    assert first == again != other


def test_the_limits_of_a_config_that_lies_with_the_data_count(out, tmp_path):
    data = wards(tmp_path, 2)
    (data / "ehrpipe.yaml").write_text("source: {timeout_minutes: 3, subject_id: other}")
    (model,) = out.glob("store/freeze/*")
    source = plan_scoring(PredictRequest(data, out), Scorer(model)).config.source
    assert (source.timeout_minutes, source.subject_id) == (3, ("id",))
