"""Cells that can be read in a way that loses a result, a death or a sex."""

from dataclasses import replace
from datetime import datetime

import polars as pl
import pytest

from ehrpipe.sources.reading import read_rows as type_rows
from ehrpipe.validation.row_checks import reading_measures
from tests.deliveries import MAPPING, deliver
from tests.engine import chain, named_reasons, planned, read_rows, read_table

BLOCK = "source.events.events"


@pytest.fixture
def plan_with(tmp_path):
    return lambda *overrides, **tables: planned(deliver(tmp_path, **tables), *overrides)


def table(header, *rows):
    return "\n".join([header, *(f"a,{row}" for row in rows)])


RESULTS = {
    "7.5 g/dL": (7.5, None, None, "g/dL"),
    "7.5g/dL": (7.5, None, None, "g/dL"),
    "6.9 H": (6.9, None, None, None),
    "6.9H": (6.9, None, None, None),
    "6.9 (L)": (6.9, None, None, None),
    "6.9*": (6.9, None, None, None),
    "6.9 mmol/L HH": (6.9, None, None, "mmol/L"),
    "6.9 H mmol/L": (6.9, None, None, "mmol/L"),
    ">15 mg/dL": (15, 1, None, "mg/dL"),
    "12%": (12, None, None, "%"),
    "1 200 U/L": (1200, None, None, "U/L"),
    "4.5 x10^9/L": (4.5, None, None, "x10^9/L"),
    "60 mL/min/1.73m2": (60, None, None, "mL/min/1.73m2"),
    "80kg": (80, None, None, "kg"),
    "3 weeks": (3, None, None, "weeks"),
    "5.1 slightly haemolysed": (5.1, None, None, None),
    "5.1 crit": (5.1, None, None, None),
    "H 5.1": (5.1, None, None, None),
    "5.1mmol": (5.1, None, None, "mmol"),
    "5.1 L/min": (5.1, None, None, "L/min"),
    "7.5 g/dL*": (7.5, None, None, "g/dL"),
    "5.1 mg/dL (0.6-1.2)": (5.1, None, None, "mg/dL"),
    ">60 mL/min/1.73 m\u00b2": (60, 1, None, "mL/min/1.73 m2"),
    "120 mm Hg": (120, None, None, "mm Hg"),
    "36.6C": (36.6, None, None, "C"),
    "3C": (None, None, "3c", None),
    "(0.5)": (None, None, None, None),
    "0.5-": (None, None, None, None),
    "#DIV/0!": (None, None, None, None),
    "3rd": (None, None, "3rd", None),
    "2b": (None, None, "2b", None),
    "3a": (None, None, "3a", None),
    "2+": (None, None, "2+", None),
    "0-2": (None, None, "0-2", None),
    "1:80": (None, None, "1:80", None),
    "2 to 5": (None, None, "2 to 5", None),
}


def test_a_number_stays_one_with_a_unit_or_a_flag_after_it(plan_with):
    rows = read_rows(
        plan_with(events=table("id,code,value", *(f"X,{c}" for c in RESULTS))), "events"
    )
    found = rows.select(pl.col("value").cast(float).round(3), "value_bound", "value_text", "unit")
    assert dict(zip(RESULTS, found.rows(), strict=True)) == RESULTS


def test_a_decimal_comma_may_have_a_unit_after_it_and_the_column_of_units_wins(plan_with):
    plan = plan_with(events="id;code;value;unit\na;X;4,5 mmol/l;\na;X;4,5 mg;g")
    assert read_rows(plan, "events")["value", "unit"].rows() == [(4.5, "mmol/l"), (4.5, "g")]


@pytest.mark.parametrize(
    ("settings", "row", "code"),
    [
        ((), "NA,140,", "NA"),
        ((), "NA,,", None),
        ((), "NA,NA,", None),
        ((f"{BLOCK}.code=[code, local]",), "NA,140,K", "K"),
        ((f"{BLOCK}.code=LAB//sodium", f"{BLOCK}.where.code=NA"), "NA,140,", "LAB//sodium"),
        ((f"{BLOCK}.code={{code}}//{{local}}", f"{BLOCK}.unit=local"), "NA,140,mM", "NA//mM"),
        (("source.missing_values=[NA]",), "NA,140,", None),
    ],
)
def test_na_beside_a_result_is_sodium(plan_with, settings, row, code):
    rows = read_rows(plan_with(*settings, events=table("id,code,value,local", row)), "events")
    assert (rows["code"].item(), named_reasons(rows)) == (code, [None if code else "missing_code"])


def test_a_query_sees_sodium_and_still_takes_na_for_no_number(tmp_path):
    data = deliver(tmp_path, events=table("id,code,value", "NA,140", "K,NA"))
    query = "SELECT id, code, value::DOUBLE AS value, DATE '2020-01-02' AS time FROM events"
    events = chain(data, f"{BLOCK}.query={query}").ingested.frames["events"]
    assert events["code", "value"].rows() == [("K", None), ("NA", 140)]


def test_an_accent_gives_one_code_however_it_is_composed(plan_with):
    plan = plan_with(events=table("id,code", "An\u00e9mie", "Ane\u0301mie"))
    assert read_rows(plan, "events")["code"].to_list() == ["An\u00e9mie"] * 2


def test_flags_and_filters_ignore_letter_case(plan_with):
    plan = plan_with(
        "source.visits.died={how: Expired}",
        "source.visits.where={state: {not_prefix: cancel}}",
        visits=table(
            "id,start,end,how,state",
            *(
                f"2020-01-01,2020-01-02,{cells}"
                for cells in ("EXPIRED,", "expired,Cancelled", "Home,")
            ),
        ),
    )
    rows = read_rows(plan, "visits")
    assert rows["died"].to_list() == [True, True, False]
    assert named_reasons(rows) == [None, "filtered", None]


@pytest.mark.parametrize(
    ("column", "cells", "sexes", "refused"),
    [
        ("female", "1 0", ["F", "M"], False),
        ("is_male", "TRUE false", ["M", "F"], False),
        ("female", "t f", ["F", "M"], False),
        ("female", "F M", ["F", "M"], False),
        ("sex", "1 0", ["M", None], True),
        ("sex", "M H", ["M", None], True),
        ("sex", "1 2 0", ["M", "F", None], False),
        ("sex", "M M unknown", ["M", "M", None], False),
    ],
)
def test_a_coding_of_sex_that_is_half_understood_is_refused(
    plan_with, column, cells, sexes, refused
):
    subjects = table(f"id,birth,death,{column}", *(f"1950-01-01,,{c}" for c in cells.split()))
    plan = plan_with(f"source.subjects.sex={column}", subjects=subjects)
    rows, found = read_table(plan, "subjects")
    measures = reading_measures(plan.binding.tables["subjects"], (), found.counts, found.dialects)
    unclear = next(measure for measure in measures if measure.kind == "unclear_sex")
    assert (rows["sex"].to_list(), bool(unclear.failed) and not unclear.advisory) == (
        sexes,
        refused,
    )


def test_unix_seconds_reach_back_before_1970(plan_with):
    plan = plan_with(
        "source.subjects.time_format=%s", subjects=table("id,birth,death", "-315619200,86400.5")
    )
    assert read_rows(plan, "subjects")["birth", "death"].rows() == [
        (datetime(1960, 1, 1), datetime(1970, 1, 2, 0, 0, 0, 500_000))
    ]


@pytest.mark.parametrize(
    ("cells", "birth"),
    [
        ("2020,,,2020-12-28 00:00:00", "2020-12-28"),
        ("2020,12,,2020-12-28 07:00:00", "2020-12-28"),
        ("2020,6,15,2020-01-01 00:00:00", "2020-06-15"),
        ("2020,,,1900-01-01 00:00:00", "2020-01-01"),
        ("2020,,,", "2020-01-01"),
        (",,,2020-12-28", "2020-12-28"),
    ],
)
def test_a_whole_birth_date_fills_in_the_parts_that_it_agrees_with(plan_with, cells, birth):
    plan = plan_with(
        "source.subjects.birth={year: y, month: m, day: d, column: born}",
        subjects=table("id,y,m,d,born,death", f"{cells},"),
    )
    assert read_rows(plan, "subjects")["birth"].dt.strftime("%F").item() == birth


@pytest.mark.parametrize(
    ("clocks", "stored", "are_dates"),
    [
        (["00:00:00"] * 2, None, [True] * 2),
        (["00:00:00Z"] * 2, None, [True] * 2),
        (["00:00:00", "09:30:00"], None, [False] * 2),
        (["00:00:00"] * 200 + ["09:30:00"], None, [True] * 200 + [False]),
        (["00:00:00", "09:30:00"], "date", [True, False]),
        (["00:00:00"], "time", [False]),
        (["00:00:00"] * 20, "time", [True] * 20),
    ],
)
def test_a_column_of_only_midnights_holds_dates(plan_with, clocks, stored, are_dates):
    events = table("id,code,time", *(f"X,2020-01-02T{clock}" for clock in clocks))
    plan = plan_with(
        f"{BLOCK}.code=DX//{{code}}", "source.time_zone=America/Chicago", events=events
    )
    dialects = {"time": {"midnight": stored}} if stored else {}
    passes = []
    type_rows(
        replace(plan.binding.tables["events"], dialects=dialects),
        lambda blocks: passes.append(pl.concat(blocks)),
    )
    assert passes[-1]["time_is_date"].to_list() == are_dates
    assert passes[-1]["time"].dt.day().unique().to_list() == [2]


def test_where_one_table_holds_all_events_each_family_of_codes_is_judged_alone(tmp_path):
    rows = {
        "PROCEDURE//ICD//9//3893,2020-01-02 00:00:00": True,
        "PROCEDURE//ICD//9//9604,2020-01-02 00:00:00": True,
        "PROCEDURE//START//224275,2020-01-02 09:00:00": False,
        "LAB//50912//mg/dL,2020-01-02 00:00:00": False,
        "LAB//50971//mEq/L,2020-01-02 07:00:00": False,
    }
    plan = planned(deliver(tmp_path, MAPPING, events=table("id,code,time", *rows)))
    typed, found = read_table(plan, "events")
    assert typed["time_is_date"].to_list() == list(rows.values())
    assert found.dialects["time|PROCEDURE//ICD/"] == {"midnight": "date"}


@pytest.mark.parametrize("template", ["{kind}:{code}", "EV//{kind}//{code}"])
def test_a_column_of_the_template_names_the_family_too(plan_with, template):
    events = table("id,kind,code,time", "PROC,1,2020-01-02 00:00", "LAB,2,2020-01-02 07:00")
    rows = read_rows(plan_with(f"{BLOCK}.code={template}", events=events), "events")
    assert rows["time_is_date"].to_list() == [True, False]


def test_a_flag_knows_every_spelling_of_yes(plan_with):
    cells = {"Y": True, "Yes": True, "true": True, "1": True, "N": False, "0": False, "": False}
    visits = table("id,start,end,died", *(f"2020-01-01,2020-01-02,{cell}" for cell in cells))
    rows = read_rows(plan_with("source.visits.died={died: Y}", visits=visits), "visits")
    assert rows["died"].to_list() == list(cells.values())
