"""Outcomes that the data holds, and that a careless reading would label as absent."""

import polars as pl
import pytest

from ehrpipe.config.code_sets import CodeSet
from ehrpipe.config.task import Outcome, Task
from ehrpipe.errors import UsageError
from ehrpipe.validation.task_codes import task_code_measures
from tests.engine import small_study

BLOCK = "source.events.events"
IN_STAY = "landmarks: {after_visit_start: [24h]}"
DEATH_IN_STAY = f"{IN_STAY}, outcome: {{event: death, until: discharge}}"
FLAG = "source.visits.died={died: 1}"
# Its times of day keep the columns from being read as dates.
OTHER = "b,w,2019-01-01 08:00,2019-01-01 09:00,0"


def stay(end, died=0, *more):
    return "\n".join(
        ["id,visit,start,end,died", f"a,v1,2020-01-01 08:00,{end},{died}", OTHER, *more]
    )


def dying(when):
    return f"id,birth,death\na,1950-01-01,{when}\nb,1950-01-01,2024-01-01 09:00"


@pytest.mark.parametrize(
    ("end", "died", "death", "fate"),
    [
        ("2020-01-05 00:00", 1, "2020-01-05 20:00", (3.5, 1)),
        ("2020-01-05 00:00", 0, "2020-01-05 20:00", (3.5, 1)),
        ("2020-01-05 08:00", 1, "2020-01-05 20:00", (3.5, 1)),
        ("2020-01-05 08:00", 0, "2020-01-05 08:30", (3.02, 1)),
        ("2020-01-05 20:00", 1, "2020-01-06", (3.5, 1)),
        ("2020-01-05 20:00", 1, "2020-03-01", (3.5, 1)),
        ("", 1, "2020-01-05 20:00", (3.5, 1)),
        ("2020-01-05 08:00", 0, "2020-01-05 20:00", (3, 2)),
        ("2020-01-05 20:00", 0, "2020-01-06", (3.5, 2)),
    ],
)
def test_a_fatal_stay_is_fatal_whatever_the_two_clocks_say(tmp_path, end, died, death, fate):
    study = small_study(
        tmp_path, DEATH_IN_STAY, FLAG, subjects=dying(death), visits=stay(end, died)
    )
    assert study.fates() == [fate]


@pytest.mark.parametrize("other", ["2015-01-01 08:00,", "2020-01-05 08:00,2020-01-05 21:00"])
def test_an_unclosed_or_overlapping_stay_is_no_return(tmp_path, other):
    visits = stay("2020-01-05 20:00", 1, f"a,v2,{other},0")
    study = small_study(tmp_path, DEATH_IN_STAY, FLAG, subjects=dying("2020-01-08"), visits=visits)
    assert study.fates() == [(3.5, 1)]


def test_a_fatal_stay_gives_no_landmark_at_its_end_unless_the_subject_came_back(tmp_path):
    def landmarks(*later):
        visits = stay("2020-01-05 20:00", 1, *later)
        study = small_study(
            tmp_path, "outcome: death", FLAG, subjects=dying("2020-03-01"), visits=visits
        )
        return [time for time in study.times if time.startswith("a")]

    assert landmarks() == []
    assert landmarks("a,v2,2020-02-01 08:00,2020-02-02 08:00,0") == [
        "a 01-05 20:00",
        "a 02-02 08:00",
    ]


@pytest.mark.parametrize("until", ["", ", until: discharge"])
@pytest.mark.parametrize(
    ("end", "time"),
    [
        ("2020-01-05 23:30", ""),
        ("2020-01-07 10:00", ""),
        ("2020-01-06 01:00", "2020-01-06 01:00"),
        ("", ""),
        ("2020-01-05 00:00", "2020-01-05 20:00"),
    ],
)
def test_the_codes_of_a_fatal_stay_are_known_by_the_death(tmp_path, end, time, until):
    study = small_study(
        tmp_path,
        f"{IN_STAY}, outcome: {{codes: X{until}}}",
        FLAG,
        subjects=dying("2020-01-05 20:00"),
        visits=stay(end, 1),
        events=f"id,visit,code,time\na,v1,X,{time}",
    )
    assert study.fates() == [(3.5, 1)]


@pytest.mark.parametrize("roll_up", ["prefix_length: 3", "prefix_length: 3, input: false"])
@pytest.mark.parametrize(
    ("codes", "event"),
    [
        ("codes: I110", 1),
        ("prefixes: I110", 1),
        ("codes: I119", 1),
        ("codes: I11", 1),
        ("codes: I111", 0),
    ],
)
def test_rolling_codes_up_changes_no_label(tmp_path, roll_up, codes, event):
    events = "id,code,time\na,I119,2020-01-15\na,I110,2020-01-15"
    study = small_study(tmp_path, f"outcome: {{{codes}}}", f"{BLOCK}={{{roll_up}}}", events=events)
    assert study.fates() == [(10, 1) if event else (30, 0)]


def test_a_rolled_up_trait_still_decides_eligibility(tmp_path):
    study = small_study(
        tmp_path,
        "outcome: death, eligibility: {with_codes: I110}",
        f"{BLOCK}={{prefix_length: 3, untimed_is_static: true}}",
        events="id,code\na,I119\na,I110",
    )
    assert len(study.times) == 1


@pytest.mark.parametrize(
    ("test", "cell", "event"),
    [
        *[("above: 4", cell, 1) for cell in ("5.1", "4,6", ">15", ">4", "4.5 H")],
        *[("above: 4", cell, 0) for cell in ("4", "<15", ">2", "haemolysed", "")],
        *[("below: 0.3", cell, 1) for cell in ("0.2", "<0.3", "<0,1")],
        *[("below: 0.3", cell, 0) for cell in ("0.3", "<0.5", ">0.1")],
        ("above: 4, below: 6", "5", 1),
        ("above: 4, below: 6", "7", 0),
        ("above: 4, unit: mg/dL", "5 MG/DL", 1),
        ("above: 4, unit: mg/dL", "90 umol/L", 0),
    ],
)
def test_a_limit_reads_values_as_the_tokens_do(tmp_path, test, cell, event):
    events = f"id;code;time;value\na;K;2020-01-15;{cell}"
    study = small_study(tmp_path, f"outcome: {{codes: K, {test}}}", events=events)
    assert study.fates() == [(10, 1) if event else (30, 0)]


def test_a_limit_serves_in_eligibility_and_landmarks_too(tmp_path):
    events = "id,code,time,value\na,K,2020-01-02,3\na,K,2020-01-15,>9"
    first = small_study(
        tmp_path, "outcome: death, landmarks: {first: {codes: K, above: 4}}", events=events
    )
    assert first.times == ["a 01-15 23:59"]
    eligible = "outcome: death, eligibility: {with_codes: {codes: K, above: 4}}"
    assert small_study(tmp_path, eligible, events=events).times == []


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ("{event: death, above: 4}", "name the codes whose values are tested"),
        ("{codes: K, above: 6, below: 3}", "join them with `any`"),
        ("{codes: K, unit: g}", "applies only with `above`, `below`"),
    ],
)
def test_a_limit_that_can_mean_nothing_is_refused(tmp_path, outcome, message):
    with pytest.raises(UsageError, match=message):
        small_study(tmp_path, f"outcome: {outcome}")


def measured(wanted, codes, units=(None,), *, scoring=False):
    rows = pl.DataFrame(
        [(code, unit, 1.0) for code in codes for unit in units],
        {"code": pl.String, "unit": pl.String, "value": pl.Float32},
        orient="row",
    )
    task = Task("study", Outcome(**wanted))
    found = task_code_measures(task, [rows.lazy()], scoring=scoring, trained=scoring)
    return {m.name: m.failed for m in found if m.failed and not m.advisory}


ABSENT, NEAR = {"listed_codes_found": 1}, {"code_near_misses": 1}


@pytest.mark.parametrize(
    ("wanted", "codes", "found"),
    [
        ({"codes": ("DX//I619",)}, ["DX//I619", "DX//I6190"], {}),
        ({"codes": ("DX//I619",)}, ["DX//I639"], ABSENT),
        ({"codes": ("DX//I619",)}, [], ABSENT),
        ({"codes": ("DX//I61.9",)}, ["DX//I619"], ABSENT | NEAR),
        ({"codes": ("DX//i619",)}, ["DX//I619"], ABSENT | NEAR),
        ({"codes": ("DX//I61",)}, ["DX//I619"], ABSENT | NEAR),
        ({"codes": ("I619",)}, ["DX//I619"], ABSENT | NEAR),
        ({"codes": ("LAB//k//Q5",)}, ["LAB//k"], ABSENT | NEAR),
        ({"codes": ("DX//I619",)}, ["DX//I619", "DX//I61.9"], NEAR),
        ({"codes": ("DX//I61", "DX//I619")}, ["DX//I619"], ABSENT),
        ({"prefixes": ("DX//I61.",)}, ["DX//I619"], ABSENT | NEAR),
        ({"prefixes": ("DX//I61",)}, ["DX//I619", "DX//I62"], {}),
    ],
)
def test_a_code_that_just_misses_fails_training_and_never_scoring(wanted, codes, found):
    assert measured(wanted, codes) == found
    assert "code_near_misses" not in measured(wanted, codes, scoring=True)


def test_a_limit_on_results_in_two_units_must_name_its_own():
    limit = {"codes": ("K",), "above": 4}
    assert measured(limit, ["K"], ["mg/dL", "MG/DL", None]) == {}
    assert measured(limit, ["K"], ["mg/dL", "umol/L"]) == {"limit_has_one_unit": 1}
    assert measured(limit | {"unit": "mg/dL"}, ["K"], ["mg/dL", "umol/L"]) == {}


def test_a_task_composes_its_accents_as_the_tables_do():
    assert CodeSet(("Ane\u0301mie",)).codes == ("An\u00e9mie",)
