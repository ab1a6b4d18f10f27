"""The examples and the eICU preset give the figures published with their data."""

import csv
import io
import zipfile
from collections import defaultdict
from datetime import date

import polars as pl
import pytest

from tests.deliveries import ROOT, checks, validate

pytestmark = pytest.mark.slow


def example(name):
    return ROOT / "examples" / f"{name}.yaml"


@pytest.mark.parametrize(
    ("name", "subjects", "deaths", "landmarks"),
    [
        ("nafld", 17_549, 1364, 17_549),
        ("pbc", 312, 140, 1945),
        ("rotterdam-gbsg", 2982 + 686, 0, 2982 + 686),
        ("physionet2012", 8000, 1122, 8000),
        ("flchain", 7874, 2169, 7871),  # three die on the day of their sample
        ("mgus2", 1384, 963, 1384),
    ],
)
def test_an_example_maps_its_cohort_whole(public_data, tmp_path, name, subjects, deaths, landmarks):
    result = validate(public_data / name, tmp_path, config=example(name))
    summary = result.summary
    assert (summary["subjects"], summary["deaths"]) == (subjects, deaths)
    assert summary["landmarks"] == landmarks
    held_out = result.labels().filter(split="held_out", event=1)
    assert len(held_out) == {"physionet2012": 568, "rotterdam-gbsg": 285}.get(name, len(held_out))


def test_eicu_predicts_death_in_hospital_and_splits_by_patient(public_data, tmp_path):
    result = validate(public_data / "eicu-demo", tmp_path)
    summary, labels = result.summary, result.labels()
    assert summary["preset"] == "eicu"
    assert summary["ledger"]["subjects"] == {
        "read": 2520,
        "kept": 2516,
        "set_aside": {"missing_time": 4},
    }
    # One of those four died. Of all 217, five died in the unit and have the hospital status Alive.
    assert checks(summary)["lost_deaths"][1:] == (1, 217)
    assert labels.group_by("uniquepid").agg(pl.col("split").n_unique())["split"].max() == 1

    stays = pl.read_csv(public_data / "eicu-demo" / "patient.csv.gz", infer_schema=False)
    at_risk = stays.filter(pl.col("age") != "", pl.col("hospitaldischargeoffset").cast(int) > 1440)
    events = {"Expired": 1, "Alive": 2, "": 0}
    expected = {
        stay: 1 if in_unit == "Expired" else events[status]
        for stay, status, in_unit in at_risk.select(
            "patientunitstayid", "hospitaldischargestatus", "unitdischargestatus"
        ).rows()
    }
    assert dict(labels["subject_id", "event"].rows()) == expected


def test_eicus_hourly_values_are_known_when_their_hour_is_over(public_data, tmp_path):
    people = pl.read_csv(public_data / "eicu-demo" / "patient.csv.gz", infer_schema=False)[:150]
    hourly = pl.read_parquet(public_data / "eicu-demo-hourly" / "dyn.parquet")
    hourly = hourly.filter(pl.col("stay_id").cast(str).is_in(people["patientunitstayid"].implode()))
    data = tmp_path / "data"
    data.mkdir()
    people.write_csv(data / "patient.csv")
    for path in (public_data / "eicu-demo").glob("*.csv.gz"):
        if path.name != "patient.csv.gz":
            rows = pl.read_csv(path, infer_schema=False)
            if "patientunitstayid" in rows.columns:
                rows = rows.join(people, "patientunitstayid", "semi")
            rows.write_csv(data / path.stem)
    # The heart rate becomes two codes, which tell the last hour of the first day from the next.
    hour = pl.col("time").dt.total_hours()
    marks = {"last": pl.when(hour == 23).then("hr"), "next": pl.when(hour == 24).then("hr")}
    hourly.select("stay_id", "time", **marks).write_parquet(data / "dyn.parquet")

    result = validate(data, tmp_path / "out", "splits.by=uniquepid", config=example("eicu"))
    codes = result.tokens()["code"].cast(str).str.extract(r"^MEASURE//(\w+)").drop_nulls()
    assert set(codes) == {"last"}


def heart_failure_cohort(folder):
    """By subject, the day of discharge and whether death follows in a year. In plain Python."""

    def rows(pattern):
        for path in sorted(folder.glob(pattern)):
            with zipfile.ZipFile(path) as archive, archive.open(archive.namelist()[0]) as stream:
                yield from csv.DictReader(io.TextIOWrapper(stream))

    births, deaths, claims = {}, {}, defaultdict(list)
    for row in rows("*Beneficiary*"):
        births[row["DESYNPUF_ID"]] = row["BENE_BIRTH_DT"]
        if row["BENE_DEATH_DT"]:
            deaths[row["DESYNPUF_ID"]] = date.fromisoformat(row["BENE_DEATH_DT"])
    for row in rows("*Inpatient*"):
        if row["SEGMENT"] == "1":
            end = date.fromisoformat(row["NCH_BENE_DSCHRG_DT"])
            claims[row["DESYNPUF_ID"]].append(
                (end, [row[f"ICD9_DGNS_CD_{n + 1}"] for n in range(10)])
            )
    for subject, own in claims.items():
        if not (ends := [end for end, codes in own if codes[0].startswith("428")]):
            continue
        index, death = min(ends), deaths.get(subject, date.max)
        age = (int(f"{index:%Y%m%d}") - int(births[subject])) // 10_000
        recent = (code for end, codes in own if 0 <= (index - end).days <= 365 for code in codes)
        has_cancer = any("140" <= code[:3] <= "208" for code in recent)
        if (
            (index - date(2008, 1, 1)).days >= 365
            and age >= 65
            and death > index
            and not has_cancer
        ):
            yield subject, index, (death - index).days <= 365


def test_the_heart_failure_cohort_equals_an_independent_count(public_data, tmp_path):
    data = public_data / "desynpuf"
    labels = validate(data, tmp_path, config=example("heart-failure")).labels()
    found = labels.filter(outcome="death").select(
        "subject_id", pl.col("prediction_time").dt.date(), pl.col("event") == 1
    )
    expected = sorted(heart_failure_cohort(data))
    assert sorted(found.rows()) == expected and len(expected) > 1000
