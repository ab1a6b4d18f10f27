import re

import pytest

from ehrpipe.errors import UsageError
from ehrpipe.sources.draft import UNSETTLED, draft_mapping, draft_preset
from ehrpipe.sources.files.folders import list_files
from tests.deliveries import CASES, validate, visit_codes
from tests.engine import planned, read_rows

LENIENT = ("source.follow_up_ends=2023-12-31", "validation.max_faulty_share=0.5")


def drafted(data, path):
    path.write_text(draft_mapping(list_files(data)))
    lines = path.read_text().splitlines()
    return [line.split(":")[0].strip() for line in lines if UNSETTLED in line]


@pytest.mark.parametrize("case", ["clinic", "clinic-spreadsheet"])
def test_a_draft_needs_only_the_end_of_follow_up(case, tmp_path):
    config = tmp_path / "draft.yaml"
    assert drafted(CASES / case, config) == ["follow_up_ends"]
    with pytest.raises(UsageError, match=r"draft.yaml, source.follow_up_ends: say until when"):
        validate(CASES / case, tmp_path / "out", config=config)
    run = validate(CASES / case, tmp_path / "out", *LENIENT, config=config)
    assert run.tokens().equals(validate(CASES / case, tmp_path / "own").tokens())


def test_a_draft_marks_what_it_could_not_guess(tmp_path):
    (tmp_path / "people.csv").write_text("patient_id,x\n1,2\n")
    unsettled = drafted(tmp_path, tmp_path / "draft.yaml")
    assert {"file", "birth", "start", "code", "follow_up_ends"} <= set(unsettled)


def test_a_draft_finds_deaths_values_and_tables_keyed_by_visit(tmp_path):
    for name, text in {
        "members": "member_id,date_of_birth\nm,1950-01-01",
        "deaths": "member_id,death_date\nm,2020-06-01",
        "stays": "stay_id,member_id,admit_date,discharge_date\ns,m,2020-01-01,2020-01-05",
        "labs": "member_id,test_code,result_date,result_value\nm,K,2020-01-02,4.1",
        "problems": "stay_id,icd10\ns,I10",
    }.items():
        (tmp_path / f"{name}.csv").write_text(text)
    assert drafted(tmp_path, tmp_path / "ehrpipe.yaml") == ["follow_up_ends"]
    run = validate(tmp_path, tmp_path / "out", *LENIENT, "splits={tuning: 0, held_out: 0}")
    assert (visit_codes(run), run.summary["deaths"]) == ([["DX//I10", "LAB//K//Q1"]], 1)


def test_the_draft_for_a_preset_runs_as_it_is(simulated, tmp_path):
    (tmp_path / "draft.yaml").write_text(draft_preset("mimic-iv"))
    run = validate(simulated, tmp_path / "out", config=tmp_path / "draft.yaml")
    assert run.summary["subjects"] == 300


def test_a_draft_takes_the_sex_that_is_in_words_and_asks_what_numbers_mean(tmp_path):
    people = tmp_path / "people.csv"
    people.write_text("patient_id,dob,sex,gender_name\n1,1950,1,Female\n2,1950,0,Male\n")
    assert "    sex: gender_name\n" in draft_mapping(list_files(tmp_path))
    people.write_text("patient_id,dob,sex\n1,1950,1\n2,1950,0\n")
    assert {"female", "male"} <= set(drafted(tmp_path, tmp_path / "draft.yaml"))


def test_a_draft_works_once_it_is_filled_in_as_it_asks(tmp_path):
    (tmp_path / "people.csv").write_text("patient_id,dob,sex\n1,1950,1\n")
    (tmp_path / "wards.csv").write_text(
        "patient_id,visit_id,came,left\n1,v,2020-01-01,2020-01-05\n"
    )
    for year in (2019, 2020):
        (tmp_path / f"dx_{year}.csv").write_text("patient_id,visit_id,icd10\n1,v,I10\n")
    answers = {"female": "1", "male": "0", "file": "wards.csv", "start": "came", "end": "left"}
    answers |= {"death": "", "code": "WARD//stay", "follow_up_ends": "2023-12-31"}
    text = re.sub(
        rf"(\w+):  {UNSETTLED}.*",
        lambda line: f"{line[1]}: {answers[line[1]]}",
        draft_mapping(list_files(tmp_path)),
    )
    (tmp_path / "ehrpipe.yaml").write_text(text)
    (tmp_path / "dx_2021.csv").write_text("patient_id,visit_id,icd10\n1,v,E11\n")
    plan = planned(tmp_path)
    assert read_rows(plan, "subjects")["sex"].item() == "F"
    assert read_rows(plan, "dx")["code"].to_list() == ["DX//I10", "DX//I10", "DX//E11"]


@pytest.mark.parametrize(
    ("name", "columns", "time"),
    [
        ("labs", "collected_time,reported_time,value", "reported_time"),
        ("labs", "charttime,storetime,value", "storetime"),
        ("labs", "SPECIMEN_TAKEN_DTTM,ORDER_DTTM,RESULT_DTTM,value", "RESULT_DTTM"),
        ("labs", "effectiveDateTime,issued,value", "issued"),
        ("labs", "drawnAt,verifiedAt,results,units", "verifiedAt"),
        ("labs", "date_sampled,date_authorised,value", "date_authorised"),
        ("labs", "Entnahmedatum,Befunddatum,value", "Befunddatum"),
        ("labs", "result_time,result_date,value", "result_date"),
        ("labs", "prelim_report_ts,final_report_ts,value", "final_report_ts"),
        ("labs", "report_requested_on,released_on,value", "released_on"),
        ("labs", "date,value", "date"),
        ("labs", "collection_date,value", "FILL_IN"),
        ("labs", "order_date,value", "FILL_IN"),
        ("labs", "entered_at,validated_at,value", "FILL_IN"),
        ("labs", "test_date,completion_date,value", "FILL_IN"),
        ("problems", "onset_date,recorded_date", "recorded_date"),
        ("diagnoses", "admit_date,discharge_date", "FILL_IN"),
        ("procedures", "start_time,end_time", "FILL_IN"),
        ("medications", "START,STOP,times_a_day", "START"),
        ("medications", "start_time,end_time,value", "FILL_IN"),
        ("diagnoses", "rank", None),
    ],
)
def test_a_draft_takes_only_a_time_by_which_the_event_was_known(tmp_path, name, columns, time):
    (tmp_path / "visits.csv").write_text("patient_id,visit_id,start,end\n")
    (tmp_path / f"{name}.csv").write_text(f"patient_id,visit_id,code,{columns}\n")
    found = re.findall(r"^ +time: (\S+)", draft_mapping(list_files(tmp_path)), re.MULTILINE)
    assert found == ([time] if time else [])


@pytest.mark.parametrize(
    ("columns", "start", "end"),
    [
        ("planned_admit_dt,admit_dt,expected_disch_dt,disch_dt", "admit_dt", "disch_dt"),
        ("icu_start_time,icu_end_time,admit_time,discharge_time", "admit_time", "discharge_time"),
        ("start_date,start_datetime,attend_date,end_date", "start_datetime", "end_date"),
        ("admit_time,icu_discharge_time,hospital_discharge_time", "admit_time", "FILL_IN"),
    ],
)
def test_a_draft_takes_the_actual_start_and_end_of_the_whole_visit(tmp_path, columns, start, end):
    (tmp_path / "visits.csv").write_text(f"patient_id,visit_id,{columns}\n")
    draft = draft_mapping(list_files(tmp_path))
    assert re.findall(r"^ +(?:start|end): (\S+)", draft, re.MULTILINE) == [start, end]
