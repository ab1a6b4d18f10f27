"""Births from ages, and deaths that come without a day."""

import polars as pl
import pytest

from tests.deliveries import MAPPING, deliver
from tests.engine import ingested

BY_AGE = MAPPING.replace("birth: birth", "birth: {year: year, age: age}")
BY_MONTH = "source.subjects.death={column: death, time_format: '%Y%m'}"
FEBRUARY_STAY = "id,visit,start,end,died\na,v1,2021-02-14,2021-02-18,"


@pytest.fixture
def result(tmp_path):
    return lambda *overrides, **tables: ingested(deliver(tmp_path, **tables), *overrides)


def deaths(found):
    return found.frames["subjects"].select(pl.col("death").dt.strftime("%F")).to_series().to_list()


@pytest.mark.parametrize(
    ("statements", "age_in_2020"),
    [
        ("2020,> 89", [90]),
        ("2020,69 2021,71", [69]),
        ("2021,71 2020,69", [69]),
        ("2012,> 89 2020,> 89", [98]),
        ("2015,85+ 2020,85+", [90]),
        ("2015,88 2020,90", [93]),
        ("2020,69 2021,73", []),
        ("2020,60 2021,> 89", []),
    ],
)
def test_ages_that_fit_one_birth_agree_and_the_earliest_decides(result, statements, age_in_2020):
    rows = "".join(f"\na,{statement}," for statement in statements.replace(" 2", "|2").split("|"))
    found = result(mapping=BY_AGE, subjects=f"id,year,age,death{rows}")
    assert found.frames["visits"]["age_years"].to_list() == age_in_2020


def test_a_death_known_by_month_follows_that_months_stays(result):
    found = result(BY_MONTH, subjects="id,birth,death\na,1940-01-01,202102", visits=FEBRUARY_STAY)
    assert (deaths(found), len(found.frames["stays"])) == (["2021-02-28"], 1)
    assert found.facts.counts["doubts"]["vague_deaths"] == 1


def test_a_death_known_by_month_agrees_with_a_day_in_that_month(result):
    found = result(
        BY_MONTH,
        "source.deaths={file: deaths, time: at}",
        subjects="id,birth,death\na,1940-01-01,202102\nb,1940-01-01,202102",
        deaths="id,at\na,2021-02-18\nb,2021-03-01",
    )
    assert deaths(found) == ["2021-02-18"]
    assert found.facts.counts["ledger"]["subjects"]["set_aside"] == {"conflicting_rows": 1}


@pytest.mark.parametrize("end", ["seen", "2021-02-20"])
def test_a_death_known_by_month_is_not_put_after_the_end_of_follow_up(result, end):
    found = result(
        BY_MONTH,
        f"source.follow_up_ends={end}",
        subjects="id,birth,death,seen\na,1940-01-01,202102,2021-02-20",
    )
    assert deaths(found) == ["2021-02-20"]


@pytest.mark.parametrize(
    ("dated", "death", "counted"),
    [
        ("", "2021-02-18", "undated_death_flags"),
        ("2021-02-19", "2021-02-19", None),
        ("2022-01-01", "2022-01-01", "early_death_flags"),
    ],
)
def test_a_fatal_stay_ends_in_death_unless_a_date_is_given(result, dated, death, counted):
    found = result(
        "source.visits.died={died: 1}",
        subjects=f"id,birth,death\na,1940-01-01,{dated}",
        visits=f"{FEBRUARY_STAY}1",
    )
    assert deaths(found) == [death]
    doubts = [
        name
        for name in ("undated_death_flags", "early_death_flags")
        if found.facts.counts["doubts"][name]
    ]
    assert doubts == [counted] * bool(counted)


def test_a_subject_flagged_dead_with_no_date_is_a_lost_death_and_no_survivor(result):
    found = result(
        "source.subjects.died={status: dead}",
        subjects="id,birth,death,status\na,1940-01-01,,dead\nb,1940-01-01,2021-01-01,dead",
    )
    assert found.frames["subjects"]["subject_id"].to_list() == ["b"]
    assert (found.facts.counts["deaths_recorded"], found.facts.counts["deaths"]) == (2, 1)
