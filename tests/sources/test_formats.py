"""Workbooks, SAS files, frames and database files, and the messages for absent drivers."""

import sys
import tracemalloc
from datetime import date, datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest

from ehrpipe.errors import DataError, UsageError
from ehrpipe.locations import shown
from ehrpipe.sources.databases.snapshot import Extract, Snapshot
from ehrpipe.sources.draft import draft_mapping
from ehrpipe.sources.files import sas
from ehrpipe.sources.listing import list_parts
from tests.sources.connected import cells_of, execute, fingerprint, query, table


def test_a_sheet_is_read_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Patients"
    for row in (["Extract"], [], ["id", "born", "seen", "value"]):
        sheet.append(row)
    sheet.append([7, date(1950, 6, 15), datetime(2020, 1, 2), 1.5])
    sheet.append([])
    sheet.append([123456789, "15.06.1950", datetime(2020, 1, 2, 3, 4)])
    sheet["A4"].number_format = "000"
    book.create_sheet("Sheet2")
    book.save(tmp_path / "Clinic.xlsx")
    for data, name in ((tmp_path, "clinic"), (tmp_path / "Clinic.xlsx", "patients")):
        assert cells_of(table(data, name)).rows() == [
            ("007", "1950-06-15", "2020-01-02 00:00:00", "1.5"),
            ("123456789", "15.06.1950", "2020-01-02 03:04:00", None),
        ]


def test_a_sheet_of_notes_is_no_part_of_the_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Exported for the study"])
    for year, code in (("2020", "X"), ("2021", "Y")):
        sheet = book.create_sheet(year)
        sheet.append(["id", "code"])
        sheet.append(["a", code])
    book.save(tmp_path / "labs.xlsx")
    assert query(tmp_path, "SELECT id, code FROM labs ORDER BY 2").rows() == [
        ("a", "X"),
        ("a", "Y"),
    ]


def test_a_damaged_workbook_matters_only_if_it_is_mapped(tmp_path):
    (tmp_path / "notes.xlsx").write_bytes(b"PK\x03\x04 cut short")
    part = table(tmp_path, "notes")
    with pytest.raises(DataError, match=r"notes\.xlsx: the workbook is damaged"):
        part.header()


@pytest.mark.parametrize(("ending", "kind"), [("xpt", "xport"), ("sas7bdat", "sas7bdat")])
def test_a_sas_file_keeps_its_dates_zeros_and_gaps(ending, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(sas, "_ROWS_PER_READ", 2)
    rows = [("007", date(1950, 6, 15), 0.0), ("8", None, None), ("9", date(2020, 1, 2), 1.5)]
    path = tmp_path / f"dm.{ending}"
    write = getattr(pyreadstat, f"write_{kind}")
    write(pl.DataFrame(rows * 2, ["ID", "BORN", "VALUE"], orient="row"), path)
    assert cells_of(table(tmp_path, "dm")).rows() == rows * 2
    path.write_bytes(path.read_bytes()[:-90])
    with pytest.raises(DataError, match=rf"dm\.{ending}: the SAS file is truncated"):
        cells_of(table(tmp_path, "dm"))


@pytest.mark.parametrize("is_extract", [False, True])
def test_a_parquet_file_is_not_held_in_memory_while_it_is_read(tmp_path, is_extract):
    path, rows = tmp_path / "labs.parquet", 4_000_000
    values = pl.DataFrame({"value": np.random.default_rng(0).random(rows)})
    values.write_parquet(path, row_group_size=100_000)
    size = path.stat().st_size
    part = (
        Extract("labs", path, ("value",), rows, size, "") if is_extract else table(tmp_path, "labs")
    )

    def held():
        return tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes()

    tracemalloc.start()
    try:
        before = held()
        most = max(held() for _ in part.cells(part.header(), ["value"], ()))
    finally:
        tracemalloc.stop()
    assert most - before < size / 2


def test_pandas_frames_may_have_an_index_gaps_and_mixed_columns():
    labs = pd.DataFrame({"id": ["007", "8"], "value": [1.5, ">50"], "n": [1, None]}).set_index("id")
    assert cells_of(table({"labs": labs}, "labs")).rows() == [
        ("007", "1.5", 1.0),
        ("8", ">50", None),
    ]
    frames = {"labs": labs, "people": pl.LazyFrame({"id": [8], "sex": ["F"]})}
    assert query(frames, "SELECT value, sex FROM labs JOIN people USING (id)").rows() == [
        (">50", "F")
    ]


@pytest.fixture(params=["sqlite", "duckdb"])
def database(request, tmp_path):
    return execute(
        tmp_path / f"hospital.{request.param}",
        "CREATE TABLE Patients (patient_id BIGINT, birth_date DATE, weight DOUBLE);"
        "INSERT INTO Patients VALUES (9007199254740993, '1950-06-15', 1), (2, NULL, 2.5)",
    )


def test_a_database_file_is_found_by_path_or_url(database):
    for data in (database, f"{database.suffix[1:]}:///{database}"):
        assert cells_of(table(data, "patients.csv"))["patient_id"].to_list() == [
            "9007199254740993",
            "2",
        ]


def test_init_drafts_a_mapping_from_a_database(database):
    draft = draft_mapping(list_parts(database))
    assert "file: Patients" in draft
    assert "birth: birth_date" in draft


def test_the_fingerprint_follows_the_rows_and_not_their_order(database, tmp_path):
    def of(*rows):
        execute(database, f"DELETE FROM Patients; INSERT INTO Patients VALUES {', '.join(rows)}")
        return fingerprint(table(database, "patients"), tmp_path)

    a, b, traded = "(1, NULL, 3)", "(2, NULL, 4)", ("(1, NULL, 4)", "(2, NULL, 3)")
    assert of(a, b) == of(b, a)
    assert len({of(a, b), of(*traded), of(a, a, b), of(a, b, b), of(a)}) == 5


def test_all_tables_of_sqlite_come_from_one_snapshot(tmp_path):
    tables = "PRAGMA journal_mode = wal; CREATE TABLE a AS SELECT 1 n; CREATE TABLE b AS SELECT 1 n"
    path = execute(tmp_path / "live.db", tables)
    first, second = list_parts(path)
    with Snapshot(tmp_path) as snapshot:
        list(first.batches(["n"], snapshot))
        execute(path, "INSERT INTO b VALUES (2)")
        assert sum(map(len, second.batches(["n"], snapshot))) == 1


@pytest.mark.parametrize(
    ("module", "data", "extra"),
    [
        ("adbc_driver_postgresql", "postgresql://127.0.0.1/omop", "postgres"),
        ("s3fs", "s3://hospital/omop?endpoint_url=http://127.0.0.1", "s3"),
        ("openpyxl", "a.xlsx", "xlsx"),
        ("pyreadstat", "a.xpt", "sas"),
    ],
)
def test_an_absent_driver_is_named_with_its_install_command(
    module, data, extra, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, module, None)
    if "://" not in data:
        (tmp_path / data).write_text("x")
        data = tmp_path
    with pytest.raises(UsageError, match=rf'pip install "\.\[{extra}\]"'):
        list_parts(data)[0].header()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://me:p@ss/w:rd#?@host:1/omop", "postgresql://me:***@host:1/omop"),
        (
            "postgresql://host:1/omop?user=a@b&password=x@y",
            "postgresql://host:1/omop?user=a@b&password=***",
        ),
        ("mssql+pyodbc:///?odbc_connect=UID%3Dme;PWD%3Dx", "mssql+pyodbc:///?odbc_connect=***"),
        ("s3://KEY:se/cret@bucket/prefix", "s3://***@bucket/prefix"),
        ("mysql://me:a?b=c@host/omop", "mysql://me:***@host/omop"),
        ("s3://bucket/a@b", "s3://bucket/a@b"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, expected):
    assert shown(url) == expected


@pytest.mark.parametrize("data", ["postgresql:/me:private@host/omop", "host=a password=private"])
def test_a_url_that_is_mistyped_is_not_repeated(data):
    with pytest.raises(UsageError, match="neither a path nor a URL") as caught:
        list_parts(Path(data))
    assert "private" not in str(caught.value)
