"""Scores that are written to real PostgreSQL, SQLite and S3."""

import io
import logging
import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import quote

import polars as pl
import psycopg
import pytest
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from ehrpipe.destinations import sql_tables
from ehrpipe.destinations.urls import check_destination, for_task, write_to
from ehrpipe.errors import ConnectionLostError, EhrpipeError, UsageError
from ehrpipe.sources.databases.sql import quoted
from tests import servers
from tests.flows.processes import eventually
from tests.sources.connected import sql

pytestmark = pytest.mark.slow


def scores(risk, *ids):
    times = pl.lit(datetime(2024, 3, 1, 8, 30))
    rows = pl.DataFrame({"subject_id": ids or ("a", "b")}, {"subject_id": pl.String})
    return rows.with_columns(prediction_time=times, risk_30d=pl.lit(risk, pl.Float64))


def write(url, rows, minutes=10):
    write_to(url, rows, "model", minutes)


@dataclass
class Database:
    url: str
    connect: object

    def table(self, name="risks"):
        return f"{self.url}?table={quote(name)}"

    def run(self, statement):
        with closing(self.connect()) as connection:
            result = connection.execute(statement)
            rows = result.fetchall() if result.description else None
            connection.commit()
        return rows

    def risks(self, name="risks"):
        return self.run(f"SELECT subject_id, risk_30d FROM {quoted(name)} ORDER BY 1")


@pytest.fixture(params=["postgresql", "sqlite", "other"])
def database(request, tmp_path, monkeypatch):
    if request.param == "sqlite":
        path = tmp_path / "scores.db"
        return Database(f"sqlite:///{path}", lambda: sqlite3.connect(path))
    url = through = request.getfixturevalue("url")
    if request.param == "other":  # as a database for which ehrpipe has no words of its own
        monkeypatch.setattr(PGDialect_psycopg, "name", "other")
        monkeypatch.setattr(PGDialect_psycopg, "driver", "other")
        through = url.replace("postgresql", "postgresql+psycopg", 1)
    return Database(through, lambda: psycopg.connect(url))


def test_new_scores_replace_the_old_and_a_view_shows_them(database):
    check_destination(database.table(), 10)
    write(database.table(), scores(0.25))
    database.run("CREATE VIEW ward AS SELECT subject_id, risk_30d FROM risks")
    check_destination(database.table(), 10)
    assert database.risks() == [("a", 0.25), ("b", 0.25)]
    write(database.table(), scores(1 / 3, "007"))
    assert database.risks("ward") == [("007", 1 / 3)]
    write(database.table(), scores(0.5).clear())
    assert database.risks("ward") == []


def test_a_model_with_other_columns_adds_them_and_leaves_no_stale_risk(database, caplog):
    write(database.table(), scores(0.25).with_columns(Ward=pl.lit("A")))
    database.run("CREATE VIEW ward AS SELECT subject_id, risk_30d FROM risks")
    embedding = pl.lit([1, 2], pl.Array(pl.Float32, 2))
    other = scores(0.5, "c").rename({"risk_30d": "risk_6h"})
    write(database.table(), other.with_columns(ward=pl.lit("B"), embedding=embedding))
    assert database.run('SELECT risk_6h, "Ward", embedding_1 FROM risks') == [(0.5, "B", 2)]
    assert database.risks("ward") == [("c", None)]
    assert "these scores have no risk_30d" in caplog.text


def test_names_and_cells_stay_text(database):
    name, ids = 'r"; DROP TABLE own; -- %s :x ?', ["", '\\N,"\n', "\\.", "é'); --"]
    database.run("CREATE TABLE own (id text)")
    write(database.table(name), scores(0.25))
    write(database.table(name), scores(None, *ids).with_columns(pl.lit("x").alias(name)))
    assert sorted(database.risks(name)) == [(one, None) for one in sorted(ids)]
    assert database.run(f"SELECT DISTINCT {quoted(name)} FROM {quoted(name)}") == [("x",)]
    assert database.run("SELECT * FROM own") == []


def test_a_table_or_view_of_others_is_refused_even_if_it_is_a_copy_of_ours(database):
    write(database.table(), scores(0.25))
    database.run("CREATE TABLE kept AS SELECT * FROM risks")
    database.run("CREATE VIEW seen AS SELECT * FROM kept")
    database.run("DROP TABLE risks")
    database.run("CREATE TABLE risks AS SELECT * FROM kept")
    for name in ("kept", "seen", "risks"):
        with pytest.raises(UsageError, match="ehrpipe did not make this table"):
            check_destination(database.table(name), 10)
        with pytest.raises(UsageError, match="ehrpipe did not make this table"):
            write(database.table(name), scores(0.5))
        assert database.risks(name) == [("a", 0.25), ("b", 0.25)]


def test_a_reader_sees_the_old_scores_until_the_new_are_whole(database, monkeypatch):
    def insert_and_look(*arguments):
        insert(*arguments)
        seen.append(database.risks())

    write(database.table(), scores(0.25, "a"))
    seen, insert = [], sql_tables._Writer._insert
    monkeypatch.setattr(sql_tables, "_ROWS_PER_INSERT", 1)
    monkeypatch.setattr(sql_tables._Writer, "_insert", insert_and_look)
    write(database.table(), scores(0.5))
    assert seen == [[("a", 0.25)]] * 2


def test_a_refused_row_is_not_quoted_and_the_old_scores_stay(database):
    write(database.table(), scores(0.25, "a"))
    database.run("CREATE UNIQUE INDEX once ON risks (subject_id)")
    with pytest.raises(UsageError, match="cannot be written") as caught:
        write(database.table(), scores(0.5, "private", "private"))
    assert caught.value.__context__ is None
    assert not [word for word in ("private", servers.PASSWORD) if word in str(caught.value)]
    assert database.risks() == [("a", 0.25)]


def test_autocommit_in_the_url_does_not_end_the_transaction(url):
    table = f"{url.replace('postgresql', 'postgresql+psycopg', 1)}?autocommit=true&table=risks"
    write(table, scores(0.25, "a"))
    sql(url, "CREATE UNIQUE INDEX once ON risks (subject_id)")
    with pytest.raises(UsageError, match="cannot be written"):
        write(table, scores(0.5, "b", "b"))
    assert sql(url, "SELECT subject_id, risk_30d FROM risks") == [("a", 0.25)]


def test_a_wait_for_a_lock_ends_at_the_deadline_and_writes_nothing_later(database):
    write(database.table(), scores(0.25, "a"))
    with closing(database.connect()) as other:
        other.execute("UPDATE risks SET risk_30d = 1")
        with pytest.raises(EhrpipeError, match=r"source\.timeout_minutes, which is 0\.01"):
            write(database.table(), scores(0.5), minutes=0.01)
    assert database.risks() == [("a", 0.25)]


def test_two_writers_take_turns(url):
    table = f"{url}?table=risks"
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda risk: write(table, scores(risk)), [0.1, 0.2, 0.3, 0.4] * 2))
    assert sql(url, "SELECT count(*), count(DISTINCT risk_30d) FROM risks") == [(2, 1)]


def test_grants_and_an_older_snapshot_survive_a_night(url):
    role = url.rpartition("/")[2]
    sql(url, f"CREATE SCHEMA ward; CREATE USER {role} PASSWORD '{servers.PASSWORD}'")
    write(f"{url}?schema=ward&table=risks", scores(0.25))
    sql(url, f"GRANT USAGE ON SCHEMA ward TO {role}; GRANT SELECT ON ward.risks TO {role}")
    limited, select = url.replace("postgres:", f"{role}:"), "SELECT max(risk_30d) FROM ward.risks"
    with psycopg.connect(limited) as reader:
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        write(f"{url}?table=ward.risks", scores(0.5))
        assert reader.execute(select).fetchall() == [(0.25,)]
    assert sql(limited, select) == [(0.5,)]
    for table in ("ward.risks", "ward.new"):
        with pytest.raises(UsageError, match="This user may not"):
            check_destination(f"{limited}?table={table}", 10)


def test_a_bad_destination_is_refused_before_any_work(url, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "ehrpipe")
    (tmp_path / "notes.db").write_text("These are notes, and no database.")
    for given, problem in {
        url: "name the table",
        f"{url}?table=absent.risks": "no such schema",
        f"{url}?table={'r' * 64}": "limit of 63 bytes",
        f"{url.replace('@', 'x@')}?table=risks": "password authentication failed",
        "sqlite://?table=risks": "name a file",
        f"sqlite:///{tmp_path}/absent/scores.db?table=risks": "a folder that exists",
        f"sqlite:///{tmp_path}/notes.db?table=risks": "no SQLite database",
        "memory://hospital/risks.csv": "this kind of store",
        "unheard://127.0.0.1/db?table=risks": "no store or database that is known",
    }.items():
        with pytest.raises(UsageError, match=problem) as caught:
            check_destination(given, 10)
        assert servers.PASSWORD not in str(caught.value) + caplog.text
    for given in (url, f"sqlite:///{tmp_path}/new.db"):
        check_destination(f"{given}?table=risks", 10)
    assert sql(url, "SELECT to_regclass('risks')") == [(None,)]
    assert not (tmp_path / "new.db").exists()


def test_a_restart_during_a_write_is_a_lost_connection(postgres, url, monkeypatch):
    table, insert = f"{url}?table=risks", sql_tables._Writer._insert
    write(table, scores(0.25, "a"))
    monkeypatch.setattr(sql_tables._Writer, "_insert", lambda *a: (postgres[1](), insert(*a)))
    with pytest.raises(ConnectionLostError):
        write(table, scores(0.5))
    assert sql(url, "SELECT risk_30d FROM risks") == [(0.25,)]


def test_a_task_cannot_add_a_parameter():
    assert for_task("sqlite:///a?table={task}", "x&schema=y").endswith("=x%26schema%3Dy")


@pytest.mark.parametrize(("ending", "read"), [("csv", pl.read_csv), ("parquet", pl.read_parquet)])
def test_only_an_object_that_ehrpipe_wrote_is_replaced(s3, ending, read):
    path = f"hospital/lists/risks.{ending}"
    for risk in (0.25, 0.5):
        check_destination(f"s3://{path}", 10)
        write(f"s3://{path}", scores(risk))
    content = s3.cat_file(path)
    assert read(io.BytesIO(content))["risk_30d"].to_list() == [0.5, 0.5]
    s3.pipe(path, content)
    with pytest.raises(UsageError, match="ehrpipe did not write this object"):
        write(f"s3://{path}", scores(0.75))
    assert s3.cat_file(path) == content


def test_a_bad_object_is_refused_before_any_work(s3):
    for given, problem in {
        "s3://hospital/lists/": "ends in .parquet or .csv",
        "s3://absent/risks.csv": "no such bucket",
        f"s3://{servers.S3_KEY}:private@hospital/risks.csv": "refused access",
    }.items():
        with pytest.raises(UsageError, match=problem) as caught:
            check_destination(given, 10)
        assert "private" not in str(caught.value)


# Writes 100,000 scores, and stops for good once the first of them are in a table.
KILLED = """
import sys, time
import polars as pl
from ehrpipe.destinations import sql_tables, urls
insert = sql_tables._Writer._insert
sql_tables._Writer._insert = lambda *a: (insert(*a), print("begun", flush=True), time.sleep(600))
rows = pl.select(subject_id=pl.int_range(100_000).cast(pl.String), risk_30d=0.5, risk_6h=0.5)
urls.write_to(sys.argv[1], rows, "model", 10)
"""


def kill_writer(url, once):
    command = [sys.executable, "-c", KILLED, url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as writer:
        try:
            once(writer)
        finally:
            writer.kill()
    assert writer.returncode == -signal.SIGKILL


@pytest.mark.parametrize("database", ["postgresql", "sqlite"], indirect=True)
def test_a_kill_during_a_write_leaves_the_old_scores(database):
    write(database.table(), scores(0.25, "a"))
    kill_writer(database.table(), once=lambda writer: writer.stdout.readline())
    assert database.risks() == [("a", 0.25)]
    write(database.table(), scores(0.5, "b"))
    assert database.risks() == [("b", 0.5)]


def test_a_kill_during_an_upload_leaves_the_old_object(s3):
    path = "hospital/killed/risks.csv"
    write(f"s3://{path}", scores(0.25))
    old, port = s3.cat_file(path), int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])
    with servers.stalling_link(port, after_bytes=500_000) as (link, stalled):
        url = f"s3://{path}?endpoint_url=http://127.0.0.1:{link}"
        kill_writer(url, once=lambda _: eventually(stalled.is_set, "half is uploaded"))
    assert s3.cat_file(path) == old
    write(f"s3://{path}", scores(0.5))
