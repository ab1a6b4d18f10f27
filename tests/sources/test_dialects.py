"""A column has one spelling in all its files, and a cell means the same whatever its type."""

from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest

from ehrpipe.errors import UsageError
from ehrpipe.sources import reading as row_reader
from tests.engine import named_reasons, read_table
from tests.sources.saving import parquet

BLOCK = "source.events.events"


def column(name, *cells):
    return f"id,code,{name}\n" + "".join(f'a,X,"{cell}"\n' for cell in cells)


def codes(*cells):
    return "id,code\n" + "".join(f"a,{cell}\n" for cell in cells)


def typed(**columns):
    return {"events.parquet": parquet(pl.DataFrame({"id": "a", "code": "X"} | columns))}


@pytest.mark.parametrize("doubtful", ["events/1.csv", "events/3.csv"])
def test_a_column_is_settled_over_all_its_files_in_any_order(plan_with, monkeypatch, doubtful):
    monkeypatch.setattr(row_reader, "ROWS_PER_BLOCK", 2)
    files = {
        doubtful: "id,code,time,value\na,12.0,01/02/2020,1.250\n",
        "events/2.csv": 'id,code,time,value\na,320128.0,01/13/2020,"80,5"\n',
    }
    rows, reading = read_table(plan_with(files), "events")
    assert rows.select("code", "time", "value").sort("code").rows() == [
        ("12", datetime(2020, 1, 2), 1250),
        ("320128", datetime(2020, 1, 13), 80.5),
    ]
    assert reading.rows == 2
    assert reading.dialects == {
        "code": {"whole_numbers": "floats"},
        "time": {"day_order": "month_first"},
        "value": {"decimal": "comma"},
    }


def test_a_models_dialects_decide_what_a_delivery_leaves_open(plan_with):
    def scored(content):
        plan = plan_with(content)
        stored = {"time": {"day_order": "month_first"}, "value": {"decimal": "comma"}}
        plan.binding.tables["events"] = replace(plan.binding.tables["events"], dialects=stored)
        return read_table(plan, "events")[0]

    assert scored(column("value", "1.250"))["value"].item() == 1250
    assert scored(column("time", "01/02/2020"))["time"].item() == datetime(2020, 1, 2)
    another_site = column("time", "01/02/2020", "13/02/2020", "14/02/2020")
    assert scored(another_site)["time"][0] == datetime(2020, 2, 1)
    with pytest.raises(UsageError, match="training data disagree"):
        scored(column("time", "01/02/2020", "01/03/2020", "13/02/2020"))


def test_cells_that_another_column_outranks_still_settle_their_own(events):
    content = 'id,code,number,text\na,X,4.2,4.2\na,X,,">1,000"\n'
    rows = events(content, f"{BLOCK}.value=[number, text]")
    assert rows.select("value", "value_bound").row(1) == (1000, 1)


def test_a_point_before_three_digits_is_in_doubt_only_between_semicolons(events):
    assert events(column("value", "1.250"))["value"].item() == 1.25
    with pytest.raises(UsageError, match=r"source\.decimal"):
        events("id;code;value\na;X;1.250\n")


@pytest.mark.parametrize(
    ("cell", "result"),
    [
        (">50", (50, 1, None)),
        ("<= 0,5", (0.5, -1, None)),
        ("\u22651 200", (1200, 1, None)),
        ("\u22122", (-2, None, None)),
        ("\uff11\uff13", (13, None, None)),
        ("1e3", (1000, None, None)),
        ("Not  Detected", (None, None, "not detected")),
        ("2+", (None, None, "2+")),
        ("<LOD", (None, None, "<lod")),
        ("1,2,3", (None, None, None)),
        ("inf", (None, None, None)),
        ("word " * 20, (None, None, None)),
    ],
)
def test_a_result_is_a_number_a_bound_or_a_category(events, cell, result):
    rows = events(column("value", cell, "7"))
    assert rows.select("value", "value_bound", "value_text").rows() == [result, (7, None, None)]


def test_bounds_and_categories_may_stand_in_columns_of_their_own(events):
    rows = events(
        "id,code,value,sign,answer\na,X,6,4172704.0,\na,X,,,9191.0\na,X,,,0\na,X,2,,9191.0\n",
        f"{BLOCK}={{operator: {{column: sign, above: 4172704}}, category: answer, unmapped: 0}}",
    )
    assert rows.select("value", "value_bound", "value_text").rows() == [
        (6, 1, None),
        (None, None, "9191"),
        (None, None, None),
        (2, None, None),
    ]


def test_text_counts_as_unreadable_only_where_a_number_was_meant(plan_with):
    content = "id,code,value\na,K,4\na,K,5\na,K,hemolysed\na,HIV,positive\na,BP,120/80\n"
    assert read_table(plan_with(content), "events")[1].counts["unreadable_values"] == 2


@pytest.mark.parametrize("encoding", ["cp1250", "cp1251"])
def test_codes_in_an_unknown_encoding_are_refused_until_it_is_stated(events, encoding):
    written = [(byte + b"01").decode(encoding) for byte in (b"\x8d", b"\x8f")]
    content = codes(*written).encode(encoding)
    with pytest.raises(UsageError, match=r'column "code".*source\.encoding'):
        events(content)
    with pytest.raises(UsageError, match="its encoding is not utf-8"):
        events(content, "source.encoding=utf-8")
    for saved in (content, codes(*written).encode(), codes(*written).encode("utf-16")):
        assert events(saved, f"source.encoding={encoding}")["code"].to_list() == written


def test_windows_1252_is_noted_where_it_was_assumed(plan_with):
    content = codes("Süd", "Süd").encode("cp1252")
    rows, reading = read_table(plan_with(content), "events")
    assert rows["code"].to_list() == ["Süd", "Süd"]
    assert reading.dialects == {"code": {"encoding": "cp1252"}}


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["320128.0", "12.0"], ["320128", "12"]),
        (["320128.000000", "12.000000"], ["320128", "12"]),
        (["250.0", "428.0"], ["250.0", "428.0"]),
        (["250.00", "1234.0"], ["250.00", "1234.0"]),
        (["1234.0", "401.9"], ["1234.0", "401.9"]),
    ],
)
def test_a_code_loses_its_point_zero_only_in_a_column_of_floats(events, written, read):
    assert events(codes(*written))["code"].to_list() == read


def test_ids_and_dates_that_passed_through_floats_are_mended(events):
    rows = events("id,visit,code,time\n1.0,11.0,X,20200315.0\n007.0,1.1,X,\n2.00,1.000,X,\n")
    assert rows.select("subject_id", "visit_id", "time").rows() == [
        ("1", "11", datetime(2020, 3, 15)),
        ("007.0", "1.1", None),
        ("2", "1.000", None),
    ]


@pytest.mark.parametrize(
    "content",
    [
        codes("1.09E+15"),
        codes("1.09e15"),
        codes("9007199254740992.0"),
        typed(code=[2.0**60]),
        typed(id=[2.0**53]),
        typed(visit=pl.Series([20_000_001], dtype=pl.Float32)),
    ],
)
def test_an_id_or_code_that_lost_digits_is_set_aside(events, content):
    assert named_reasons(events(content, f"{BLOCK}.strip_dots=true")) == ["damaged_id"]


def test_wide_decimals_and_fixed_offsets_are_read_from_parquet(events):
    table = pa.table(
        {
            "id": pa.array([Decimal(120)], pa.decimal256(76, 38)),
            "code": pa.array([Decimal(0)], pa.decimal256(76, 38)),
            "time": pa.array([0], pa.timestamp("us", "+05:30")),
        }
    )
    rows = events({"events.parquet": parquet(table)})
    assert rows.select("subject_id", "code", "time").row(0) == (
        "120",
        "0",
        datetime(1970, 1, 1, 5, 30),
    )


@pytest.mark.parametrize(
    ("value", "cells"),
    [
        ("True", [True, False]),
        ("1", [True, False]),
        ("Y", [True, False]),
        ("true", ["TRUE", "FALSE"]),
        ("true", [1, 0]),
        ("1", ["1.0", "10.0"]),
        ("1.0", [1, 0]),
        ("1.50", [1.5, 1.0]),
        ("1900-01-01", [datetime(1900, 1, 1), datetime(1900, 1, 1, 5)]),
        ("1900-01-01 00:00:00", [date(1900, 1, 1), date(2020, 1, 1)]),
    ],
)
def test_a_filter_acts_on_a_typed_column_as_on_text(events, value, cells):
    rows = events(typed(deleted=cells), f"{BLOCK}.where.deleted.not={value}")
    assert named_reasons(rows) == ["filtered", None]


def test_a_filter_tells_codes_apart_to_the_letter_and_counts_near_misses(plan_with):
    plan = plan_with(codes("250", "250.0", "i10"), f"{BLOCK}.where.code.not=[250, I10]")
    rows, reading = read_table(plan, "events")
    assert named_reasons(rows) == ["filtered", None, None]
    assert reading.counts["filter_near_misses"] == 1


@pytest.mark.parametrize(
    "content",
    [
        "id,code,time,value\na,X,1900-01-01 00:00:00,-999.0\n",
        typed(time=[date(1900, 1, 1)], value=[-999.0]),
        typed(time=[datetime(1900, 1, 1)], value=[-999]),
    ],
)
def test_a_placeholder_acts_on_a_typed_column_as_on_text(events, content):
    rows = events(content, "source.missing_values=[1900-01-01, -999]")
    assert rows.select("time", "value", "reason").row(0) == (None, None, None)


@pytest.mark.parametrize(
    ("cells", "coding", "sexes", "unclear"),
    [
        ("Female m unknown", "sex", ["F", "M", None], 0),
        ("8532.0 8507.0 0", "sex", ["F", "M", None], 0),
        ("0 1 0", "sex", [None, "M", None], 2),
        ("0 1.0 2", "{column: sex, female: 1, male: 0}", ["M", "F", None], 1),
        ("M H", "{column: sex, female: m, male: h}", ["F", "M"], 0),
    ],
)
def test_sex_is_read_from_any_coding_and_the_rest_is_counted(
    plan_with, cells, coding, sexes, unclear
):
    content = "id,birth,death,sex\n" + "".join(f"a,1950,,{cell}\n" for cell in cells.split())
    plan = plan_with(content, f"source.subjects.sex={coding}", table="subjects")
    rows, reading = read_table(plan, "subjects")
    assert (rows["sex"].to_list(), reading.counts["unclear_sex"]) == (sexes, unclear)
