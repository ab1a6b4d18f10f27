"""Against one `ehrpipe serve`: a real server, two workers and `prefect deploy --all`.

A worker takes ten seconds to start a run. So a test whose rule needs no worker calls the flow here,
with the parameters of its deployment.
"""

import base64
import json
import os
import shutil
import signal
import socket
import sqlite3
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import polars as pl
import psutil
import pytest
from ehrpipe.flows import hosting, pipelines

import ehrpipe
from ehrpipe import promote, validate
from ehrpipe.commands.upkeep import clean
from ehrpipe.errors import DataError, UsageError
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from tests.deliveries import LINEAR
from tests.flows.api import Api
from tests.flows.cohorts import ENDLESS, MARKER, deliver, files_with_marker, summary_of
from tests.flows.processes import Machine, eventually, on_log_line

pytestmark = pytest.mark.slow

WEEKLY = "pipeline/weekly"
BRISK = {"PREFECT_WORKER_QUERY_SECONDS": "1"}


@pytest.fixture(scope="module")
def site(tmp_path_factory, machine, good_delivery):
    out = tmp_path_factory.mktemp("site") / "out"
    options = ["--data", good_delivery, "--out", out, "--port", 0]
    with machine.ehrpipe("serve", *options, **BRISK) as serve:
        api = Api(serve)
        deployed = api.find("deployments")
        api.unschedule()
        yield SimpleNamespace(api=api, out=out, serve=serve, deployed=deployed)

        # It is stopped in the middle of a run, which must end too.
        stopped = api.start(WEEKLY, overrides=ENDLESS)
        trainer_of(out)
        os.killpg(serve.process.pid, signal.SIGINT)
        assert serve.wait() == 130
        assert serve.family() == []
        assert list(out.glob("pins/flow-run-*")) == []
        with closing(sqlite3.connect(next(machine.home.rglob("prefect.db")))) as database:
            query = database.execute(
                "SELECT state_type FROM flow_run WHERE id = ?", [stopped["id"]]
            )
            assert query.fetchone()[0] in ("CRASHED", "CANCELLED", "FAILED")
        assert files_with_marker(machine.home, serve.log) == []


def trainer_of(out):
    def holder():
        try:
            found = json.loads((out / ".holder").read_text())
        except FileNotFoundError:
            return None
        return found["command"] == "train" and psutil.Process(found["pid"])

    return eventually(holder, "training holds the lock")


@pytest.fixture(scope="module")
def weekly(site):
    run = site.api.ended(site.api.start(WEEKLY))
    assert run["state_name"] == "Completed", site.api.log(run)
    return run


@pytest.fixture
def trained(site, weekly, tmp_path):
    return Path(shutil.copytree(site.out, tmp_path / "out"))


@pytest.fixture(scope="module")
def call(site, machine):
    def flow_run(name, **parameters):
        deployment = site.api.deployment(name)
        flow = getattr(pipelines, deployment["entrypoint"].rpartition(".")[2])
        with machine.here(site.api.url, site.api.password):
            state = flow(**deployment["parameters"] | parameters, return_state=True)
        return site.api.call("GET", f"/flow_runs/{state.state_details.flow_run_id}")

    return flow_run


def test_the_deployments_have_their_pools_schedules_and_typed_parameters(site):
    found = {
        (
            d["entrypoint"].rpartition(".")[2],
            d["work_pool_name"],
            sum(one["active"] for one in d["schedules"]),
        )
        for d in site.deployed
    }
    assert found == {
        ("validate", "cpu", 0),
        ("prepare", "cpu", 0),
        ("pipeline", "cpu", 1),
        ("train", "gpu", 0),
        ("pretrain", "gpu", 0),
        ("score", "cpu", 0),
        ("worklist", "cpu", 0),
        ("night", "cpu", 1),
        ("monitor", "cpu", 1),
    }
    form = site.api.deployment(WEEKLY)["parameter_openapi_schema"]
    types = {name: field.get("type") for name, field in form["properties"].items()}
    assert (types["data"], types["overrides"]) == ("string", "array")
    assert (types["accept_drift"], types["train_timeout_hours"]) == ("boolean", "number")
    assert all(field["description"] for field in form["properties"].values())
    assert all(deployment["parameters"]["wait_seconds"] > 0 for deployment in site.deployed)


def test_the_ui_is_served_with_its_analytics_off(site):
    page = httpx.get(site.api.url.removesuffix("api"), timeout=120, trust_env=False)
    assert "<html" in page.text
    assert site.api.call("GET", "/admin/settings")["server"]["analytics_enabled"] is False


def test_the_server_has_a_password_that_only_its_owner_can_read(site):
    refused = httpx.post(f"{site.api.url}/deployments/filter", timeout=120, trust_env=False)
    assert refused.status_code == 401
    assert site.api.password_file.stat().st_mode & 0o777 == 0o600
    assert site.api.password not in site.serve.output + json.dumps(site.deployed)


def test_another_user_is_told_that_the_server_wants_its_password(site, good_delivery, tmp_path):
    refusal = pytest.raises(UsageError, match="Set PREFECT_API_AUTH_STRING")
    with Machine(tmp_path).here(site.api.url), refusal:
        validate(good_delivery, tmp_path / "out", prefect=True)


def test_only_ehrpipes_own_server_gets_small_counts(site, machine, tmp_path):
    data = deliver(tmp_path / "data", unreadable_visits=7)
    strict = ["validation.max_faulty_share=0"]
    # The owner needs no more than the address. To anyone else, this is some server or other.
    other = Machine(tmp_path).here(site.api.url, site.api.password)
    for user, is_own in ((machine.here(site.api.url), True), (other, False)):
        out = tmp_path / f"out-{is_own}"
        with user, pytest.raises(DataError, match=": 7 of "):
            validate(data, out, settings=strict, prefect=True)
        (run,) = (r for r in site.api.find("flow_runs") if r["parameters"].get("out") == str(out))
        ledger = site.api.artifacts(run)["ehrpipe-ledger"]["data"]
        assert ("7 unreadable_time" in ledger, "&lt;11 unreadable_time" in ledger) == (
            is_own,
            not is_own,
        )
        for text in (run["state"]["message"], site.api.log(run)):
            assert (": 7 of " in text, ": # of # " in text) == (is_own, not is_own)


def test_everything_listens_on_loopback_only(site):
    assert site.serve.listening_on() == {"127.0.0.1"}


def test_the_pipeline_prepares_on_cpu_and_trains_that_run_on_gpu(site, weekly):
    (child,) = site.api.children(weekly)
    assert (weekly["work_pool_name"], child["work_pool_name"]) == ("cpu", "gpu")
    assert (child["state_name"], child["parameters"]["run"]) == ("Completed", "000001")
    assert set(site.api.artifacts(weekly)) == {"ehrpipe-verdict", "ehrpipe-ledger"}
    assert "ehrpipe-metrics" in site.api.artifacts(child)
    assert (site.out / "predictions.parquet").is_file()
    assert list(site.out.glob("pins/*")) == []


def test_the_models_that_are_fitted_beside_the_gpu_have_their_edges(site, weekly):
    tasks = site.api.find("task_runs", flow_runs={"id": {"any_": [weekly["id"]]}})
    names = {task["id"]: task["name"] for task in tasks}
    (linear,) = (task for task in tasks if task["name"] == "fit/linear")
    upstream = {names[edge["id"]] for edge in linear["task_inputs"]["wait_for"]}
    assert upstream >= {"shards/000", "labels/000", "vocabulary"}


def test_a_bad_delivery_fails_trains_nothing_and_keeps_the_last_good_outputs(
    site, call, trained, bad_delivery
):
    predictions = (trained / "predictions.parquet").read_bytes()
    run = call(WEEKLY, data=bad_delivery, out=trained)
    assert (run["state_name"], run["run_count"]) == ("Failed", 1)
    assert "The data failed validation" in run["state"]["message"]
    assert site.api.children(run) == []
    assert "ehrpipe-verdict" in site.api.artifacts(run)
    assert summary_of(trained)["status"] == "failed"
    assert (trained / "predictions.parquet").read_bytes() == predictions


@pytest.fixture(scope="module")
def overtaken(site, call, weekly, tmp_path_factory):
    """While a child that cannot train is queued, a sound run is recorded and `clean` runs."""
    root = Path(shutil.copytree(site.out, tmp_path_factory.mktemp("overtaken") / "out"))
    out, absent = Folder.open(root), f"training.pretrained_from={root / 'absent'}"

    def overtake():
        try:
            records.write_record(out, replace(records.read_record(out, "000002"), id="000004"))
            clean(out)  # which refuses if the lock is held
        finally:
            site.api.call("PATCH", "/work_pools/gpu", {"is_paused": False})

    site.api.call("PATCH", "/work_pools/gpu", {"is_paused": True})
    with on_log_line("Run 000003 goes to", overtake):
        return SimpleNamespace(out=out, run=call(WEEKLY, out=root, overrides=[absent]))


def test_a_waiting_parent_holds_no_lock_and_its_pin_outlasts_clean(overtaken):
    # The current model, the pinned run, the newest at that time, and the training that failed.
    assert records.run_ids(overtaken.out) == ["000002", "000003", "000004", "000005"]
    assert list(overtaken.out.root.glob("pins/*")) == []


def test_the_child_takes_the_pinned_run_and_its_failure_fails_the_parent(site, overtaken):
    assert [child["state_name"] for child in site.api.children(overtaken.run)] == ["Failed"]
    assert overtaken.run["state_name"] == "Failed"
    assert "absent holds no ehrpipe run" in overtaken.run["state"]["message"]


def test_a_child_that_is_killed_fails_its_parent(call, trained):
    with on_log_line("Run 000003 goes to", lambda: trainer_of(trained).kill()):
        run = call(WEEKLY, out=trained, overrides=ENDLESS)
    assert run["state_name"] == "Failed"
    assert "ended as Crashed" in run["state"]["message"]


def test_a_child_that_times_out_is_cancelled_and_fails_its_parent(site, call, trained):
    with on_log_line("Run 000003 goes to", lambda: trainer_of(trained)):
        run = call(WEEKLY, out=trained, overrides=ENDLESS, train_timeout_hours=0.0001)
    assert run["state_name"] == "Failed"
    assert "was cancelled" in run["state"]["message"]
    (child,) = site.api.children(run)
    assert site.api.ended(child)["state_name"] == "Cancelled"
    with Folder.open(trained).locked("test", wait_seconds=300):  # so the training has stopped
        assert list(trained.glob("pins/*")) == []


def test_scoring_uses_the_latest_model_unless_one_is_pinned_and_says_which(site, call, trained):
    out = Folder.open(trained)
    newer = replace(records.read_record(out, "000002"), id="000003")
    newer.summary["model"]["run"] = newer.id
    records.write_record(out, newer)
    promote(trained, newer.id)
    asked = {"000003": [], "000002": ["scoring.model=2"]}
    for model, overrides in asked.items():
        run = call("score/nightly", model=trained, to=trained / f"{model}.csv", overrides=overrides)
        assert run["state_name"] == "Completed", site.api.log(run)
        summary = json.loads((trained / f"{model}.summary.json").read_text())
        assert (summary["run"], summary["scored"]) == (model, summary_of(trained)["landmarks"])
        assert model in site.api.artifacts(run)["ehrpipe-verdict"]["description"]


def test_a_deployment_scores_for_its_configs_task(call, trained, good_delivery, tmp_path):
    ehrpipe.run(good_delivery, trained, settings=LINEAR, task="readmission")
    to, config = tmp_path / "s.csv", tmp_path / "config.yaml"
    config.write_text("task: readmission")
    unchosen = call("score/nightly", model=trained, to=to)
    assert "these tasks: mortality, readmission" in unchosen["state"]["message"]
    assert call("score/nightly", model=trained, to=to, config=config)["state_name"] == "Completed"
    assert json.loads(to.with_suffix(".summary.json").read_text())["task"]["name"] == "readmission"


def test_a_program_gives_a_flow_its_parameters_by_position(
    site, machine, weekly, good_delivery, tmp_path
):
    to = tmp_path / "s.parquet"
    with machine.here(site.api.url, site.api.password):
        summary = pipelines.score(good_delivery, site.out, to, True, True)
    scores = pl.read_parquet(to)
    assert summary["scored"] == scores["subject_id"].n_unique() and "embedding" in scores


def test_the_deployments_that_no_schedule_starts_still_run(call, trained):
    assert call("prepare/nightly", out=trained)["state_name"] == "Completed"
    lists = {"model": trained, "folder": trained / "lists", "as_of": "2150-02-01"}
    assert call("worklist/nightly", **lists, accept_drift=True)["state_name"] == "Completed"
    assert (trained / "lists" / "2150-02-01.csv").is_file()
    assert call("pretrain/gpu", out=trained)["state_name"] == "Completed"
    assert (trained / "tasks" / "pretraining" / "report.html").is_file()


def test_a_deployment_waits_for_the_lock(call, trained):
    with ExitStack() as holder, on_log_line("Waiting for `ehrpipe test`", holder.close):
        holder.enter_context(Folder.open(trained).locked("test"))
        assert call("validate/on-demand", out=trained)["state_name"] == "Completed"


def test_a_deployment_refuses_a_relative_path(call, monkeypatch):
    monkeypatch.setattr(pipelines, "deployment", SimpleNamespace(id="as on a worker"))
    run = call("prepare/nightly", out="out")
    assert run["state_name"] == "Failed"
    assert 'out: "out" is relative' in run["state"]["message"]


@pytest.fixture(scope="module")
def faults(site, tmp_path_factory):
    login = {"PREFECT_API_URL": site.api.url, "PREFECT_API_AUTH_STRING": site.api.password}
    machine = Machine(tmp_path_factory.mktemp("faults"), **login)
    script = Path(__file__).with_name("faulty.py")
    with machine.python("-P", script, machine.folder / "out", MARKER) as flow:
        assert flow.wait() == 0, flow.output
    report = json.loads((machine.folder / "out" / "report.json").read_text())
    return SimpleNamespace(home=machine.home, output=flow.output, **report)


def test_an_io_fault_is_retried_and_no_other_error_is(faults):
    assert faults.attempts == {"io": 3, "data": 1, "bug": 1, "sound": 1}
    assert faults.outcomes == {
        "io": "Entry",
        "data": "DataError",
        "bug": "EhrpipeError",
        "sound": "Entry",
    }


def test_as_many_jobs_run_at_once_as_there_are_workers(faults):
    assert faults.most_at_once == 2


def test_a_librarys_error_that_quotes_a_cell_is_withheld_from_prefect(site, faults):
    (run,) = site.api.find("flow_runs", flows={"name": {"any_": ["faulty"]}})
    assert "ValueError at" in run["state"]["message"]
    assert MARKER not in json.dumps(run) + site.api.log(run) + faults.output
    (pickled,) = faults.home.glob("storage/*")  # Prefect keeps a failed flow's exception
    assert b"ValueError at" in base64.b64decode(pickled.read_bytes())
    assert MARKER.encode() not in base64.b64decode(pickled.read_bytes())


def test_a_port_in_use_is_explained():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UsageError, match="Choose another with --port"),
        hosting.running_server("full", taken.getsockname()[1]),
    ):
        pass
