"""A table of many files."""

import hashlib
from dataclasses import replace

import polars as pl
import pytest

from ehrpipe.errors import UsageError
from ehrpipe.sources.reading import read_rows
from tests.deliveries import MAPPING, deliver, validate
from tests.engine import planned, read_table

HEADER = "id,visit,time,code,value\n"
FIRST = "a,v1,2020-01-02,X,1.5\nb,v2,2020-01-02,X,2.5\n,,,\n"
OTHER = "a,v1,2020-01-02,X,1.5\nb,v2,2020-01-03,X,failed\nc,v3,2020-01-03,Y,7\n"


@pytest.fixture
def data(tmp_path):
    return deliver(
        tmp_path / "data",
        MAPPING.replace("file: events", "file: 'labs_*'"),
        subjects="id,birth,death\na,1950-06-15,\nb,1960-01-01,",
        visits="id,visit,start,end\na,v1,2020-01-01,2020-01-05\nb,v2,2020-01-01,2020-01-05",
    )


def put(data, **files):
    for name, rows in files.items():
        path = data / f"labs_{name}.csv"
        path.write_text(HEADER + rows)


def test_one_file_settles_how_the_dates_of_another_are_written(data):
    put(data, a="a,v1,02/01/2020,X,1\n", b="a,v1,01/13/2020,X,1\n")
    assert read_table(planned(data), "events")[0]["time"].dt.month().to_list() == [2, 1]


def test_files_that_contradict_each_other_on_their_dates_are_refused(data):
    put(data, a="a,v1,13/01/2020,X,1\n", b="a,v1,01/13/2020,X,1\n")
    with pytest.raises(UsageError, match="contradict each other"):
        read_table(planned(data), "events")


def test_equal_files_of_one_name_both_count(data):
    put(data, a=FIRST)
    table = planned(data).binding.tables["events"]
    twice = replace(table, files=table.files * 2)
    assert read_rows(twice, list).rows == 2 * read_rows(table, list).rows


@pytest.mark.slow
def test_a_delivery_with_added_files_gives_what_a_first_run_gives(data, tmp_path):
    put(data, m=FIRST)
    validate(data, tmp_path / "out")
    put(data, a=OTHER)
    later = validate(data, tmp_path / "out")
    assert later.summary["reruns"]["read"]["why"] == ["input files changed"]
    fresh = validate(data, tmp_path / "fresh")
    assert later.tokens().equals(fresh.tokens())
    assert later.summary["ledger"] == fresh.summary["ledger"]
    rejects = [pl.read_parquet(tmp_path / out / "rejects.parquet") for out in ("out", "fresh")]
    assert rejects[0].equals(rejects[1])
    assert ("labs_m.csv", 2, "duplicate") in rejects[0].select("file", "line", "reason").rows()


@pytest.mark.slow
def test_many_files_stand_as_one_in_the_summary_and_the_report(data, tmp_path):
    put(data, **dict.fromkeys(map(str, range(100, 160)), "a,v1,,X,1\n"))
    files = validate(data, tmp_path / "out").summary["files"]
    lines = "".join(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n"
        for path in sorted(data.glob("labs_*"))
    )
    name = "labs_100.csv to labs_159.csv (60 files)"
    assert files.keys() == {"subjects.csv", "visits.csv", name}
    assert files[name] == hashlib.sha256(lines.encode()).hexdigest()
    assert "labs_130" not in (tmp_path / "out" / "report.html").read_text()
