"""Rows whose own time lies before the moment at which anyone knew them."""

from dataclasses import replace

import pytest

from tests.deliveries import deliver
from tests.engine import Study, chain, ingested, small_study

BLOCK = "source.events.events"
AT_24H = "landmarks: {after_visit_start: [24h]}"
STAY = "id,visit,start,end\na,v1,2020-01-01 08:00,2020-01-05 08:00"
DELAYED = f"{BLOCK}.time={{column: [reported, taken], sampled: taken, delay: 12h}}"


def test_a_result_that_is_dated_by_its_sample_is_known_only_after_the_delay(tmp_path):
    events = """id,visit,code,taken,reported
    a,v1,EARLY,2020-01-01 20:00,
    a,v1,LATE,2020-01-01 20:01,
    a,v1,REPORTED,2020-01-02 07:00,2020-01-02 07:30"""
    study = small_study(tmp_path, f"{AT_24H}, outcome: death", DELAYED, visits=STAY, events=events)
    assert study.inputs == [[["EARLY", "REPORTED"]]]


@pytest.mark.parametrize("death", ["", "2020-01-05 23:00"])
def test_an_outcome_counts_from_its_sample_and_the_delay_makes_no_row_faulty(tmp_path, death):
    study = small_study(
        tmp_path,
        f"{AT_24H}, outcome: {{codes: K, until: discharge}}",
        DELAYED,
        subjects=f"id,birth,death\na,1950-01-01,{death}",
        visits=STAY.replace("05 08:00", "05 23:00"),
        events="id,visit,code,taken,reported\na,v1,K,2020-01-05 20:00,",
    )
    assert (study.fates(), study.counts["ledger"]["events"]) == (
        [(3.5, 1)],
        {"kept": 1, "set_aside": {}},
    )


def test_a_billing_code_of_an_open_stay_is_an_outcome_and_no_input(tmp_path):
    study = small_study(
        tmp_path,
        f"{AT_24H}, outcome: {{codes: X}}",
        f"{BLOCK}.known_at_discharge={{status: billing}}",
        visits="id,visit,start,end\na,v1,2020-01-01 08:00,",
        events="""id,visit,code,time,status
        a,v1,X,2020-01-04 08:00,billing
        a,v1,Y,2020-01-01 09:00,billing""",
    )
    assert (study.fates(), study.inputs) == ([(2, 1)], [[["[EMPTY]"]]])


def omop(folder, task, conditions, visits="11,1,9201,2020-03-01,2020-03-20,0"):
    tables = {
        "person": "person_id,year_of_birth\n1,1950",
        "visit_occurrence": "visit_occurrence_id,person_id,visit_concept_id,visit_start_date,"
        f"visit_end_date,discharged_to_concept_id\n{visits}",
        "condition_occurrence": conditions,
    }
    for name, text in tables.items():
        (folder / f"{name}.csv").write_text(text)
    (folder / "ehrpipe.yaml").write_text(f"source: {{follow_up_ends: 2021-12-31}}\ntask: {task}")
    return folder


CONDITION = "person_id,visit_occurrence_id,condition_concept_id,condition_start_date"


@pytest.mark.parametrize(
    ("status", "known"), [("32896", "03-20"), ("0", "03-20"), ("", "03-20"), ("32890", "03-01")]
)
def test_an_omop_condition_is_known_at_discharge_unless_its_status_says_sooner(
    tmp_path, status, known
):
    conditions = f"{CONDITION},condition_status_concept_id\n1,11,7,2020-03-01,{status}"
    data = omop(tmp_path, f"{{{AT_24H}, outcome: {{codes: DX//7}}}}", conditions)
    study = Study(data)
    events = study.chain.ingested.frames["events"]
    assert events["known_at"].dt.strftime("%m-%d").to_list() == [known]
    assert (
        study.labels.is_empty()
    )  # it began before the landmark, so it is no new case at discharge


@pytest.mark.slow
@pytest.mark.parametrize(
    ("landmarks", "day", "is_refused"),
    [
        ("{after_visit_start: [24h]}", "", True),
        ("{every: 12h}", "", True),
        ("{file: listed, time: at}", "2020-03-02", True),
        ("{first: DX//8}", "2020-03-02", True),
        ("{file: listed, time: at}", "2020-03-01", False),  # the day of admission
        ("{first: DX//8}", "2020-04-01", False),
    ],
)
def test_omop_conditions_with_no_status_are_refused_for_a_prediction_during_the_stay(
    tmp_path, landmarks, day, is_refused
):
    conditions = f"{CONDITION}\n1,11,7,2020-03-01\n1,,8,{day or '2020-04-01'}"
    data = omop(tmp_path, f"{{landmarks: {landmarks}, outcome: death}}", conditions)
    (data / "listed.csv").write_text(f"subject_id,at\n1,{day}\n")
    assert ("timing_known:conditions" in str(chain(data).refusal)) == is_refused


@pytest.mark.parametrize(
    ("kind", "fate"), [("8717", (10, 1)), ("581379", (10, 1)), ("9202", (30, 0))]
)
def test_every_inpatient_concept_of_omop_is_a_readmission(tmp_path, kind, fate):
    visits = f"11,1,9201,2020-03-01,2020-03-20,0\n12,1,{kind},2020-03-30,2020-04-02,0"
    labels = Study(omop(tmp_path, "readmission", CONDITION, visits)).labels
    assert labels["duration_days", "event"].row(0) == fate


def test_an_omop_discharge_to_death_is_a_death(tmp_path):
    data = omop(tmp_path, "mortality", CONDITION, "11,1,9201,2020-03-01,2020-03-20,4216643")
    assert ingested(data).frames["subjects"]["death"].dt.strftime("%F").item() == "2020-03-20"


def test_a_trait_with_two_results_is_set_aside_and_counted(tmp_path):
    events = "id,code,value\na,care,full\na,care,comfort\na,height,170\na,height,170\na,height,"
    found = ingested(deliver(tmp_path, events=events), f"{BLOCK}.untimed_is_static=true")
    assert set(found.frames["traits"]["code"]) == {"height"}
    assert found.facts.counts["ledger"]["events"]["set_aside"] == {
        "conflicting_rows": 2,
        "duplicate": 1,
    }
    assert found.facts.counts["doubts"]["changing_traits"] == 1


@pytest.mark.parametrize("leaves_some_to_train_on", [True, False])
def test_whoever_is_listed_as_test_is_held_out(tmp_path, leaves_some_to_train_on):
    names = [f"p{n}" for n in range(20)]
    data = deliver(
        tmp_path,
        subjects="id,birth,death\n" + "\n".join(f"{name},1950-01-01," for name in names),
        splits="id,split\n" + "\n".join(f"{name},test" for name in names[:10]),
    )
    steps = chain(data, "source.splits.file=splits")
    subjects = replace(steps.splits, supplied=leaves_some_to_train_on).subjects(steps.ingested)
    splits = dict(subjects["subject_id", "split"].rows())
    assert {splits[name] for name in names[:10]} == {"held_out"}
    assert "train" in {splits[name] for name in names[10:]}
