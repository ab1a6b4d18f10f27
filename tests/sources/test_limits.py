"""No query runs, waits or grows without end, and a lost connection is known as one."""

import sqlite3
import threading
from contextlib import closing

import psycopg
import pytest

from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.errors import ConnectionLostError, UsageError
from ehrpipe.sources.databases import duck
from ehrpipe.sources.databases.deadlines import TimedOutError
from ehrpipe.sources.databases.extraction import with_extracts
from ehrpipe.sources.listing import list_parts
from tests import servers
from tests.deliveries import MAPPING, deliver, refused
from tests.flows.processes import eventually
from tests.sources.connected import execute, sql

CLINIC = """
CREATE TABLE subjects AS SELECT 'a' AS id, '1950-06-15' AS birth, '' AS death;
CREATE TABLE visits AS
    SELECT 'a' AS id, 'v1' AS visit, '2020-01-01' AS start, '2020-01-05' AS "end";
CREATE TABLE events AS SELECT 'a' AS id, 'v1' AS visit, 'X' AS code;
"""
NUMBERS = "WITH RECURSIVE r(n) AS (SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM r{})"
SILENT = NUMBERS.format("") + " SELECT id, code FROM events WHERE (SELECT max(n) FROM r) > 0"
HUGE = NUMBERS.format(" WHERE n < 1000") + " SELECT a.n AS id, b.n AS code FROM r a, r b, r c, r d"
BRIEF = "source.timeout_minutes=0.01"
ACTIVE = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state = 'active'"


@pytest.fixture
def config(tmp_path):
    (tmp_path / "clinic.yaml").write_text(MAPPING)
    return tmp_path / "clinic.yaml"


@pytest.fixture(params=["files", "sqlite", "duckdb", "postgresql", "postgresql+psycopg"])
def clinic(request, tmp_path):
    if request.param == "files":
        return deliver(tmp_path / "data")
    if not request.param.startswith("postgresql"):
        return execute(tmp_path / f"clinic.{request.param}", CLINIC)
    sql(url := request.getfixturevalue("url"), CLINIC)
    return url.replace("postgresql", request.param, 1)


def read(data, config, *overrides):
    plan = make_plan(Request(data, config=config, overrides=overrides))
    return with_extracts(plan.binding, config.parent)


def test_an_endless_query_is_ended_at_the_deadline(clinic, config):
    threads = set(threading.enumerate())
    with pytest.raises(TimedOutError, match=r"stopped after source\.timeout_minutes"):
        read(clinic, config, BRIEF, f"source.events.events.query={SILENT}")
    eventually(lambda: set(threading.enumerate()) <= threads, "the query has ended")


def test_a_runaway_extract_stops_at_its_size_and_leaves_nothing(clinic, config, tmp_path):
    limited = ("source.max_extract_gb=0.001", f"source.events.events.query={HUGE}")
    message = refused(clinic, tmp_path / "out", *limited, config=config, error=UsageError)
    assert "the query for events: stopped at source.max_extract_gb, which is 0.001" in message
    assert not list(tmp_path.rglob("extract-*"))


def test_a_runaway_sort_does_not_fill_the_disk(config, tmp_path, monkeypatch):
    monkeypatch.setattr(duck, "MEMORY_LIMIT", "64MB")
    sorts = "source.events.events.query=SELECT n AS id, n AS code FROM range(1e12::BIGINT) t(n)"
    with pytest.raises(UsageError, match=r"stopped at source\.max_extract_gb"):
        read(
            deliver(tmp_path / "data"), config, "source.max_extract_gb=0.01", f"{sorts} ORDER BY -n"
        )


@pytest.mark.parametrize("clinic", ["postgresql", "postgresql+psycopg"], indirect=True)
@pytest.mark.parametrize("origin", ["file=events", "query=SELECT * FROM events"])
def test_a_wait_for_a_lock_is_ended_on_the_server_too(clinic, url, config, origin):
    with psycopg.connect(url) as loader:
        loader.execute("LOCK events")
        with pytest.raises(TimedOutError):
            read(clinic, config, BRIEF, f"source.events.events.{origin}")
        eventually(lambda: len(sql(url, ACTIVE)) == 1, "only this look is running")


def test_a_locked_sqlite_file_is_waited_for_until_the_deadline(tmp_path):
    path = execute(tmp_path / "clinic.sqlite", CLINIC)
    with closing(sqlite3.connect(path, check_same_thread=False)) as loader:
        loader.execute("BEGIN EXCLUSIVE")
        with pytest.raises(TimedOutError):
            list_parts(path, timeout_minutes=0.005)
        threading.Timer(0.7, loader.commit).start()
        assert len(list_parts(path)) == 3


@pytest.mark.parametrize("clinic", ["postgresql", "postgresql+psycopg"], indirect=True)
def test_a_restart_is_a_lost_connection_and_so_is_a_server_that_is_down(
    clinic, url, postgres, config
):
    def restart_during_the_read():
        eventually(lambda: sql(url, f"{ACTIVE} AND wait_event = 'PgSleep'"), "the query runs")
        postgres[1]()

    sleeps = "source.events.events.query=SELECT id, pg_sleep(600)::text AS code FROM events"
    (restarter := threading.Thread(target=restart_during_the_read)).start()
    with pytest.raises(ConnectionLostError, match="lost while reading the query for events"):
        read(clinic, config, sleeps)
    restarter.join()
    assert read(clinic, config).tables["events"].files[0].header.rows == 1
    port = url.rpartition(":")[2].partition("/")[0]
    refusal = pytest.raises(ConnectionLostError, match="no connection")
    with servers.failing_link(int(port), after_bytes=0) as link, refusal:
        read(clinic.replace(f":{port}/", f":{link}/"), config)
