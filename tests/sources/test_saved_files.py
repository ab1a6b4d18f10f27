"""Files as people save them give the same rows as a clean one."""

import bz2
import gzip
import io
import lzma
from datetime import date, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.binding import bind_whole
from ehrpipe.sources.code_lists import read_list
from ehrpipe.sources.files import csv_rows, decoding
from ehrpipe.sources.files.folders import loose_file
from tests.engine import named_reasons
from tests.sources.saving import parquet, zipped

CLEAN = "id,visit,code,time,value,note\na,v1,Süd,2020-01-13,1.5,x\na,,007,2020-02-01,,y\n"
EXPECTED = [
    ("a", "v1", "Süd", datetime(2020, 1, 13), 1.5),
    ("a", None, "007", datetime(2020, 2, 1), None),
]
SEMICOLONS = CLEAN.replace(",", ";")


HEADER, FIRST, SECOND = CLEAN.splitlines(keepends=True)
TYPED = pl.read_csv(CLEAN.encode(), schema_overrides={"code": pl.String, "time": pl.Date})
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons and decimal commas": SEMICOLONS.replace("1.5", "1,5"),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "title": "Export, of codes; today\n\n" + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "empty rows": HEADER + "\n,,,,,\n" + FIRST + "  \n" + SECOND + "\n\n",
    "header case and spaces": " ID , Visit,CODE ,Time,value,note\n" + FIRST + SECOND,
    "spaces in cells": CLEAN.replace(",", " , "),
    "quotes after spaces": CLEAN.replace(",Süd", ', "Süd"'),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "null words": CLEAN.replace("a,,", "a,NULL,").replace(",,y", ",\\N,NA"),
    "quoted newline": CLEAN.replace(",x", ',"two\nlines, ""quoted"""'),
    "stray quote": CLEAN.replace(",x", ',5" tall'),
    "day first": CLEAN.replace("2020-01-13", "13.01.2020").replace("2020-02-01", "1.2.2020"),
    "month first": CLEAN.replace("2020-01-13", "1/13/2020").replace("2020-02-01", "02/01/2020"),
    "file name": {"Events .CSV": CLEAN},
    "subfolder": {"export/events.tsv": CLEAN.replace(",", "\t")},
    "gzip": {"events.csv.gz": gzip.compress(CLEAN.encode())},
    "bz2": {"events.csv.bz2": bz2.compress(CLEAN.encode())},
    "xz": {"events.csv.xz": lzma.compress(CLEAN.encode())},
    "zst": {"events.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True)},
    "another ending": {"events.export": CLEAN},
    "parquet with another ending": {"events.parquet.gzip": parquet(TYPED)},
    "parquet in a gzip": {"events.parquet.gz": gzip.compress(parquet(TYPED))},
    "beside its workbook": {"events.csv": CLEAN, "events.xlsx": b"PK"},
    "padded title": "Clinic 3,as of 1 May 2020,,,,\n" + CLEAN,
    "labels above the names": "Patient ID,Visit,Diagnosis code,Entered on,Result,Free text\n"
    + CLEAN,
    "dots for nothing": CLEAN.replace("a,,", "a,.,").replace(",,y", ",.,y"),
    "backslash escapes": CLEAN.replace(",x", r',"said \"fine\", left"'),
    "unmapped cell in another encoding": CLEAN.encode().replace(b",x", b",\x8d\x8f"),
    "two encodings": CLEAN.encode().replace(b",y", ",\u00e9".encode("cp1252")),
    "two line endings": (HEADER + FIRST + SECOND).replace("x\n", "x\r") + "\n",
    "zip": {"events.zip": zipped(**{"export.csv": CLEAN})},
    "gzip in a zip": {"all.zip": zipped(**{"x/events.csv.gz": gzip.compress(CLEAN.encode())})},
    "parquet": {"events.parquet": parquet(TYPED)},
    "several files": {"events/1.csv": HEADER + FIRST, "events/2.parquet": parquet(TYPED[1:])},
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_gives_the_clean_rows(events, form):
    rows = events(SAVED[form])
    assert rows.select("subject_id", "visit_id", "code", "time", "value").rows() == EXPECTED
    assert named_reasons(rows) == [None, None]


def test_a_clean_file_stays_on_the_fast_reader(events, monkeypatch):
    monkeypatch.delattr(csv_rows, "parse_records")
    assert len(events(SAVED["all quoted"])) == len(events(SAVED["crlf"])) == 2


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("20200315", date(2020, 3, 15)),
        ("2020/3/15", date(2020, 3, 15)),
        ("15-Mar-2020", date(2020, 3, 15)),
        ("15MAR2020", date(2020, 3, 15)),
        ("Sunday, March 15th, 2020", date(2020, 3, 15)),
        ("1700-01-01", date(1700, 1, 1)),
        ("15MAR2020:14:30:00", datetime(2020, 3, 15, 14, 30)),
        ("2020-03-15T14:30:00Z", datetime(2020, 3, 15, 14, 30)),
        ("2020-03-15 14:30:00+00:00", datetime(2020, 3, 15, 14, 30)),
        ("2020-03-15T23:30:00.25-0500", datetime(2020, 3, 15, 23, 30, 0, 250000)),
        ("2020-03-15 14:30 UTC", datetime(2020, 3, 15, 14, 30)),
        ("3/15/2020 12:05 AM", datetime(2020, 3, 15, 0, 5)),
        ("15/03/2020 2:30:10 pm", datetime(2020, 3, 15, 14, 30, 10)),
        ("15/03/2020 0:30 pm", datetime(2020, 3, 15, 12, 30)),
        ("20200315143000", datetime(2020, 3, 15, 14, 30)),
        ("2020-02-30", None),
        ("2020-03-15 25:00", None),
        ("43905", None),
        ("2020", None),
    ],
)
def test_date_spellings(events, spelling, expected):
    rows = events(f'id,code,time\na,X,"{spelling}"\n')
    time, is_date = rows.select("time", "time_is_date").row(0)
    assert (time.date() if time and is_date else time) == expected
    assert named_reasons(rows) == [None if expected else "unreadable_time"]


@pytest.mark.parametrize(
    "dates", [("01/02/2020", "03/04/2020"), ("13/01/2020", "01/13/2020"), ("1/2/20", "1/13/20")]
)
def test_dates_that_no_value_settles_stop_and_name_time_format(events, dates):
    with pytest.raises(UsageError, match=r'events.csv, column "time": .*time_format') as caught:
        events("id,code,time\n" + "".join(f"a,X,{text}\n" for text in dates))
    assert dates[0] not in str(caught.value)


def test_time_format_settles_them(events):
    rows = events(
        "id,code,time\na,X,01/02/2020\na,X,01/02/2020 10:00\n", "source.time_format=%m/%d/%Y"
    )
    assert rows["time"].to_list() == [datetime(2020, 1, 2), datetime(2020, 1, 2, 10)]


def test_serial_numbers_are_dates_on_request(events):
    rows = events("id,code,time\na,X,43905\na,X,43905.25\n", "source.time_format=spreadsheet")
    expected = [(datetime(2020, 3, 15), True), (datetime(2020, 3, 15, 6), False)]
    assert rows.select("time", "time_is_date").rows() == expected


def test_a_hard_space_in_a_code_is_a_space(events):
    assert events("id,code\na,X\u00a0Y\n")["code"].item() == "X Y"


def test_the_value_that_settles_a_column_may_come_last(events):
    rows = events(
        "id,code,time,value\n" + 'a,X,01/02/2020,"1,250"\n' * 20_000 + "a,X,01/13/2020,2.5\n"
    )
    assert rows.select("time", "value").row(0) == (datetime(2020, 1, 2), 1250)


def test_an_ambiguous_comma_stops_and_names_the_setting(events):
    content = "id;code;value\na;X;1,250\n"
    with pytest.raises(UsageError, match=r"source\.decimal"):
        events(content)
    assert events(content, "source.decimal=comma")["value"].item() == 1.25


@pytest.mark.parametrize("block_bytes", [7, 64, 2**20])
def test_broken_rows_are_counted_on_their_own_lines(events, monkeypatch, block_bytes):
    monkeypatch.setattr(decoding, "FIRST_BLOCK_BYTES", 40)
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
    lines = [
        "Title",
        "id,code,note",
        "a,A,",
        "a,short",
        "",
        'a,B,"one',
        'two"',
        "a,long,,",
        'a,C,"unclosed',
        "a,D,",
        'a,E,"open',
    ]
    rows = events("\n".join(lines))
    found = dict(
        zip(rows["line"], zip(named_reasons(rows), rows["code"], strict=True), strict=True)
    )
    assert {line: reason or code for line, (reason, code) in found.items()} == {
        3: "A",
        4: "malformed_row",
        6: "B",
        8: "malformed_row",
        9: "malformed_row",
        10: "D",
        11: "malformed_row",
    }


def test_ids_that_a_spreadsheet_damaged_are_named_as_such(events):
    rows = events("id;visit;code\n1.23E+17;v1;X\na;1,23E+17;X\n123E45;v1;X\n")
    assert named_reasons(rows) == ["damaged_id", "damaged_id", None]


def test_parquet_types_of_databases_give_plain_text_and_times(events):
    table = pa.table(
        {
            "id": [b"\xff\x01"],
            "visit": pa.array([Decimal(120)], pa.decimal128(38, 10)),
            "code": pa.array([Decimal(0)], pa.decimal128(38, 10)),
            "value": pa.array([Decimal("1.50")], pa.decimal128(9, 2)),
            "time": [datetime(2400, 1, 1)],
        }
    )
    buffer = io.BytesIO()
    pq.write_table(table, buffer, use_deprecated_int96_timestamps=True)
    rows = events({"events.parquet": buffer.getvalue()})
    found = rows.select("subject_id", "visit_id", "code", "value", "time").row(0)
    assert found == ("ff01", "120", "0", 1.5, datetime(2400, 1, 1))


def test_an_integer_column_that_parquet_stored_as_floats_keeps_its_ids(events):
    rows = pl.DataFrame({"id": [2**62, 1], "visit": [12.0, float("nan")], "code": "X"})
    found = events({"events.parquet": parquet(rows)})
    assert found.select("subject_id", "visit_id").rows() == [(str(2**62), "12"), ("1", None)]


@pytest.mark.parametrize(
    ("content", "error", "expected"),
    [
        (lambda: b"", DataError, "the file is empty"),
        (
            lambda: {"events.csv.gz": gzip.compress(CLEAN.encode() * 99)[:-9]},
            DataError,
            "truncated",
        ),
        (lambda: {"events.zip": zipped(**{"e.csv": CLEAN})[:-30]}, DataError, "truncated"),
        (lambda: {"events.parquet": parquet(TYPED)[:-9]}, DataError, "truncated"),
        (lambda: {"events.csv.bz2": bz2.compress(CLEAN.encode())[:-9]}, DataError, "truncated"),
        (
            lambda: {"events.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-9]},
            DataError,
            "truncated",
        ),
        (lambda: FIRST + CLEAN, DataError, "line 1: this looks like a row of data"),
        (lambda: FIRST + SECOND, UsageError, "has no header line"),
        (lambda: CLEAN * 99 + "\0" * 4096 + SECOND, DataError, "filled with zero bytes"),
        (lambda: CLEAN + '007,E1,a","b\n' * 20_000, DataError, "quotes .* past its limit"),
        (lambda: CLEAN + "x" * 2**24, DataError, "a line is longer than the limit"),
        (lambda: "id,code" + ",c" * 10_000, DataError, "limit of 10,000 columns"),
        (lambda: {"events.zip": zipped(**{"e.csv": b"\n" * 2**27})}, DataError, "expands past"),
        (lambda: "id,code,CODE\na,X,Y", UsageError, 'two columns "code"'),
        (lambda: "id,kode\na,X", UsageError, 'has no column "code". Did you mean "kode"'),
        (
            lambda: {"events.csv": CLEAN, "events.tsv": CLEAN},
            UsageError,
            "could mean events.csv or",
        ),
        (lambda: {"evnts.csv": CLEAN}, UsageError, 'no table "events". Did you mean "evnts"'),
    ],
)
def test_a_file_that_cannot_be_read_gets_a_clear_error(events, content, error, expected):
    with pytest.raises(error, match=expected):
        events(content())


def test_a_line_feed_in_a_cell_does_not_hide_that_lines_end_in_carriage_returns(events):
    rows = events('id,code,note\ra,A,"one\ntwo"\ra,B,\ra,C,\r')
    assert (rows["code"].to_list(), named_reasons(rows)) == (["A", "B", "C"], [None] * 3)


def test_a_list_that_spans_sound_and_broken_blocks_is_read_whole(tmp_path):
    path = tmp_path / "walk.csv"
    lines = "from,to\n" + "".join(f"{number:010},X\n" for number in range(30_000))

    def read(text):
        path.write_text(text)
        return read_list(bind_whole(loose_file(path), ["from", "to"]), ["from", "to"], "a list")

    assert len(read(lines + "\n")) == 30_000
    with pytest.raises(UsageError, match="line 30002: a cell is missing"):
        read(lines + "short\n")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_rows_are_estimated_alike_however_well_a_file_packs(tmp_path, pack):
    path = tmp_path / "vitals.csv.gz"
    path.write_bytes(pack(b"id,code,value\n" + b"a,HEART_RATE,60\n" * 300_000))
    assert loose_file(path).header().rows == pytest.approx(300_000, rel=0.1)
