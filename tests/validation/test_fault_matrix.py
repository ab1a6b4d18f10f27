"""Each kind of defect, planted in clean tables, is caught by its check with the exact count."""

import gzip

import polars as pl
import pytest

from ehrpipe import open_run
from ehrpipe.errors import DataError, UsageError
from tests.deliveries import checks, deliver, raised, refused, validate
from tests.validation.tables import SUBJECTS, added, cells, clean_tables, in_memory, written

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


# The checks by which a fault refuses the delivery. The faults that are not listed only warn.
TOO_MANY_ROWS = {f"faulty_rows:{table}" for table in ("subjects", "visits", "events")}
REFUSED_BY = {
    "table_present:events": {"table_present:events"},
    "file_readable:events": {"file_readable:events"},
    "columns_present:events": {"columns_present:events"},
    "table_has_rows:events": {"table_has_rows:events"},
    "table_has_rows:visits": {"table_has_rows:visits"},
    "faulty_rows:events": {"faulty_rows:events"},
    "lost_deaths": {"lost_deaths"},
    "missing_time:subjects": TOO_MANY_ROWS,  # 3 of 240 subjects are more than 1%
    "subject_set_aside:visits": TOO_MANY_ROWS,
    "outcome_found": {"outcome_found"},
}


def test_clean_tables_raise_nothing(tmp_path):
    summary, refusal = in_memory(written(tmp_path, clean_tables()))
    assert (raised(summary), refusal) == ({}, None)
    assert all(checks(summary)[name][0] == "pass" for name, *_ in FAULTS)


@pytest.mark.parametrize(("check", "count", "table", "plant"), FAULTS, ids=[f[0] for f in FAULTS])
def test_a_planted_fault_is_caught_with_its_count(tmp_path, check, count, table, plant):
    tables = clean_tables()
    summary, refusal = in_memory(written(tmp_path, tables | {table: plant(tables[table])}))
    assert raised(summary).get(check) == count
    failing = {name for name, (status, *_) in checks(summary).items() if status == "fail"}
    assert failing == REFUSED_BY.get(check, set())
    assert bool(refusal) == bool(failing)


@pytest.mark.slow
def test_partitions_add_up_to_the_checks_and_the_refusal_in_memory(tmp_path):
    tables = clean_tables()
    together = (
        *("unreadable_time:visits", "shared_visit_ids", "other_subjects_visit:events"),
        *("faulty_rows:events", "subjects_without_visit", "implausible_age", "implausible_values"),
        *("telling_code", "telling_history"),
    )
    for _, _, table, plant in (fault for fault in FAULTS if fault[0] in together):
        tables[table] = plant(tables[table])
    data = written(tmp_path / "data", tables)
    message = refused(data, tmp_path / "out", "execution.partitions=2")
    stored, (summary, refusal) = open_run(tmp_path / "out").summary, in_memory(data)
    assert (stored["status"], message.partition("\nReport")[0]) == ("failed", str(refusal))
    assert raised(stored) == raised(summary)
    assert checks(stored).keys() ^ checks(summary).keys() == {"shard_digests"}


def test_one_run_reports_every_problem(tmp_path):
    tables = clean_tables()
    tables["events"] = tables["events"].drop("code")
    tables["visits"] = cells("end", "soon", range(9))(tables["visits"])
    with pytest.raises(UsageError, match='has no column "code"'):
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
    summary = in_memory(deliver(tmp_path))[0]
    on_nothing = {status for status, _, total in checks(summary).values() if not total}
    assert on_nothing == {"not_applicable"}


def test_a_steward_can_move_thresholds_and_state_ranges(tmp_path):
    data = written(tmp_path, clean_tables())
    too_high = "validation.value_ranges={K: {max: 4.75}}"
    threshold = "validation.thresholds.implausible_values"
    assert checks(in_memory(data, too_high)[0])["implausible_values"] == ("warn", 24, 480)
    assert raised(in_memory(data, too_high, f"{threshold}.warn=0.05")[0]) == {}
    _, refusal = in_memory(data, too_high, f"{threshold}.fail=0.04")
    assert "implausible_values: 24 of 480 values (K)" in str(refusal)


@pytest.mark.slow
def test_a_users_expectations_run_on_all_rows(tmp_path):
    data = written(tmp_path / "data", clean_tables())
    with (data / "ehrpipe.yaml").open("a") as config:
        config.write(
            """
execution: {partitions: 2}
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
    own = {name: check for name, check in found.items() if name.startswith("expectation")}
    assert own.items() <= checks(in_memory(data)[0]).items()
