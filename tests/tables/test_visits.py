"""Visits that were never closed, and visit IDs that are used twice."""

import pytest

from tests.deliveries import deliver
from tests.engine import codes_by_visit, ingested


@pytest.fixture
def result(tmp_path):
    return lambda *overrides, **tables: ingested(deliver(tmp_path, **tables), *overrides)


def test_a_visit_never_closed_holds_unlinked_events_for_a_year_only(result):
    found = result(
        visits="id,visit,start,end\na,old,2017-01-05,\na,v1,2021-05-20,2021-05-21",
        events="id,visit,code,time\na,,HELD,2018-01-05\na,,FREE,2018-01-06\na,v1,X,",
    )
    assert codes_by_visit(found) == [["FREE"], ["X"]]
    assert found.facts.counts["ledger"]["events"]["set_aside"] == {"open_visit": 1}
    assert found.facts.counts["doubts"]["unclosed_visits"] == 1


def test_a_stay_in_progress_is_not_taken_for_one_never_closed(result):
    found = result(visits="id,visit,start,end\na,v1,2020-01-01,2020-01-05\na,v2,2020-02-01,")
    assert found.facts.counts["doubts"]["unclosed_visits"] == 0


def test_a_reused_visit_id_gives_two_stays_and_no_code_is_known_too_soon(result):
    found = result(
        visits="id,visit,start,end\na,v,2020-01-01,2020-01-05\na,v,2021-03-01,2021-03-02",
        events="""
        id,visit,code,time
        a,v,BEFORE,2019-12-31
        a,v,FIRST,2020-01-02
        a,v,SECOND,2021-03-01
        a,v,UNTIMED,""",
    )
    assert codes_by_visit(found) == [["BEFORE", "FIRST"], ["SECOND", "UNTIMED"]]
    assert found.facts.counts["doubts"]["reused_visit_ids"] == 2


@pytest.mark.parametrize("second", ["2020-01-01,2020-01-09", "2020-01-04,2020-01-09"])
def test_overlapping_rows_with_one_visit_id_still_conflict(result, second):
    found = result(visits=f"id,visit,start,end\na,v1,2020-01-01,2020-01-05\na,v1,{second}")
    assert found.facts.counts["ledger"]["visits"]["set_aside"] == {"conflicting_rows": 2}


def test_an_id_given_to_another_subject_later_takes_no_earlier_event_away(result):
    found = result(
        subjects="id,birth,death\na,1950-01-01,\nb,1950-01-01,",
        visits="id,visit,start,end\nb,v9,2021-01-01,2021-01-05",
        events="id,visit,code,time\na,v9,OWN,2020-01-02\na,v9,THEIRS,2021-01-02\na,v9,UNTIMED,",
    )
    assert codes_by_visit(found) == [["OWN"]]
    assert found.facts.counts["ledger"]["events"]["set_aside"] == {"other_subjects_visit": 2}
