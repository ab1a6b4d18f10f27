from pathlib import Path

import numpy as np
import polars as pl
import pytest

from ehrpipe.errors import UsageError
from ehrpipe.evaluation.ranking import auc
from ehrpipe.simulation import layout, mimic
from ehrpipe.simulation.mimic import simulate
from ehrpipe.simulation.scenarios import SCENARIOS

TIMES = pl.col("^.*time$").str.to_datetime("%Y-%m-%d %H:%M:%S")
ADMITTED, DISCHARGED = pl.col("admittime"), pl.col("dischtime")


def read(folder: Path, table: str) -> pl.DataFrame:
    frame = pl.read_csv(folder / "hosp" / f"{table}.csv.gz", infer_schema=False)
    return frame.with_columns(TIMES, pl.col("^(dod|chartdate)$").str.to_date("%Y-%m-%d"))


def landmarks(folder: Path) -> pl.DataFrame:
    days = (pl.col("dod") - pl.col("prediction_time").dt.date()).dt.total_days()
    truth = pl.read_parquet(folder / "truth.parquet")
    return truth.join(read(folder, "patients"), on="subject_id").with_columns(
        days_to_death=days.fill_null(10_000)
    )


def contents(folder: Path) -> dict[Path, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module", params=list(SCENARIOS))
def cohort(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "SUBJECTS_PER_CHUNK", 400)
        return folder, simulate(folder, 1_000, scenario=request.param)


@pytest.fixture(scope="module")
def signal(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    simulate(folder, 40_000)
    return landmarks(folder)


def test_the_counts_returned_are_the_rows_written_in_full_width(cohort):
    folder, rows = cohort
    shapes = [read(folder, table).shape for table in rows]
    assert [height for height, _ in shapes] == list(rows.values())
    assert [width for _, width in shapes[:5]] == [6, 16, 5, 6, 21]
    assert read(folder, "patients")["subject_id"].n_unique() == 1_000
    assert read(folder, "admissions")["hadm_id"].is_unique().all()


def test_stays_never_overlap_or_end_on_the_same_day(cohort):
    stays = read(cohort[0], "admissions").sort("subject_id", "dischtime")
    previous = DISCHARGED.shift().over("subject_id")
    clean = ADMITTED.lt(DISCHARGED) & previous.lt(ADMITTED)
    assert stays.select(clean & previous.dt.date().lt(DISCHARGED.dt.date())).to_series().all()


def test_every_event_lies_within_a_stay_of_its_subject(cohort):
    within = {
        "diagnoses_icd": pl.col("icd_code").is_not_null(),
        "procedures_icd": pl.col("chartdate").is_between(ADMITTED.dt.date(), DISCHARGED.dt.date()),
        "prescriptions": pl.col("starttime").is_between(ADMITTED, "stoptime")
        & pl.col("stoptime").le(DISCHARGED),
    }
    folder, rows = cohort
    for table, rule in within.items():
        events = read(folder, table).join(read(folder, "admissions"), on=["subject_id", "hadm_id"])
        assert len(events.filter(rule)) == rows[table]


def test_deaths_are_recorded_until_a_year_after_the_last_discharge(cohort):
    last = (
        read(cohort[0], "admissions").group_by("subject_id").agg(pl.max("dischtime", "deathtime"))
    )
    dead = read(cohort[0], "patients").drop_nulls("dod").join(last, on="subject_id")
    days = (dead["dod"] - dead["dischtime"].dt.date()).dt.total_days()
    assert days.is_between(0, 365).all()
    assert (days == 0).to_list() == dead["deathtime"].is_not_null().to_list()
    assert 0.1 < (days == 0).mean() < 0.5


def test_truth_has_one_row_for_each_discharge_alive(cohort):
    alive = read(cohort[0], "admissions").filter(pl.col("deathtime").is_null())
    truth = pl.read_parquet(cohort[0] / "truth.parquet")
    assert truth["subject_id", "prediction_time"].rows() == alive["subject_id", "dischtime"].rows()


@pytest.mark.parametrize(("days", "tolerance"), [(30, 0.08), (90, 0.05), (365, 0.03)])
def test_the_true_risk_is_calibrated(signal, days, tolerance):
    observed = (signal["days_to_death"] <= days).mean()
    assert observed / signal[f"risk_{days}d"].mean() == pytest.approx(1, abs=tolerance)


def test_the_true_risk_is_calibrated_from_low_to_high(signal):
    fifths = signal.group_by((pl.col("risk_365d").rank() * 5 / pl.len()).ceil()).agg(
        ratio=(pl.col("days_to_death") <= 365).mean() / pl.mean("risk_365d")
    )
    np.testing.assert_allclose(fifths["ratio"], 1, atol=0.1)


def test_the_signal_is_as_strong_as_in_a_clinical_cohort(signal):
    assert 0.76 < auc(signal["risk_365d"], signal["days_to_death"] <= 365) < 0.80


def test_noise_has_one_risk_for_all_and_long_records(tmp_path):
    simulate(tmp_path, 5_000, scenario="noise")
    found = landmarks(tmp_path)
    died = found["days_to_death"] <= 365
    visit_number = found.select(pl.col("prediction_time").rank().over("subject_id")).to_series()
    assert found["risk_365d"].n_unique() == 1
    assert died.mean() == pytest.approx(found["risk_365d"][0], rel=0.08)
    assert auc(visit_number, died) == pytest.approx(0.5, abs=0.025)
    assert auc(found["anchor_age"].cast(int), died) == pytest.approx(0.5, abs=0.025)
    assert (read(tmp_path, "diagnoses_icd").group_by("subject_id").len()["len"] > 64).mean() > 0.2


def test_the_hospital_has_the_deaths_of_signal_and_many_recent_discharges(tmp_path):
    for scenario in ("signal", "hospital"):
        simulate(tmp_path / scenario, 500, scenario=scenario)
    signal, hospital = landmarks(tmp_path / "signal"), landmarks(tmp_path / "hospital")
    same = ["subject_id", "anchor_age", "days_to_death", "risk_365d"]
    assert hospital[same].equals(signal[same])
    firsts = hospital.unique("subject_id", keep="first")
    assert firsts["prediction_time"].dt.year().equals(firsts["anchor_year"].cast(pl.Int32))
    end = max(hospital["dod"].max(), hospital["prediction_time"].max().date())
    recent = hospital.filter(pl.col("prediction_time").dt.year() == end.year)
    assert recent.filter(pl.col("dod").is_null())["subject_id"].n_unique() > 50


def test_a_complication_follows_its_causes(tmp_path):
    simulate(tmp_path, 1_000, scenario="hospital")
    has = (
        read(tmp_path, "diagnoses_icd")
        .group_by("subject_id")
        .agg(**{code: (pl.col("icd_code") == code).any() for code in ("N179", "N189", "J449")})
    )
    assert auc(has["N189"].cast(int), has["N179"]) > 0.6
    assert auc(has["J449"].cast(int), has["N179"]) == pytest.approx(0.5, abs=0.05)


def test_the_seed_alone_settles_the_bytes(tmp_path):
    simulate(tmp_path / "first", 50, seed=1)
    simulate(tmp_path / "second", 50, seed=2)
    assert contents(tmp_path / "first") != contents(tmp_path / "second")
    simulate(tmp_path / "second", 50, seed=1)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


@pytest.mark.parametrize("name", ["hosp/patients.csv.gz", "hosp/labevents.csv", "truth.parquet"])
@pytest.mark.parametrize("simulated_before", [False, True])
def test_files_that_the_simulator_did_not_write_are_never_replaced(
    tmp_path, name, simulated_before
):
    if simulated_before:
        simulate(tmp_path, 5)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("someone's data")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="not written by the simulator"):
        simulate(tmp_path, 5)
    assert contents(tmp_path) == before


def test_an_interrupted_simulation_leaves_the_previous_one_whole(tmp_path, monkeypatch):
    draw_chunks = mimic.draw_chunks

    def interrupted(*arguments):
        yield next(draw_chunks(*arguments))
        raise KeyboardInterrupt

    simulate(tmp_path, 1)
    before = contents(tmp_path)
    monkeypatch.setattr(mimic, "draw_chunks", interrupted)
    with pytest.raises(KeyboardInterrupt):
        simulate(tmp_path, 20)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("wrong", [{"subjects": 0}, {"seed": -1}, {"scenario": "other"}])
def test_impossible_arguments_are_a_usage_error(tmp_path, wrong):
    with pytest.raises(UsageError):
        simulate(tmp_path, **{"subjects": 5, **wrong})
