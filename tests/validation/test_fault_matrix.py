"""Each kind of defect, planted in clean tables, is caught by its check with the exact count."""

import gzip
from datetime import date, timedelta

import polars as pl
import pytest

from ehrpipe import open_run
from ehrpipe.errors import DataError, EhrpipeError
from tests.deliveries import MAPPING, checks, deliver, raised, refused, validate

SUBJECTS = 240
STRICT = (
    MAPPING[: MAPPING.index("validation:")].replace('"time?"', "time").replace('"value?"', "value")
)


def clean_tables():
    """Two visits a subject, with a diagnosis and a lab each. One subject in four dies."""
    subjects, visits, events = [], [], []
    for n in range(SUBJECTS):
        start = date(2020, 1, 1) + timedelta(n * 37 % 300)
        death = str(start + timedelta(100)) if n % 4 == 0 else None
        subjects.append((f"s{n}", f"{1940 + n % 30}-03-04", death))
        for k in range(2):
            day, visit = start + timedelta(40 * k), f"v{n}-{k}"
            visits.append((f"s{n}", visit, str(day), str(day + timedelta(3))))
            events.append((f"s{n}", visit, f"DX{(n + k) % 7}", str(day), None, None))
            events.append((f"s{n}", visit, "K", str(day), str(3 + n % 19 / 10), "mmol/L"))
    columns = {
        "subjects": (subjects, "id birth death"),
        "visits": (visits, "id visit start end"),
        "events": (events, "id visit code time value unit"),
    }
    return {
        name: pl.DataFrame(rows, dict.fromkeys(names.split(), pl.String), orient="row")
        for name, (rows, names) in columns.items()
    }


def written(folder, tables):
    texts = {
        n: t if isinstance(t, bytes) else t.write_csv() for n, t in tables.items() if t is not None
    }
    deliver(folder, STRICT, **texts)
    for name in tables.keys() - texts.keys():
        (folder / f"{name}.csv").unlink()
    return folder


def cells(column, value, rows=(5, 9, 13)):
    """In `events` these rows are labs. In `subjects` and `visits` they are of three survivors."""
    chosen = pl.int_range(pl.len()).is_in(rows)
    value = value if isinstance(value, pl.Expr) else pl.lit(value, pl.String)
    return lambda t: t.with_columns(pl.when(chosen).then(value).otherwise(column).alias(column))


def added(*rows):
    return lambda t: pl.concat([t, pl.DataFrame(list(rows), t.schema, orient="row")])


DOOMED = pl.col("id").str.slice(1).cast(pl.Int32) % 4 == 0

FAULTS = [
    ("table_present:events", 1, "events", lambda t: None),
    ("file_readable:events", 1, "events", lambda t: gzip.compress(t.write_csv().encode())[:-99]),
    ("columns_present:events", 2, "events", lambda t: t.drop("code", "time")),
    ("table_has_rows:events", 1, "events", lambda t: t.clear()),
    ("table_has_rows:visits", 1, "visits", lambda t: t.clear()),
    (
        "malformed_row:events",
        2,
        "events",
        lambda t: t.write_csv().encode() + b"s1,x\ns1,a,b,c,d,e,f\n",
    ),
    ("unreadable_time:visits", 3, "visits", cells("end", "soon")),
    ("unreadable_values:events", 3, "events", cells("value", "high")),
    ("damaged_id:events", 3, "events", cells("id", "1.23E+17")),
    ("conflicting_rows:subjects", 2, "subjects", added(("s1", "1999-01-01", None))),
    ("conflicting_rows:visits", 2, "visits", added(("s1", "v1-0", "2021-01-01", "2021-01-02"))),
    ("duplicate:visits", 4, "visits", lambda t: pl.concat([t, t.head(4)])),
    ("shared_visit_ids", 1, "visits", added(("s1", "v2-0", "2021-01-01", "2021-01-02"))),
    ("unknown_subject:events", 3, "events", cells("id", "stranger")),
    ("unknown_visit:events", 1, "events", added(("s1", "none", "K", None, None, None))),
    ("dangling_links:events", 3, "events", cells("visit", "none")),
    ("other_subjects_visit:events", 3, "events", cells("visit", "v200-0")),
    ("faulty_rows:events", 20, "events", cells("code", None, range(20))),
    ("lost_deaths", 2, "subjects", cells("death", "unknown", (0, 4))),
    ("missing_id:subjects", 1, "subjects", added((None, "1950-01-01", None))),
    ("missing_time:subjects", 3, "subjects", cells("birth", None)),
    ("missing_code:events", 3, "events", cells("code", "NULL")),
    ("subject_set_aside:visits", 6, "subjects", cells("birth", "long ago")),
    ("visit_set_aside:events", 6, "visits", cells("start", "2030-01-01")),
    ("open_visit:visits", 30, "visits", cells("end", None, range(1, 61, 2))),
    ("subjects_without_visit", 1, "subjects", added(("new", "1950-01-01", None))),
    ("ends_before_start:visits", 3, "visits", cells("end", "2019-01-01")),
    ("before_birth:events", 3, "events", cells("time", "1800-01-01")),
    ("after_death:events", 2, "events", cells("time", "2024-01-01", (0, 1))),
    ("outside_visit:events", 3, "events", cells("time", "2019-06-01")),
    ("implausible_age", 6, "subjects", cells("birth", "1850-01-01")),
    ("implausible_values", 3, "events", cells("value", "999999")),
    ("mixed_units", 1, "events", cells("unit", "mg/dL")),
    ("deaths_after_follow_up", 3, "subjects", cells("death", "2030-01-01")),
    ("landmarks_without_follow_up", 1, "visits", added(("s1", "late", "2027-01-01", "2027-01-02"))),
    ("outcome_found", 1, "subjects", cells("death", None, range(SUBJECTS))),
    # Leaks: a code that only the doomed get, and history kept from further back for them alone.
    (
        "telling_code",
        1,
        "events",
        lambda t: pl.concat(
            [t, t.filter(DOOMED, code="K").with_columns(code=pl.lit("HOSPICE"), value=None)]
        ),
    ),
    (
        "telling_history",
        3,
        "events",
        lambda t: pl.concat(
            [t, t.filter(DOOMED, code="K").with_columns(visit=None, time=pl.lit("2001-01-01"))]
        ),
    ),
]


def test_clean_tables_raise_nothing(tmp_path):
    summary = validate(written(tmp_path / "data", clean_tables()), tmp_path / "out").summary
    assert raised(summary) == {}
    assert all(checks(summary)[name][0] == "pass" for name, *_ in FAULTS)


@pytest.mark.parametrize(("check", "count", "table", "plant"), FAULTS, ids=[f[0] for f in FAULTS])
@pytest.mark.slow
def test_a_planted_fault_is_caught_with_its_count(tmp_path, check, count, table, plant):
    tables = clean_tables()
    data = written(tmp_path / "data", tables | {table: plant(tables[table])})
    try:
        status = validate(data, tmp_path / "out", "execution.partitions=2").summary["status"]
    except EhrpipeError:
        status = "failed"
    summary = open_run(tmp_path / "out").summary
    assert raised(summary).get(check) == count
    assert summary["status"] == status


def test_one_run_reports_every_problem(tmp_path):
    tables = clean_tables()
    tables["events"] = tables["events"].drop("code")
    tables["visits"] = cells("end", "soon", range(9))(tables["visits"])
    with pytest.raises(EhrpipeError, match='has no column "code"'):
        validate(written(tmp_path / "data", tables), tmp_path / "out")
    found = checks(open_run(tmp_path / "out").summary)
    assert found["columns_present:events"][0] == found["faulty_rows:visits"][0] == "fail"


def test_meds_without_births_is_told_that_it_has_none(tmp_path):
    (tmp_path / "meds" / "data").mkdir(parents=True)
    events = pl.DataFrame({"subject_id": [1], "time": ["2020-01-01"], "code": ["DX//1"]})
    events.write_parquet(tmp_path / "meds" / "data" / "0.parquet")
    message = refused(tmp_path / "meds", tmp_path / "out", preset="meds")
    assert "no row passes source.subjects.where, which asks for MEDS_BIRTH" in message


def test_nothing_passes_on_zero_rows(tmp_path):
    summary = validate(deliver(tmp_path / "data"), tmp_path / "out").summary
    on_nothing = {status for status, _, total in checks(summary).values() if not total}
    assert on_nothing == {"not_applicable"}


def test_a_steward_can_move_thresholds_and_state_ranges(tmp_path):
    data = written(tmp_path / "data", clean_tables())
    too_high = "validation.value_ranges={K: {max: 4.75}}"
    assert checks(validate(data, tmp_path / "out", too_high).summary)["implausible_values"] == (
        "warn",
        24,
        480,
    )
    assert (
        raised(
            validate(
                data,
                tmp_path / "out",
                too_high,
                "validation.thresholds.implausible_values.warn=0.05",
            ).summary
        )
        == {}
    )
    message = refused(
        data, tmp_path / "out", too_high, "validation.thresholds.implausible_values.fail=0.04"
    )
    assert "implausible_values: 24 of 480 values (K)" in message


def test_a_users_expectations_run_on_all_rows(tmp_path):
    data = written(tmp_path / "data", clean_tables())
    with (data / "ehrpipe.yaml").open("a") as config:
        config.write(
            """
execution: {partitions: 3}
validation:
  expectations:
    - {name: known codes, table: events, type: expect_column_values_to_not_be_in_set,
       severity: warn, kwargs: {column: code, value_set: [K]}}
    - {name: mostly, table: events, type: expect_column_values_to_be_between,
       kwargs: {column: value, max_value: 4.75, mostly: 0.9}}
    - {name: size, table: subjects, type: expect_table_row_count_to_be_between,
       kwargs: {min_value: 1000}}
    - {name: broken, table: events, type: expect_column_mean_to_be_between,
       kwargs: {column: code, min_value: 1}}
"""
        )
    with pytest.raises(DataError, match="expectation:size"):
        validate(data, tmp_path / "out")
    found = checks(open_run(tmp_path / "out").summary)
    assert found["expectation:known codes"] == ("warn", 480, 960)
    assert found["expectation:mostly"] == ("pass", 24, 480)
    assert found["expectation:size"] == ("fail", 1, 1)
    assert found["expectation:broken"][0] == "error"


class TestDrift:
    @pytest.fixture
    def next_delivery(self, tmp_path):
        validate(written(tmp_path / "data", clean_tables()), tmp_path / "out")

        def of(table, change):
            tables = clean_tables()
            return written(
                tmp_path / "data", tables | {table: change(tables[table])}
            ), tmp_path / "out"

        return of

    def test_a_halved_table_fails_until_it_is_accepted(self, next_delivery):
        halved = next_delivery("events", lambda t: t.head(480))
        for _ in range(2):  # a failed run is no baseline
            assert "rows_lost:events: 480 of 960 rows" in refused(*halved)
        assert validate(*halved, accept_drift=True).summary["status"] == "passed"
        assert set(validate(*halved).summary["stages"].values()) == {"cached"}
        later = next_delivery("events", lambda t: t.head(470))
        assert checks(validate(*later).summary)["rows_lost:events"] == ("pass", 10, 480)

    def test_a_change_of_coding_shows_as_new_vanished_and_shifted_codes(self, next_delivery):
        recoded = next_delivery(
            "events", lambda t: t.with_columns(pl.col("code").replace("K", "POT"))
        )
        found = raised(validate(*recoded).summary)
        assert found == {"new_codes": 1, "vanished_codes": 1, "code_frequencies": 480}

    def test_deaths_that_stop_arriving_show_in_the_event_rate(self, next_delivery):
        fewer = next_delivery("subjects", cells("death", None, range(120)))
        assert raised(validate(*fewer).summary)["event_rate"] == 60
