import numpy as np
import pytest

from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.evaluation.metrics import shortfall
from ehrpipe.tensors.labels import CENSORED, COMPETING, OCCURRED
from tests.deliveries import MAPPING, deliver
from tests.engine import Study, small_study

VISITS = """
    id,visit,start,end
    a,1,2020-01-01,2020-01-05
    a,2,2020-01-10,2020-01-12
    a,3,2020-01-20,2020-01-25"""


def test_each_outcome_has_its_own_exclusions_and_competing_events(tmp_path):
    study = small_study(
        tmp_path,
        """outcomes: {
          death: death, first: {codes: S}, again: {codes: S, recurrent: true},
          either: {any: [again, death]}}""",
        subjects="id,birth,death\na,1950-01-01,2020-02-01",
        visits=VISITS,
        events="id,visit,code\na,2,S\na,3,S",
    )
    assert study.fates("death") == [(27, 1), (20, 1), (7, 1)]
    assert study.fates("first") == [(7, 1)]
    assert study.fates("again") == [(7, 1), (13, 1), (7, 2)]
    assert study.fates("either") == [(7, 1), (13, 1), (7, 1)]
    assert study.task.outcome_causes == (1, 2, 2, 1)
    assert study.facts["outcome_attrition"]["first"][-1]["landmarks"] == 1


@pytest.mark.parametrize(
    ("end", "death", "died_there", "expected"),
    [
        ("2020-01-04 08:00", "2020-01-04 08:00", "", (2, 1)),
        ("2020-01-04 08:00", "2020-01-04", "", (2, 1)),
        ("2020-01-04 08:00", "2020-01-04 20:00", "", (2, 2)),
        ("2020-01-04 00:00", "", "2020-01-04 20:00", (2.5, 1)),  # as MIMIC has it
        ("2020-01-04 08:00", "2020-01-09", "", (2, 2)),
        ("", "", "", (4, 0)),  # still there when the data ends
    ],
)
def test_until_discharge_leaving_alive_competes(tmp_path, end, death, died_there, expected):
    study = small_study(
        tmp_path,
        "outcome: {event: death, until: discharge}, landmarks: {after_visit_start: 24h}",
        "source.visits.death=died",
        subjects=f"id,birth,death\na,1950-01-01,{death}\nb,1950-01-01,",
        visits=f"id,visit,start,end,died\na,1,2020-01-01 08:00,{end},{died_there}",
        events="id,visit,code,time\nb,,X,2020-01-06 08:00",
    )
    assert study.fates() == [expected]


@pytest.mark.parametrize(
    ("end", "start", "is_transfer"),
    [
        ("15 14:00", "15 14:20", True),
        ("15 08:00", "15 22:00", True),
        ("15 23:50", "16 00:10", True),
        ("15 18:00", "16 08:00", False),
    ],
)
def test_a_transfer_is_no_readmission_but_changes_nobody_who_is_scored(
    tmp_path, end, start, is_transfer
):
    visits = f"id,visit,start,end\na,1,2020-01-13 08:00,2020-01-{end}\na,2,2020-01-{start},"
    trained = small_study(tmp_path, "outcome: next_visit", visits=visits)
    assert trained.labels["event"].to_list() == ([] if is_transfer else [1])
    assert (
        len(small_study(tmp_path, "outcome: next_visit", visits=visits, scoring=True).labels) == 1
    )


def test_from_inside_a_stay_the_next_visit_is_the_first_that_is_no_transfer(tmp_path):
    study = small_study(
        tmp_path,
        "outcome: next_visit, landmarks: {after_visit_start: 2d}, eligibility: {nth_visit: 1}",
        visits=VISITS + "\n    a,transfer,2020-01-05,2020-01-06",
    )
    assert study.fates() == [(7, 1)]


def test_a_value_past_a_threshold_is_an_outcome_from_a_block_that_is_no_input(tmp_path):
    block = """
    high:
      query: SELECT * FROM events WHERE code = 'CREATININE' AND value::DOUBLE > 4
      code: KIDNEY//failure
      time: time
      input: false
  follow_up_ends"""
    data = deliver(
        tmp_path / "data",
        MAPPING.replace("\n  follow_up_ends", block),
        visits=VISITS,
        events="""
            id,visit,code,time,value
            a,1,CREATININE,2020-01-02,4
            a,3,CREATININE,2020-01-21,4.1""",
    )
    run = Study(data, "task.outcome={codes: KIDNEY//failure}")
    assert run.labels.select("duration_days", "event").rows() == [(16, 1), (9, 1)]
    assert "KIDNEY//failure" not in run.tokens["code"]


@pytest.mark.parametrize(("others", "is_measured"), [(COMPETING, True), (CENSORED, False)])
def test_those_who_left_alive_are_controls_enough(others, is_measured):
    outcomes = Outcomes(np.full(40, 3.0), np.array([OCCURRED, others] * 20), horizon_days=30)
    assert (shortfall(outcomes, np.arange(40)) is None) == is_measured
