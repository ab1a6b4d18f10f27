"""No spelling of a time makes it earlier than it was, or moves it to another day."""

from datetime import UTC, datetime

import polars as pl
import pytest

from ehrpipe.errors import UsageError
from tests.deliveries import deliver, validate, visit_codes
from tests.engine import named_reasons, read_table
from tests.sources.saving import parquet

EVENING = datetime(2023, 3, 5, 23)


def at(*cells):
    return "id,code,time\n" + "".join(f'a,X,"{cell}"\n' for cell in cells)


@pytest.fixture
def subjects(plan_with):
    def read(content, *overrides):
        return read_table(plan_with(content, *overrides, table="subjects"), "subjects")[0]

    return read


@pytest.mark.parametrize(
    ("clock", "cell"),
    [("%k:%M", "23:00"), ("%r", "11:00:00 PM"), ("%l:%M %p", "11:00 PM"), ("%_H:%M", "23:00")],
)
def test_every_format_with_an_hour_keeps_it(events, clock, cell):
    rows = events(at(f"2023-03-05 {cell}"), f"source.time_format=%Y-%m-%d {clock}")
    assert rows.select("time", "time_is_date").row(0) == (EVENING, False)


@pytest.mark.parametrize("neighbour", ["2023-03-05 10:00:00", "2023-02-30 10:00:00"])
@pytest.mark.parametrize("cell", ["2023-03-05 23:00:00", "2023-03-05T23:00:00"])
def test_an_iso_time_is_the_same_beside_a_sound_cell_and_an_unreadable_one(events, cell, neighbour):
    rows = events(at(cell, neighbour))
    assert rows.select("time", "time_is_date", "time_offset").row(0) == (EVENING, False, None)
    assert rows["time"].has_nulls() == ("02-30" in neighbour)


@pytest.mark.parametrize("neighbour", ["2023-03-05 10:00:00", "2023-02-30 10:00:00"])
@pytest.mark.parametrize("day", ["0000-01-01", "0000-01-01 00:00:00"])
def test_the_year_0_is_read_as_the_year_1_is(events, day, neighbour):
    zero, one = (events(at(cell, neighbour)) for cell in (day, day.replace("0000", "0001")))
    assert zero.drop("time").equals(one.drop("time"))


@pytest.mark.parametrize("text", ["%Y-%m-%d %I:%M", "%Y-%m-%d %H", "%Y-%M-%d"])
def test_a_format_with_half_a_clock_is_refused(events, text):
    with pytest.raises(UsageError, match="time_format"):
        events(at("2023-03-05 11:00"), f"source.time_format={text}")


EAST = pl.Series([datetime(2023, 3, 6, 4, tzinfo=UTC)]).dt.convert_time_zone("America/New_York")


@pytest.mark.parametrize(
    ("content", "overrides"),
    [
        (at("2023-03-05T23:00:00-05:00"), ()),
        (at("3/5/2023 11:00 PM -0500", "3/13/2023"), ()),
        (at("20230305230000-0500"), ()),
        (at("05.03.2023 23:00-0500"), ("source.time_format=%d.%m.%Y %H:%M%z",)),
        ({"events.parquet": parquet(pl.DataFrame({"id": "a", "code": "X", "time": EAST}))}, ()),
    ],
)
def test_a_time_stays_on_its_own_clock_unless_a_zone_is_stated(events, content, overrides):
    assert events(content, *overrides).select("time", "time_offset").row(0) == (EVENING, -300)
    in_berlin = events(content, *overrides, "source.time_zone=Europe/Berlin")
    assert in_berlin["time"][0] == datetime(2023, 3, 6, 5)


def test_a_zone_moves_neither_dates_nor_times_without_an_offset(events):
    rows = events(
        at("2023-03-05 23:00:00", "2023-03-05", "2023-03-05T00:00:00Z"),
        "source.time_zone=America/Chicago",
        "source.events.events.time={column: time, midnight_is_date: true}",
    )
    assert rows["time"].to_list() == [EVENING, datetime(2023, 3, 5), datetime(2023, 3, 5)]


@pytest.mark.slow
def test_times_on_different_clocks_are_ordered_as_they_happened(tmp_path):
    deliver(
        tmp_path,
        visits="id,visit,start,end\na,v1,2021-01-13T08:00:00Z,2021-01-13T20:00:00Z",
        events="""
        id,visit,code,time
        a,v1,BEFORE,2021-01-14T04:00:00+09:00
        a,v1,AFTER,2021-01-13T13:00:00-08:00
        """,
    )
    assert visit_codes(validate(tmp_path, tmp_path / "out")) == [["BEFORE"], ["AFTER"]]


def test_a_datetime_that_contradicts_its_date_is_counted_and_never_known_earlier(plan_with):
    content = (
        "id,code,seen_datetime,seen_date\n"
        "a,X,1970-01-01 09:30:00,2022-06-01\n"
        "a,X,2022-06-02 09:30:00,2022-06-01\n"
        "a,X,2022-06-01 09:30:00,2022-06-01\n"
    )
    plan = plan_with(content, "source.events.events.time=[seen_datetime, seen_date]")
    rows, reading = read_table(plan, "events")
    assert rows["time"].dt.strftime("%F %R").to_list() == [
        "2022-06-01 00:00",
        "2022-06-02 09:30",
        "2022-06-01 09:30",
    ]
    assert (reading.counts["contradicted_times"], reading.counts["twin_times"]) == (2, 3)


def test_a_datetime_in_utc_agrees_with_its_local_date_once_the_zone_is_stated(plan_with):
    plan = plan_with(
        "id,code,seen_datetime,seen_date\na,X,2023-03-06T04:00:00Z,2023-03-05\n",
        "source.events.events.time=[seen_datetime, seen_date]",
        "source.time_zone=America/New_York",
    )
    rows, reading = read_table(plan, "events")
    assert (rows["time"].item(), reading.counts["contradicted_times"]) == (EVENING, 0)


def test_a_birth_with_a_two_digit_year_is_not_in_the_future(subjects):
    content = "id,birth,death\na,15-MAR-68,20-MAR-21\nb,25-JAN-80,\n"
    rows = subjects(content, "source.time_format=%d-%b-%y")
    assert rows["birth"].dt.year().to_list() == [1968, 1980]
    assert rows["death"][0] == datetime(2021, 3, 20)


def test_a_year_that_could_be_of_either_century_needs_century_from(subjects, events):
    content, spelling = "id,birth,death\na,15-MAR-15,\n", "source.time_format=%d-%b-%y"
    with pytest.raises(UsageError, match="century_from"):
        subjects(content, spelling)
    with pytest.raises(UsageError, match="century_from"):
        events(at("15-MAR-68"), spelling)
    assert subjects(content, spelling, "source.century_from=1910")["birth"].item().year == 1915


def test_a_format_for_four_digits_does_not_read_two_as_the_first_century(events):
    rows = events(at("13/01/2021", "13/01/21"), "source.time_format=%d/%m/%Y")
    assert named_reasons(rows) == [None, "unreadable_time"]


@pytest.mark.parametrize(
    ("cell", "death", "last_day", "span"),
    [
        ("202002", '{column: death, time_format: "%Y%m"}', (2020, 2, 29), 28),
        ("2/2020", '{column: death, time_format: "%m/%Y"}', (2020, 2, 29), 28),
        ("2020-02", "death", (2020, 2, 29), 28),
        ("02/2020", "death", (2020, 2, 29), 28),
        ("2020", "{year: death}", (2020, 12, 31), 365),
    ],
)
def test_a_death_known_by_month_or_year_is_at_its_close(subjects, cell, death, last_day, span):
    rows = subjects(f"id,birth,death\na,1950,{cell}\n", f"source.subjects.death={death}")
    assert rows.select("death", "death_span_days").row(0) == (datetime(*last_day), span)


@pytest.mark.parametrize("cell", [".", "0000-00-00", "0000-00-00 00:00:00", "0001-01-01"])
def test_the_usual_ways_to_write_no_death_mean_none(subjects, cell):
    rows = subjects(f"id,birth,death\na,1950.0,{cell}\n")
    assert rows.select("death_given", "reason").row(0) == (False, None)


@pytest.mark.parametrize("age", ["> 89", ">89", ">= 90", "90+", "90.5"])
def test_a_top_coded_age_is_the_lowest_that_it_can_mean(subjects, age):
    content = f"id,year,age,death\na,2020,{age},\n"
    rows = subjects(content, "source.subjects.birth={year: year, age: age}")
    assert rows.select("birth", "birth_age").row(0) == (datetime(1930, 1, 1), 90)


def test_an_age_below_one_is_zero(subjects):
    rows = subjects(
        "id,year,age,death\na,2020,<1,\n", "source.subjects.birth={year: year, age: age}"
    )
    assert rows["birth"].to_list() == [datetime(2020, 1, 1)]
