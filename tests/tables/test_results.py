"""Results, traits, events that are no input, and attributes."""

from datetime import datetime

import pytest

from ehrpipe.errors import UsageError
from tests.deliveries import deliver
from tests.engine import ingested


@pytest.fixture
def result(tmp_path):
    return lambda *overrides, **tables: ingested(deliver(tmp_path, **tables), *overrides)


def test_only_a_row_that_repeats_time_value_and_unit_is_a_duplicate(result):
    found = result(
        events="""
        id,visit,code,time,value,unit
        a,v1,K,2020-01-03,4,mmol/L
        a,v1,K,2020-01-02,4,mmol/L
        a,v1,K,2020-01-02,4,mmol/L
        a,v1,K,2020-01-02,5,mmol/L
        a,v1,K,2020-01-02,5,mEq/L"""
    )
    assert found.facts.counts["ledger"]["events"] == {"kept": 4, "set_aside": {"duplicate": 1}}
    rows = found.frames["events"].select("known_at", "value", "unit").rows()
    assert [(time.day, value, unit) for time, value, unit in rows] == [
        (2, 4, "mmol/L"),
        (2, 5, "mEq/L"),
        (2, 5, "mmol/L"),
        (3, 4, "mmol/L"),
    ]


def test_a_static_block_gives_traits_and_needs_neither_visit_nor_time(result):
    found = result(
        "source.events.bmi={file: subjects, static: true, code: TRAIT//bmi, value: bmi}",
        subjects="id,birth,death,bmi\na,1950-01-01,,31\na,1950-01-01,,31",
    )
    assert found.frames["traits"].select("subject_id", "code", "value").rows() == [
        ("a", "TRAIT//bmi", 31)
    ]
    assert found.facts.counts["ledger"]["bmi"] == {"kept": 1, "set_aside": {"duplicate": 1}}
    assert found.frames["events"]["code"].to_list() == ["X"]


def test_a_trait_that_changes_between_rows_is_counted(result):
    found = result(
        "source.events.bmi={file: subjects, static: true, code: TRAIT//bmi, value: bmi}",
        subjects="id,birth,death,bmi\na,1950-01-01,,31\na,1950-01-01,,19\nb,1950-01-01,,25",
    )
    assert (
        found.facts.counts["doubts"]["changing_traits"],
        found.facts.counts["doubts"]["traits"],
    ) == (1, 2)


def test_an_event_that_is_no_input_opens_no_day_visit(result):
    found = result(
        "source.events.ends={file: ends, input: false, code: code, time: time}",
        ends="id,visit,code,time\na,,RELAPSE,2021-03-01\na,v1,BILLED,",
    )
    assert len(found.frames["visits"]) == 1
    assert found.frames["events"]["code"].to_list() == ["X"]
    withheld = found.frames["withheld"]
    assert [(code, time.date().isoformat()) for code, time in withheld["code", "time"].rows()] == [
        ("BILLED", "2020-01-05"),
        ("RELAPSE", "2021-03-01"),
    ]
    assert not withheld["is_input"].any()
    assert found.facts.counts["ledger"]["ends"] == {"kept": 2, "set_aside": {}}


def test_a_trait_that_is_no_input_is_known_from_birth(result):
    found = result("source.events.flag={file: subjects, static: true, input: false, code: F//x}")
    assert found.frames["traits"].is_empty()
    assert found.frames["withheld"]["code", "time"].rows() == [("F//x", datetime(1950, 6, 15))]


def test_attributes_are_columns_of_subjects_stays_and_visits(result):
    frames = result(
        "source.subjects.attributes=[Family]",
        "source.visits.attributes=[site, 'ward?']",
        subjects="id,birth,death,family\na,1950-01-01,,007",
        visits="id,visit,start,end,site\na,v1,2020-01-01,2020-01-05,North",
    ).frames
    assert frames["subjects"]["attribute:Family"].to_list() == ["007"]
    for name in ("stays", "visits"):
        assert frames[name]["attribute:site", "attribute:ward"].rows() == [("North", None)]


def test_an_attribute_cannot_take_the_name_of_a_label_column(result):
    with pytest.raises(UsageError, match='attribute "split"'):
        result("source.subjects.attributes=[split]")
