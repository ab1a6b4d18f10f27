"""Against real PostgreSQL and S3 servers, which .ci/run installs."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from urllib.parse import quote

import polars as pl
import psycopg
import pytest
from sqlalchemy.dialects.postgresql.base import PGDialect

from ehrpipe import open_run
from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.errors import ConnectionLostError, DataError, EhrpipeError, UsageError
from ehrpipe.sources.databases import extraction
from ehrpipe.sources.databases import query as queries
from ehrpipe.sources.databases.snapshot import Snapshot
from ehrpipe.sources.files import object_stores
from ehrpipe.sources.listing import list_parts
from tests import servers
from tests.deliveries import DEFAULT_TABLES, MAPPING, refused, run
from tests.flows.api import Api
from tests.flows.processes import Machine
from tests.sources.connected import cells_of, execute, query, sql, table
from tests.sources.test_interruptions import interrupted

pytestmark = pytest.mark.slow

CLINIC = """
CREATE TABLE subjects (id text, birth date, death date);
CREATE TABLE visits (id text, visit text, start timestamp, "end" timestamp);
CREATE TABLE events (id text, visit text, code text);
INSERT INTO subjects VALUES ('a', '1950-06-15', NULL);
INSERT INTO visits VALUES ('a', 'v1', '2020-01-01', '2020-01-05');
INSERT INTO events VALUES ('a', 'v1', 'X'), ('a', 'v1', 'Y');
"""


@pytest.fixture(params=["postgresql", "postgresql+psycopg"])
def through(request, url):
    """The same database, through ADBC and through SQLAlchemy."""
    return url.replace("postgresql", request.param, 1)


@pytest.fixture
def config(tmp_path):
    (tmp_path / "clinic.yaml").write_text(MAPPING)
    return tmp_path / "clinic.yaml"


def assert_nowhere(secret, out, *texts):
    assert not [text for text in texts if secret in text]
    assert not [p for p in out.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]


def assert_whole(out, tokens):
    with pytest.warns(match="failed"):
        assert open_run(out).tokens().equals(tokens)
    assert not list(out.rglob("extract-*"))


def test_every_type_of_column_is_read_as_its_export_would_be(url):
    sql(
        url,
        "CREATE TYPE sex AS ENUM ('F'); CREATE TABLE t (a bigint, b numeric(38, 10), c uuid,"
        "d sex, e char(5), f date, g timestamp, h timestamptz, i boolean, j float8)",
    )
    uuid = "00934dbb-5139-57fe-aca5-e26de86605c4"
    sql(
        url,
        f"INSERT INTO t VALUES (-9007199254740993, 100, '{uuid}', 'F', '007', 'infinity',"
        "'1900-01-02 03:04', '2020-01-01 23:30-05', true, 1.5); INSERT INTO t DEFAULT VALUES",
    )
    assert cells_of(table(f"{url}?options=-ctimezone%3DEST5EDT", "t")).rows() == [
        (
            *("-9007199254740993", "100", uuid, "F", "007", date(9999, 12, 31)),
            *(datetime(1900, 1, 2, 3, 4), "2020-01-01 23:30:00-05", True, 1.5),
        ),
        (None,) * 10,
    ]


def test_a_schema_is_chosen_in_the_url_or_the_mapping(url, through):
    for schema in ("cdm", "old"):
        sql(url, f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.person AS SELECT '{schema}' n")
    assert cells_of(table(f"{through}?schema=cdm", "person")).rows() == [("cdm",)]
    assert cells_of(table(url, "old.person")).rows() == [("old",)]
    with pytest.raises(UsageError, match="could mean"):
        table(url, "person")


def test_colons_and_percent_signs_in_names_and_queries_are_text(url, through):
    sql(url, """CREATE TABLE "a :b %" AS SELECT '97' AS "SpO2 :c %" """)
    assert cells_of(table(through, "a :b %")).rows() == [("97",)]
    assert query(through, r"SELECT '\:a :b 12:30 %s %%'::text AS c").item() == r"\:a :b 12:30 %s %%"


def test_a_role_needs_only_the_mapped_columns(url, config, tmp_path):
    sql(
        url,
        f"{CLINIC}; ALTER TABLE subjects ADD name text; CREATE USER analyst PASSWORD 'p@ss/w:rd';"
        "GRANT SELECT (id, birth, death) ON subjects TO analyst;"
        "GRANT SELECT ON visits, events TO analyst",
    )
    own = url.replace(f"postgres:{servers.PASSWORD}", "analyst:p@ss/w:rd")
    assert run("validate", own, tmp_path / "out", config=config).summary["status"] == "passed"


def test_a_query_on_a_server_cannot_write_or_run_a_second_statement(url, through, tmp_path):
    sql(
        url,
        f"{CLINIC}; CREATE SEQUENCE s; CREATE FUNCTION wipe() RETURNS int LANGUAGE sql "
        "AS 'DELETE FROM events RETURNING 1'",
    )
    hidden = "SELECT 1 /* /* */ ' */"  # PostgreSQL nests comments, so no string starts here
    for select in (
        "SELECT wipe()",
        "SELECT nextval('s')",
        "SELECT set_config('transaction_read_only', 'off', true), wipe()",
        "WITH gone AS (DELETE FROM events RETURNING *) SELECT * FROM gone",
        "SELECT * INTO copy FROM events",
        "SELECT 1; COMMIT; DELETE FROM events",
        f"{hidden}) q; COMMIT; DELETE FROM events; SELECT * FROM (SELECT 1 --'",
        f"{hidden}) q) TO '{tmp_path}/copy' /*' */ --",
    ):
        with pytest.raises(EhrpipeError, match="the query for labs"):
            query(through, select)
    assert sql(url, "SELECT count(*) FROM events") == [(2,)]
    assert query(through, "SELECT code FROM events WHERE code LIKE 'X%';").rows() == [("X",)]


def test_a_servers_error_quotes_no_cell(url, through):
    sql(url, "CREATE TABLE labs AS SELECT 'private' AS result")
    for cast in ("int", "regclass"):
        with pytest.raises(DataError, match="the query for labs") as caught:
            query(through, f"SELECT result::{cast} FROM labs")
        assert "private" not in str(caught.value)
    with pytest.raises(UsageError, match='column "resultt" does not exist'):
        query(through, "SELECT resultt FROM labs")


def test_all_tables_come_from_one_snapshot(url, through, tmp_path):
    sql(url, CLINIC)
    with Snapshot(tmp_path) as snapshot:
        list(table(through, "subjects").batches(["id"], snapshot))
        sql(url, "INSERT INTO events VALUES ('b', 'v2', 'Z')")
        assert sum(map(len, table(through, "events").batches(["id"], snapshot))) == 2


EVENTS = "INSERT INTO {} VALUES ('a', 'v1', 'X'), ('a', 'v1', 'Y')"
PARTITIONED = f"""
DROP TABLE events; CREATE TABLE events (id text, visit text, code text) PARTITION BY LIST (code);
CREATE TABLE recent PARTITION OF events DEFAULT; {EVENTS.format("events")}
"""
WAITING = "SELECT 1 FROM pg_locks WHERE NOT granted"


def events_read(url, config, *overrides):
    binding = make_plan(Request(url, config=config, overrides=overrides)).binding
    return lambda: (
        extraction.with_extracts(binding, config.parent).tables["events"].files[0].file.rows
    )


@pytest.mark.parametrize("seconds", [0, 0.5], ids=["brief", "long"])
@pytest.mark.parametrize(
    ("setup", "load"),
    [
        ("", f"TRUNCATE events; {EVENTS.format('events')}"),
        (PARTITIONED, f"TRUNCATE recent; {EVENTS.format('events')}"),
        (
            "ALTER TABLE events RENAME TO raw; CREATE VIEW events AS TABLE raw",
            f"TRUNCATE raw; {EVENTS.format('raw')}",
        ),
        (
            "CREATE TABLE next (LIKE events)",
            f"{EVENTS.format('next')}; DROP TABLE events; ALTER TABLE next RENAME TO events",
        ),
        (
            f"{PARTITIONED}; CREATE TABLE next (LIKE events)",
            f"{EVENTS.format('next')}; DROP TABLE recent;"
            "ALTER TABLE events ATTACH PARTITION next DEFAULT",
        ),
    ],
    ids=["table", "partition", "view", "swapped table", "swapped partition"],
)
def test_a_table_that_is_being_reloaded_is_read_whole(url, through, config, setup, load, seconds):
    sql(url, CLINIC + setup)
    read = events_read(through, config)
    with ThreadPoolExecutor(1) as thread:
        with psycopg.connect(url) as loader:
            loader.execute(load)
            rows = thread.submit(read)
            while not (loader.execute(WAITING).fetchall() or rows.done()):
                time.sleep(0.005)
            time.sleep(seconds)
            loader.execute("LOCK subjects")  # a deadlock, unless the reader lets go of it
        assert rows.result() == 2


@pytest.fixture
def meanwhile(monkeypatch):
    """Calls a function once the first table has been read."""

    def arrange(change):
        changes, extract = [change], extraction.extract

        def extract_and_change(*arguments):
            extracted = extract(*arguments)
            if changes:
                changes.pop()()
            return extracted

        monkeypatch.setattr(extraction, "extract", extract_and_change)

    return arrange


def test_a_table_of_a_presets_query_is_locked_from_the_start(
    url, through, config, meanwhile, monkeypatch
):
    def truncate():
        with pytest.raises(psycopg.errors.LockNotAvailable):
            sql(url, "SET lock_timeout = 50; TRUNCATE events")

    select = "SELECT id, visit, code FROM events"
    monkeypatch.setattr(queries, "_queries_of_presets", lambda: {select})
    sql(url, CLINIC)
    meanwhile(truncate)
    assert events_read(through, config, f"source.events.events.query={select}")() == 2


def test_a_reload_that_no_lock_could_prevent_is_an_error(url, through, config, meanwhile):
    body = "BEGIN RETURN QUERY TABLE events; END"
    sql(url, f"{CLINIC}; CREATE FUNCTION f() RETURNS SETOF events LANGUAGE plpgsql AS '{body}'")
    meanwhile(lambda: sql(url, f"TRUNCATE events; {EVENTS.format('events')}"))
    with pytest.raises(DataError, match=r"public\.events: the table changed"):
        events_read(through, config, "source.events.events.query=SELECT * FROM f()")()


def test_a_new_partition_or_index_does_not_stop_the_read(url, through, config, meanwhile):
    sql(url, CLINIC + PARTITIONED.replace("DEFAULT", "FOR VALUES IN ('X', 'Y')"))
    added = "CREATE TABLE next (LIKE events); ALTER TABLE events ATTACH PARTITION next DEFAULT"
    meanwhile(lambda: sql(url, f"{added}; CREATE INDEX ON events (id)"))
    assert events_read(through, config)() == 2


def test_a_database_with_no_snapshot_is_refused_only_if_it_changes(
    url, config, meanwhile, monkeypatch
):
    monkeypatch.setattr(PGDialect, "name", "other")
    other = url.replace("postgresql", "postgresql+psycopg", 1)
    load = f"UPDATE subjects SET birth = birth + 1; {EVENTS.format('events')}"
    sql(url, CLINIC)
    assert events_read(other, config)() == 2
    meanwhile(lambda: sql(url, load))
    with pytest.raises(DataError, match="subjects: its rows changed"):
        events_read(other, config)()
    meanwhile(lambda: sql(url, load))
    assert events_read(f"{other}?isolation_level=SERIALIZABLE", config)() == 4
    with pytest.raises(UsageError, match="no such isolation_level"):
        events_read(f"{other}?isolation_level=SNAPSHOT", config)


def test_row_level_security_hides_no_row_unless_the_url_allows_it(url, through, config):
    role = url.rpartition("/")[2]
    sql(
        url,
        f"{CLINIC}; CREATE USER {role} PASSWORD '{servers.PASSWORD}' IN ROLE pg_read_all_data;"
        "ALTER TABLE events ENABLE ROW LEVEL SECURITY;"
        "CREATE POLICY p ON events USING (code = 'X')",
    )
    limited = through.replace("postgres:", f"{role}:")
    with pytest.raises(UsageError, match=r"row-level security policy.*row_security=on"):
        events_read(limited, config)()
    assert events_read(f"{limited}?row_security=on", config)() == 1
    assert events_read(through, config)() == 2


@pytest.mark.parametrize("select", ["SELECT pg_sleep(600)::text", "SELECT id FROM events"])
def test_an_interruption_ends_a_query_or_a_wait_on_the_server_too(url, through, select):
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event IN ('PgSleep', 'relation')"
    sql(url, CLINIC)
    tables = list_parts(through)
    with psycopg.connect(url) as loader:
        loader.execute("LOCK events")
        with interrupted(once=lambda: sql(url, waiting)):
            cells_of(tables[0].database.query("slow", select, 10))
        assert not sql(url, waiting)


def test_later_stages_are_reused_when_the_rows_are_the_same_in_any_order(url, config, tmp_path):
    def stages():
        return run("prepare", url, tmp_path / "out", config=config).summary["stages"]

    sql(url, CLINIC)
    stages()
    sql(url, "UPDATE events SET code = code WHERE code = 'X'; ALTER TABLE events ADD note text")
    assert sql(url, "SELECT code FROM events") == [("Y",), ("X",)]
    assert set(stages().values()) == {"cached"}
    sql(url, "UPDATE events SET code = 'Z' WHERE code = 'X'")
    assert stages()["tokens"] == "ran"


def test_failures_of_a_database_leave_the_last_output_whole(url, through, config, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "ehrpipe")
    sql(url, CLINIC)
    out = tmp_path / "out"
    tokens = run("prepare", through, out, config=config).tokens()

    wrong = through.replace(servers.PASSWORD, f"not-{servers.PASSWORD}")
    denied = refused(wrong, out, config=config, error=UsageError)
    assert "password authentication failed" in denied

    halfway = (
        "source.events.events.query=SELECT 'a' id, 'v1' visit, CASE WHEN n < 400000 "
        "THEN md5(n::text) ELSE pg_terminate_backend(pg_backend_pid())::text END code "
        "FROM generate_series(1, 500000) n"
    )
    lost = refused(through, out, halfway, config=config, error=ConnectionLostError)
    assert "the connection was lost while reading the query for events" in lost
    assert_whole(out, tokens)

    sql(url, "DROP TABLE visits")
    assert 'no table "visits"' in refused(through, out, config=config, error=UsageError)
    assert_whole(out, tokens)
    assert_nowhere(servers.PASSWORD, out, denied, lost, caplog.text)


def put_clinic(s3, prefix):
    files = {f"{name}.csv": text for name, text in DEFAULT_TABLES.items()} | {
        "ehrpipe.yaml": MAPPING
    }
    s3.pipe({f"hospital/{prefix}/{name}": text.encode() for name, text in files.items()})
    return f"s3://hospital/{prefix}"


def with_keys(url):
    return url.replace("//", f"//{servers.S3_KEY}:{quote(servers.S3_SECRET, safe='')}@")


def test_a_listing_goes_on_past_a_thousand_objects(s3):
    s3.pipe({f"hospital/many/events/{n:04}.csv": b"" for n in range(1010)}, batch_size=8)
    s3.pipe(
        {f"hospital/{prefix}/events/last.csv": b"id,code\na,X\n" for prefix in ("many", "many2")}
    )
    parts = list_parts("s3://hospital/many")
    assert len(parts) == 1011
    assert cells_of(parts[-1]).rows() == [("a", "X")]


def test_failures_of_a_store_leave_the_last_output_whole(s3, tmp_path, monkeypatch):
    data, out = put_clinic(s3, "clinic"), tmp_path / "out"
    keyed = with_keys(data)
    tokens = run("prepare", keyed, out).tokens()
    assert set(run("prepare", data, out).summary["stages"].values()) == {"cached"}

    denied = refused(keyed.replace("@", "x@"), out, error=UsageError)
    assert "refused access" in denied
    assert "does not exist" in refused("s3://absent/clinic", out, error=UsageError)

    s3.pipe("hospital/clinic/events.csv", b"id,visit,code\n" + b"a,v1,X\n" * 500_000)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    port = int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])
    with servers.failing_link(port, after_bytes=2_500_000) as link:
        lost = refused(
            f"{keyed}?endpoint_url=http://127.0.0.1:{link}", out, error=ConnectionLostError
        )
    assert "events.csv: the connection to the store failed" in lost
    assert_whole(out, tokens)

    def replacing(part, snapshot):
        copy = object_stores.local(part, snapshot)
        if part.name == "visits.csv":  # the subjects are downloaded, and the events are not
            s3.pipe("hospital/clinic/subjects.csv", b"id,birth,death\na,1950-06-16,")
        return copy

    monkeypatch.setattr(extraction, "local", replacing)
    assert "subjects.csv: the object was replaced" in refused(keyed, out)
    events = table(data, "events").blob
    s3.pipe("hospital/clinic/events.csv", b"id,visit,code\n")
    with pytest.raises(DataError, match="the object was replaced"):
        events.fetch(2**20, 100)
    assert_whole(out, tokens)
    assert_nowhere("secret", out, denied, lost)


def _typed(path):
    """As the CDM's own definitions type the columns."""
    rows = pl.read_csv(path, infer_schema=False)
    return rows.with_columns(
        pl.col("^.*_datetime$").str.to_datetime("%F %T"),
        pl.col("^.*_date$").str.to_date("%F"),
        pl.col("^(.*_id|.*_of_birth)$")
        .exclude("^(.*(domain|vocabulary|class|device)_id)$")
        .cast(pl.Int64),
    )


def test_the_omop_demo_is_the_same_from_every_source(public_data, url, s3, tmp_path):
    folder = public_data / "mimic-iv-demo-omop"
    frames = {
        path.stem: _typed(path) for path in folder.glob("*.csv") if path.stat().st_size > 1000
    }
    sqlite, duck = tmp_path / "omop.sqlite", tmp_path / "omop.duckdb"
    for name, rows in frames.items():
        shuffled = rows.sample(fraction=1, shuffle=True, seed=0)
        shuffled.write_database(name, url, engine="adbc")
        shuffled.write_database(name, f"sqlite:///{sqlite}")
        shuffled.write_parquet(tmp_path / "rows.parquet")
        execute(duck, f"""CREATE TABLE "{name}" AS FROM '{tmp_path}/rows.parquet'""")
        s3.put_file(folder / f"{name}.csv", f"hospital/omop/{name}.csv")
    assert len(list_parts(url)) == len(frames)

    follow_up = "source.follow_up_ends=end_of_data"
    expected = run("prepare", folder, tmp_path / "csv", follow_up)
    assert expected.summary["ledger"]["visits"]["read"] == 852
    for number, data in enumerate((url, sqlite, duck, "s3://hospital/omop", frames)):
        result = run("prepare", data, tmp_path / str(number), follow_up)
        assert result.summary["ledger"] == expected.summary["ledger"]
        assert result.tokens().equals(expected.tokens())
        assert result.labels().equals(expected.labels())


def test_a_deployments_url_gets_its_password_from_the_worker(monkeypatch):
    from ehrpipe.flows.pipelines import with_password

    whole = "postgresql://analyst:private@127.0.0.1/omop"
    deployed = whole.replace("private", "***")
    with pytest.raises(UsageError, match="set EHRPIPE_DATA_URL"):
        with_password(deployed)
    monkeypatch.setenv("EHRPIPE_DATA_URL", whole)
    assert with_password(deployed) == whole
    with pytest.raises(UsageError, match="set EHRPIPE_DATA_URL"):
        with_password("postgresql://analyst:***@127.0.0.1/other")


def test_a_flow_that_is_called_with_a_password_does_not_store_it():
    from ehrpipe.flows import pipelines

    stored = pipelines.score.serialize_parameters({"data": "postgresql://me:private@127.0.0.1/a"})
    assert stored == {"data": "postgresql://me:***@127.0.0.1/a"}


def test_a_deployment_reads_a_bucket_and_prefect_stores_no_secret(s3, url, config, tmp_path):
    data = with_keys(put_clinic(s3, "deployed"))
    sql(url, CLINIC)
    machine = Machine(tmp_path)
    aws = {name: os.environ[name] for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED")}
    options = ("--data", data, "--out", tmp_path / "out", "--port", 0)
    with machine.ehrpipe("serve", *options, PREFECT_WORKER_QUERY_SECONDS="1", **aws) as serve:
        api = Api(serve)
        started = api.start("validate/on-demand")
        options = (url, "--out", tmp_path / "other", "--config", config)
        with machine.ehrpipe("validate", *options, PREFECT_API_URL=api.url) as command:
            assert command.wait() == 0, command.output
        assert api.ended(started)["state_name"] == "Completed", api.log(started)
        stored = {run["parameters"]["data"] for run in api.find("flow_runs")}
    assert stored == {"s3://***@hospital/deployed", url.replace(servers.PASSWORD, "***")}
    for secret in (servers.PASSWORD, servers.S3_KEY, quote(servers.S3_SECRET, safe="")):
        assert_nowhere(secret, tmp_path, serve.output, command.output)
