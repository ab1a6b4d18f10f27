"""A hospital's nights, on `ehrpipe serve` and PostgreSQL."""

import json
import os
import threading
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest
from ehrpipe.flows import alerts, pipelines

from ehrpipe.errors import DataError, UsageError
from ehrpipe.registry.issued import list_issued
from tests import servers
from tests.deliveries import LINEAR
from tests.flows import wards
from tests.flows.api import Api
from tests.flows.cohorts import MARKER, files_with_marker
from tests.flows.processes import Machine, eventually

pytestmark = pytest.mark.slow

NIGHT, SECRET = "night/nightly", "T0pS3cretHook"
BRISK = {
    "PREFECT_WORKER_QUERY_SECONDS": "1",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "2",
    "PREFECT_SERVER_SERVICES_LATE_RUNS_AFTER_SECONDS": "5",
}
PATHS = (f"/{SECRET}", "/apprise")
TABLES = {"mortality": "risks", "readmission": "risks_readmission"}


@contextmanager
def webhook():
    """Yields its address, and the messages that it has received by path."""
    received = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.setdefault(self.path, []).append(message.get("text") or message["message"])
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


class Hospital:
    def __init__(self, stack, folder):
        server, self.restart = stack.enter_context(servers.restartable_postgres())
        self.url, self.out, self.machine = f"{server}/postgres", folder / "out", Machine(folder)
        self.load(wards.tables(MARKER))
        wards.train_both(self.url, self.out, folder / "config.yaml")
        address, self.received = stack.enter_context(webhook())
        self.hooks = [f"http://{address}/{SECRET}", f"json://{address}/apprise"]
        options = ["--data", self.url, "--out", self.out, "--config", folder / "config.yaml"]
        options += ["--to", f"{self.url}?table=risks", "--port", 0]
        options += [f"--notify={hook}" for hook in self.hooks]
        self.serve = stack.enter_context(self.machine.ehrpipe("serve", *options, **BRISK))
        self.api = Api(self.serve)
        self.api.unschedule()

    def load(self, tables):
        for name, rows in tables.items():
            rows.write_database(name, self.url, engine="adbc", if_table_exists="replace")

    def connect(self):
        import psycopg

        return closing(psycopg.connect(self.url))

    def rows(self, query):
        with self.connect() as link:
            return link.execute(query).fetchall()

    def written_back(self):
        """By task, the last day that is scored and the run of the model."""
        query = "SELECT max(prediction_time)::date::text, left(max(model), 6) FROM "
        return {task: self.rows(query + table)[0] for task, table in TABLES.items()}

    def lists(self):
        files = sorted((self.out / "worklists").rglob("????-??-??.csv"))
        return {str(path.relative_to(self.out / "worklists")): path.read_text() for path in files}

    def night(self, day):
        return self.api.scheduled(NIGHT, as_of=day, top=5)

    def completes(self, run):
        assert self.api.ended(run)["state_name"] == "Completed", self.api.log(run)

    def told(self, words):
        def messages():
            found = [[m for m in self.received.get(p, ()) if words in m] for p in PATHS]
            return all(found) and found[0][0]

        return eventually(messages, f"both receivers were told '{words}'")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not servers.program("postgres"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("there is no PostgreSQL")
    with ExitStack() as stack:
        yield Hospital(stack, tmp_path_factory.mktemp("hospital"))


def a_database_restart_during_the_read_costs_nothing(site):
    with site.connect() as writer:
        writer.execute("LOCK TABLE events")
        run = site.night("2020-12-01")
        eventually(lambda: site.rows("SELECT 1 FROM pg_locks WHERE NOT granted"), "it is reading")
        site.restart()
    site.completes(run)
    eventually(lambda: "Trying again" in site.api.log(run), "its log has arrived")
    assert list(site.lists()) == ["2020-12-01.csv", "readmission/2020-12-01.csv"]
    assert site.written_back() == {
        "mortality": ("2020-12-01", "000001"),
        "readmission": ("2020-12-01", "000002"),
    }


def a_stopped_feed_is_told_and_replaces_nothing(site):
    before, events = (site.lists(), site.written_back()), wards.tables(MARKER)["events"]
    site.load({"events": events.filter(pl.col("time").dt.month() < 10)})
    run = site.api.ended(site.night("2020-12-02"))
    assert run["state_name"] == "Failed" and "feed_running:events" in run["state"]["message"]
    assert "failed for mortality, readmission" in site.told(f"ehrpipe-{NIGHT}: Failed.")
    assert (site.lists(), site.written_back()) == before
    site.load({"events": events})


def a_night_that_no_worker_takes_is_late_and_then_missing(site):
    api = site.api
    assert not any("Missing" in message for message in site.received["/apprise"])
    api.call("PATCH", "/work_pools/cpu", {"is_paused": True})
    site.received.clear()
    api.add_schedule(NIGHT, {"interval": 8})
    # As on a server of one's own, after a schedule has changed.
    login = {"PREFECT_API_URL": api.url, "PREFECT_API_AUTH_STRING": api.password}
    hooks = {alerts.VARIABLE: " ".join(site.hooks)}
    with site.machine.python("-m", "ehrpipe.flows.alerts", **login, **hooks) as again:
        assert again.wait() == 0 and SECRET not in again.output, again.output
    site.told(f"ehrpipe-{NIGHT}: Late.")
    site.told(f"ehrpipe-{NIGHT}: Missing.")
    late = api.find("flow_runs", flow_runs={"state": {"name": {"any_": ["Late"]}}})[0]
    crashed = {"state": {"type": "CRASHED"}, "force": True}  # as a worker says of a killed run
    api.call("POST", f"/flow_runs/{late['id']}/set_state", crashed)
    api.unschedule()
    site.told(f"ehrpipe-{NIGHT}: Crashed.")
    api.call("PATCH", "/work_pools/cpu", {"is_paused": False})


def the_night_after_a_retraining_uses_the_new_model(site):
    first = site.lists()
    changes = [*LINEAR, "splits.seed=1", "scoring.promotion=always"]
    site.completes(site.api.start("pipeline/weekly", overrides=changes))
    site.completes(site.night("2020-12-03"))
    assert site.written_back() == {
        "mortality": ("2020-12-03", "000004"),
        "readmission": ("2020-12-03", "000002"),
    }
    assert site.lists().items() > first.items() and len(site.lists()) == 4
    issued = list_issued(site.out).group_by("task", "kind").agg(pl.col("as_of").dt.day().unique())
    assert [sorted(days) for days in issued["as_of"]] == [[1, 3]] * 4


def test_no_failure_goes_untold_and_no_good_list_is_lost(site):
    a_database_restart_during_the_read_costs_nothing(site)
    a_stopped_feed_is_told_and_replaces_nothing(site)
    a_night_that_no_worker_takes_is_late_and_then_missing(site)
    the_night_after_a_retraining_uses_the_new_model(site)

    assert MARKER not in json.dumps(site.received)
    assert files_with_marker(site.machine.home, site.serve.log) == []
    logs = [site.serve.log, *site.machine.home.glob("prefect.db*")]
    for secret in (SECRET, servers.PASSWORD):
        assert [path for path in logs if secret.encode() in path.read_bytes()] == []


def test_the_monitor_looks_at_every_task_and_names_those_that_fail(site):
    asked = site.api.deployment("monitor/weekly")["parameters"] | {"data": site.url}
    with site.machine.here(site.api.url, site.api.password), pytest.raises(DataError) as caught:
        pipelines.monitor(**asked, from_date="2020-01-01", min_events=5, min_auc=0.99)
    for task in wards.TASKS:
        assert f'The task "{task}" failed.' in str(caught.value)
        assert (site.out / "monitor" / "tasks" / task / "monitor.html").is_file()


def test_setting_up_again_changes_only_what_differs(site):
    def stored():
        automations = {one["name"]: one["updated"] for one in site.api.find("automations")}
        return automations, [block["name"] for block in site.api.find("block_documents")]

    site.api.add_schedule(NIGHT, {"cron": "0 5 * * 1-5", "timezone": "UTC"})
    with site.machine.here(site.api.url, site.api.password):
        alerts.tell(alerts.receivers(site.hooks[:1]))
        first = stored()
        alerts.tell(alerts.receivers(site.hooks[:1]))
    assert stored() == first and list(map(len, first)) == [2, 1]
    (watch,) = (one for one in site.api.find("automations") if "missing" in one["name"])
    assert watch["trigger"]["within"] == timedelta(days=3 * 1.25).total_seconds()  # the weekend
    site.api.unschedule()


def test_a_url_that_nobody_could_receive_is_refused_without_being_shown():
    with pytest.raises(UsageError, match="URL 2 is neither") as caught:
        alerts.receivers(["http://127.0.0.1/hook", f"htps://127.0.0.1/{SECRET}"])
    assert SECRET not in str(caught.value)
