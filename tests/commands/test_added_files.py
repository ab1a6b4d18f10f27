"""A table that gains files: the old ones are not parsed again, and nothing else differs."""

import hashlib
from dataclasses import replace

import polars as pl
import pytest

from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.errors import UsageError
from ehrpipe.sources.files import csv_rows
from ehrpipe.sources.reading import read_rows
from ehrpipe.stages import read
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from tests.deliveries import MAPPING, deliver, validate
from tests.engine import planned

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


@pytest.fixture
def parsed(monkeypatch):
    names, blocks = [], csv_rows.line_blocks
    monkeypatch.setattr(csv_rows, "line_blocks", lambda f, e: names.append(f.name) or blocks(f, e))
    return names


def put(data, **files):
    for name, rows in files.items():
        path = data / f"labs_{name}.csv"
        path.unlink() if rows is None else path.write_text(HEADER + rows)


@pytest.fixture
def night(data, parsed):
    """Changes the files and runs `read` alone. Gives its facts, its rows and the files parsed."""
    records = {}

    def one(out="out", settings=(), **files):
        put(data, **files)
        parsed.clear()
        run = Executor(Folder.create(data.with_name(out)), Runner(), records.setdefault(out, []))
        reading = read.read_tables(run, planned(data, "execution.partitions=2", *settings))
        records[out].insert(0, Record("", {}, {}, run.outputs))
        for problem in reading.binding.problems:
            raise problem.error
        entry = reading.entries["events"]
        rows = [read.load_part(entry, index).rows().to_dicts() for index in range(2)]
        return entry.facts, rows, sorted({name[5:-4] for name in parsed if name.startswith("labs")})

    return one


@pytest.mark.parametrize(
    ("change", "parsed_again"),
    [
        ({"z": OTHER}, "z"),
        ({"a": OTHER, "n": OTHER}, "an"),
        ({"z": ""}, "z"),
        ({"p": OTHER}, "p"),
        ({"m": None}, ""),
        ({"m": None, "a": FIRST}, "a"),
    ],
)
def test_only_new_and_changed_files_are_parsed_and_the_rows_are_those_of_a_first_run(
    night, change, parsed_again
):
    night(m=FIRST)
    night(p=FIRST + FIRST)
    later = night(**change)
    assert later[2] == list(parsed_again)
    assert later[:2] == night("fresh")[:2]


def test_a_changed_file_is_parsed_with_the_small_files_that_came_with_it(night):
    night(a=FIRST, b=OTHER)
    night(c=FIRST)
    later = night(a=OTHER)
    assert later[2] == ["a", "b"]
    assert later[:2] == night("fresh")[:2]


def test_stored_files_still_vote_on_how_a_new_files_dates_are_written(night):
    night(a="a,v1,13/01/2020,X,1\n")
    _, rows, files = night(b="a,v1,02/01/2020,X,1\n")
    assert files == ["b"]
    assert [f"{row['time']:%d %b}" for part in rows for row in part] == ["13 Jan", "02 Jan"]


def test_a_new_file_that_overturns_a_dialect_has_the_old_ones_read_again(night):
    night(a="a,v1,,X,1.250\n")
    later = night(b='a,v1,,X,"2,5"\n')
    assert [row["value"] for part in later[1] for row in part] == [1250, 2.5]
    assert later[:2] == night("fresh")[:2]


def test_a_new_file_that_contradicts_stored_ones_is_refused(night):
    night(a="a,v1,13/01/2020,X,1\n")
    with pytest.raises(UsageError, match="contradict each other on whether the day"):
        night(b="a,v1,01/14/2020,X,1\n")
    assert night(b="a,v1,14/01/2020,X,1\n")[2] == ["b"]


def test_a_removed_file_takes_its_votes_with_it(night):
    night(a="a,v1,13/01/2020,X,1\n")
    night(b="a,v1,02/01/2020,X,1\n")
    with pytest.raises(UsageError, match="no value settles whether the day"):
        night(a=None)


def test_stored_rows_are_not_used_under_another_mapping(night):
    night(a=FIRST)
    assert night(settings=["source.missing_values=['1.5']"], b=OTHER)[2] == ["a", "b"]


def test_damaged_stored_rows_are_read_again(night, tmp_path):
    night(a=FIRST)
    for path in tmp_path.glob("out/store/read/*/part-001.arrows"):
        path.write_bytes(b"")
    assert night(b=OTHER)[2] == ["a", "b"]


def test_equal_files_of_one_name_both_count(data):
    put(data, a=FIRST)
    table = planned(data).binding.tables["events"]
    twice = replace(table, files=table.files * 2)
    assert read_rows(twice, list).rows == 2 * read_rows(table, list).rows


@pytest.mark.slow
def test_a_delivery_with_added_files_gives_what_a_first_run_gives(data, tmp_path, parsed):
    put(data, m=FIRST)
    validate(data, tmp_path / "out")
    put(data, a=OTHER)
    later = validate(data, tmp_path / "out")
    assert parsed.count("labs_m.csv") == 1
    assert later.summary["reruns"]["read"]["why"] == ["input files changed"]
    fresh = validate(data, tmp_path / "fresh")
    assert later.tokens().equals(fresh.tokens())
    assert later.summary["ledger"] == fresh.summary["ledger"]
    rejects = [pl.read_parquet(tmp_path / out / "rejects.parquet") for out in ("out", "fresh")]
    assert rejects[0].equals(rejects[1])
    assert ("labs_m.csv", 2, "duplicate") in rejects[0].select("file", "line", "reason").rows()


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
