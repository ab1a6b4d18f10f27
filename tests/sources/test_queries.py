"""`query:` on files, in SQLite and in DuckDB. A config may come from someone else."""

import socket

import pytest

from ehrpipe.errors import DataError, EhrpipeError, UsageError
from tests.deliveries import MAPPING, deliver, raised, refused, run, validate, visit_codes
from tests.sources.connected import execute, query

LABS = "CREATE TABLE labs (id TEXT, result TEXT); INSERT INTO labs VALUES ('007', 'PRIVATE')"


@pytest.fixture(params=["files", "sqlite", "duckdb"])
def data(request, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    if request.param != "files":
        return execute(folder / f"hospital.{request.param}", LABS)
    (folder / "labs.csv").write_text("id,result\n007,PRIVATE\n")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_semicolons_and_brackets_in_strings_and_comments_are_text(data):
    select = "-- one; (\nWITH a AS (SELECT id, ';)' AS mark FROM labs) SELECT * FROM a; /* ; */ "
    assert query(data, select).rows() == [("007", ";)")]


def test_a_query_cannot_write_or_run_a_second_statement(data, tmp_path):
    before = contents(tmp_path)
    for select in (
        "DELETE FROM labs",
        "SELECT 1; DELETE FROM labs",
        "SELECT 1) q; DELETE FROM labs; SELECT * FROM (SELECT 1",
        "SELECT 1 AS [']) q; DELETE FROM labs; SELECT * FROM (SELECT 1 AS [']",
        "WITH gone AS (DELETE FROM labs RETURNING *) SELECT * FROM gone",
        "WITH a AS (SELECT 1) INSERT INTO labs SELECT * FROM labs",
        f"COPY labs TO '{tmp_path}/copy.csv'",
        f"VACUUM INTO '{tmp_path}/copy.db'",
        f"ATTACH '{tmp_path}/new.db' AS other",
        "PRAGMA query_only = off",
    ):
        with pytest.raises(EhrpipeError, match="the query for labs"):
            query(data, select)
    assert contents(tmp_path) == before


def test_a_query_cannot_reach_a_file_or_a_host(data, tmp_path):
    outside = tmp_path / "outside.csv"
    outside.write_text("a,b\nELSEWHERE,1\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.csv"
        for select in (
            f"SELECT * FROM read_csv('{outside}')",
            f"SELECT * FROM '{outside}'",
            'SELECT * FROM "../outside.csv"',
            f"SELECT * FROM read_text('{tmp_path}/data/../outside.csv')",
            f"SELECT * FROM glob('{tmp_path}/*')",
            f"SELECT * FROM query('FROM read_csv(''{outside}'')')",
            f"SELECT readfile('{outside}') AS a",
            f"SELECT load_extension('{outside}') AS a",
            f"SELECT * FROM read_csv('{url}')",
        ):
            with pytest.raises(EhrpipeError, match="the query for labs") as caught:
                query(data, select)
            assert "ELSEWHERE" not in str(caught.value)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_error_names_the_table_and_quotes_no_cell(data):
    with pytest.raises(UsageError, match=r"the query for labs.*resultt"):
        query(data, "SELECT resultt FROM labs")
    fails = "json_extract('{}', result)" if data.suffix == ".sqlite" else "CAST(result AS INT)"
    with pytest.raises(DataError, match="the query for labs") as caught:
        query(data, f"SELECT {fails} AS number FROM labs")
    assert "PRIVATE" not in str(caught.value)


def test_numbers_in_a_query_do_not_make_a_row_the_header(tmp_path):
    (tmp_path / "labs.csv").write_text("id,a,b,c\n1,1,1,1\n2,5,6,0\n")
    assert query(tmp_path, "SELECT id FROM labs WHERE 5 + 6 > 0").rows() == [("1",), ("2",)]


def test_a_file_is_a_view_of_text_however_it_was_saved(tmp_path):
    (tmp_path / "labs").mkdir()
    (tmp_path / "labs" / "1.csv").write_bytes("Lab export\nID;Test\n007;Hämo\n".encode("cp1252"))
    (tmp_path / "labs" / "2.tsv").write_text("test\tid\nNULL\t1.10\n")
    rows = query(tmp_path, "SELECT id, test FROM Labs ORDER BY id").rows()
    assert rows == [("007", "Hämo"), ("1.10", None)]


def test_a_broken_row_cannot_vanish_under_a_query(tmp_path):
    (tmp_path / "labs.csv").write_text("id,result\n1,2\n3\n4,5\n")
    with pytest.raises(DataError, match=r"labs\.csv, line 3"):
        query(tmp_path, "SELECT * FROM labs")


@pytest.mark.slow
def test_a_querys_result_is_the_table_and_follows_its_files(tmp_path):
    select = "SELECT id, visit, unnest(string_split(code, '|')) AS code FROM events"
    data = deliver(tmp_path / "data", MAPPING, events="id,visit,code\na,v1,X|Y")
    setting = f"source.events.events.query={select}"
    result = run("prepare", data, tmp_path / "out", setting)
    assert visit_codes(result) == [["X", "Y"]]
    assert result.summary["ledger"]["events"]["read"] == 2
    assert "results of queries: events" in (tmp_path / "out" / "report.html").read_text()
    deliver(data, MAPPING, events="id,visit,code\na,v1,X|Y|Z")
    assert validate(data, tmp_path / "out", setting).summary["ledger"]["events"]["read"] == 3


def test_a_query_of_an_absent_table_names_it(tmp_path):
    setting = "source.events.events.query=SELECT * FROM evnts"
    message = refused(deliver(tmp_path / "data"), tmp_path / "out", setting, error=UsageError)
    assert 'no table "evnts". Did you mean "events"?' in message


@pytest.mark.slow
def test_an_encoding_is_not_assumed_in_silence_under_a_query(tmp_path):
    data = deliver(tmp_path / "data", events="id,visit,code\na,v1,Hämo\n".encode("cp1252"))
    out, setting = tmp_path / "out", "source.events.events.query=SELECT * FROM events"
    assert raised(validate(data, out, setting).summary)["assumed_encoding:events"] == 1
    message = refused(data, out, setting, "source.encoding=utf-8", error=UsageError)
    assert "events.csv: its encoding is not utf-8" in message
