"""The presets against their sources' specifications, on tables of a few rows."""

from textwrap import dedent

import polars as pl
import pytest

from tests.engine import ingested

OMOP = {
    "person": "person_id,year_of_birth\n1,1950",
    "visit_occurrence": """
        person_id,visit_occurrence_id,visit_start_date,visit_end_date,visit_type_concept_id
        1,11,2021-01-13,2021-01-15,32817
        1,12,2021-02-01,2021-02-03,32220""",
}
MIMIC = {
    "patients": "subject_id,anchor_age,anchor_year,dod\n1,52,2180,",
    "admissions": """
        subject_id,hadm_id,admittime,dischtime,hospital_expire_flag
        1,11,2180-05-06 10:00:00,2180-05-07 18:00:00,1""",
}


@pytest.fixture
def result(tmp_path):
    def of(preset, **tables):
        for name, text in tables.items():
            (tmp_path / f"{name}.csv").write_text(dedent(text).strip() + "\n")
        return ingested(tmp_path, f"preset={preset}")

    return of


def results(found):
    return found.frames["events"].select("code", "value", "value_bound", "value_text").rows()


def test_an_omop_stay_in_progress_is_open_whatever_its_end_says(result):
    found = result("omop", **OMOP)
    assert found.frames["visits"]["source_visit_id"].to_list() == ["11"]
    assert found.facts.counts["ledger"]["visits"]["set_aside"] == {"open_visit": 1}


def test_omop_results_keep_their_operator_and_their_concept(result):
    found = result(
        "omop",
        measurement="""
        person_id,measurement_concept_id,measurement_date,value_as_number,operator_concept_id,value_as_concept_id
        1,1,2021-01-14,6,4172704,0
        1,2,2021-01-14,6,4171756,
        1,3,2021-01-14,6,4172703,
        1,4,2021-01-14,,,9191
        1,5,2021-01-14,,,0""",
        observation="""
        person_id,observation_concept_id,observation_date,value_as_concept_id,value_as_string
        1,7,2021-01-14,45877994,seen with her sister""",
        **OMOP,
    )
    assert results(found) == [
        ("LAB//1", 6, 1, None),
        ("LAB//2", 6, -1, None),
        ("LAB//3", 6, None, None),
        ("LAB//4", None, None, "9191"),
        ("LAB//5", None, None, None),
        ("OBS//7", None, None, "45877994"),
    ]


def test_a_mimic_stay_flagged_fatal_ends_in_death(result):
    found = result("mimic-iv", **MIMIC)
    assert found.frames["subjects"]["death"].to_list() == found.frames["visits"]["end"].to_list()


def test_mimic_icu_rows_are_known_when_stored_and_an_infusion_has_no_amount(result):
    row = "1,11,5,2180-05-06 11:00:00,2180-05-06 13:00:00"
    found = result(
        "mimic-iv",
        chartevents=f"subject_id,hadm_id,itemid,charttime,storetime,value,valuenum\n{row},Alert,",
        inputevents=f"subject_id,hadm_id,itemid,starttime,storetime,amount\n{row},500",
        outputevents=f"subject_id,hadm_id,itemid,charttime,storetime,value\n{row},200",
        procedureevents=f"subject_id,hadm_id,itemid,starttime,storetime,value\n{row},1440",
        **MIMIC,
    )
    assert results(found) == [
        ("CHART//5", None, None, "alert"),
        ("INPUT//5", None, None, None),
        ("OUTPUT//5", 200, None, None),
        ("PR//ICU//5", None, None, None),
    ]
    assert set(found.frames["events"]["known_at"].dt.hour()) == {13}


def test_meds_gives_sex_from_static_rows_and_holds_out_splits_of_other_names(tmp_path):
    rows = [
        (subject, *row)
        for subject, sex in ((1, "GENDER//F"), (2, "SEX//male"))
        for row in ((None, sex), ("1950-01-01", "MEDS_BIRTH"), ("2020-01-01", "X"))
    ]
    events = pl.DataFrame(rows, ["subject_id", "time", "code"], orient="row")
    events.write_parquet(tmp_path / "data" / "0.parquet", mkdir=True)
    splits = pl.DataFrame({"subject_id": [1, 2], "split": ["train", "external"]})
    splits.write_parquet(tmp_path / "metadata" / "subject_splits.parquet", mkdir=True)
    found = ingested(tmp_path)
    assert found.frames["subjects"]["sex", "supplied_split"].rows() == [
        ("female", "train"),
        ("male", "held_out"),
    ]
    assert found.facts.counts["doubts"]["other_split_names"] == 1
    assert found.facts.counts["kept_once"] == {"subjects": 6, "splits": 2}
