import io
import json
import os
import shutil
import signal
import socket
import sqlite3
from contextlib import closing, redirect_stdout
from types import SimpleNamespace

import httpx
import pytest

from ehrpipe import export_model, open_run
from ehrpipe.cli import commands
from ehrpipe.engine.request import (
    EvaluateRequest,
    PredictRequest,
    RecalibrateRequest,
    RunRequest,
    Worklist,
)
from tests.flows.cohorts import ENDLESS, MARKER, as_options, files_with_marker, summary_of
from tests.flows.processes import Machine, eventually

pytestmark = pytest.mark.slow


def recorded(machine, out, table, columns, nth=0):
    """Rows of a flow run on this folder, from the database that the server left."""
    with closing(sqlite3.connect(machine.home / "prefect.db")) as database:
        runs = database.execute("select id, parameters from flow_run order by created").fetchall()
        run = [run for run, text in runs if json.loads(text).get("out") == str(out)][nth]
        key = "id" if table == "flow_run" else "flow_run_id"
        return database.execute(f"select {columns} from {table} where {key} = ?", [run]).fetchall()


@pytest.fixture(scope="module")
def pair(tmp_path_factory, good_delivery, bad_delivery):
    """A good and a bad delivery at once, on a PREFECT_HOME that has no database yet."""
    folder = tmp_path_factory.mktemp("pair")
    machine, good, bad = Machine(folder), folder / "good", folder / "bad"
    with (
        machine.ehrpipe("run", good_delivery, "--out", good) as passed,
        machine.ehrpipe("run", bad_delivery, "--out", bad) as failed,
    ):
        assert passed.wait() == 0, passed.output
        assert failed.wait() == 3, failed.output
        assert passed.family() == failed.family() == []
    return SimpleNamespace(machine=machine, good=good, bad=bad, passed=passed, failed=failed)


def test_every_job_is_a_task_of_one_completed_flow_run(pair):
    outputs = json.loads((pair.good / "runs" / "000001.json").read_text())["outputs"]
    tasks = dict(recorded(pair.machine, pair.good, "task_run", "name, state_name"))
    assert "train" in tasks
    assert tasks == dict.fromkeys(outputs, "Completed")
    assert recorded(pair.machine, pair.good, "flow_run", "state_name") == [("Completed",)]


def edges(machine, out, nth=0):
    tasks = recorded(machine, out, "task_run", "id, name, task_inputs", nth)
    names = {run: name for run, name, _ in tasks}
    return {
        name: {names[upstream["id"]] for upstream in json.loads(inputs).get("wait_for", [])}
        for _, name, inputs in tasks
    }


def test_each_task_names_the_tasks_that_it_depends_on(pair):
    graph = edges(pair.machine, pair.good)
    assert graph["ingest/000"] == {name for name in graph if name.startswith("read/")}
    assert graph["tokens/000"] >= {"ingest/000", "vocabulary"}
    assert graph["train"] >= {"shards/000", "labels/000"}
    assert "validate" in graph["shards/000"]
    assert all(upstream for name, upstream in graph.items() if not name.startswith("read/"))


def test_a_flow_run_is_named_for_its_data_and_task(pair, good_delivery):
    names = recorded(pair.machine, pair.good, "flow_run", "name")
    assert names == [(f"{good_delivery.name}, mortality",)]


def test_a_run_leaves_its_verdict_ledger_and_metrics(pair):
    keys = {key for (key,) in recorded(pair.machine, pair.good, "artifact", "key")}
    assert keys == {"ehrpipe-verdict", "ehrpipe-ledger", "ehrpipe-metrics"}


def test_a_failed_validation_fails_the_flow_and_still_leaves_its_verdict(pair):
    assert recorded(pair.machine, pair.bad, "flow_run", "state_name") == [("Failed",)]
    artifacts = dict(recorded(pair.machine, pair.bad, "artifact", "key, data"))
    assert set(filter(None, artifacts)) == {"ehrpipe-verdict", "ehrpipe-ledger"}
    assert ("train",) not in recorded(pair.machine, pair.bad, "task_run", "name")


def test_the_terminal_shows_our_lines_and_none_of_prefects(pair):
    progress, _, error = pair.failed.output.partition("error: ")
    assert error.startswith("The data failed validation.")
    assert error.rstrip().endswith("report.html")
    lines = [*progress.splitlines(), *pair.passed.output.partition("\n\n")[0].splitlines()]
    assert [line for line in lines if not line.startswith("[")] == []


def test_no_subject_id_or_bad_cell_reaches_prefect_the_terminal_or_a_report(pair):
    assert MARKER in open_run(pair.good).predictions()["subject_id"][0]
    assert "unreadable_time" in pair.failed.output
    assert len(recorded(pair.machine, pair.bad, "log", "message")) > 10
    reports = [out / n for out in (pair.good, pair.bad) for n in ("report.html", "summary.json")]
    assert files_with_marker(pair.machine.home, *reports) == []
    assert MARKER not in pair.passed.output + pair.failed.output


@pytest.fixture(scope="module")
def later(pair, good_delivery):
    """What the other commands print, as they run one after another on the good folder's model."""
    folder, printed = pair.machine.folder, io.StringIO()
    model, new = folder / "model.zip", folder / "new.zip"
    export_model(pair.good, model)
    with pair.machine.here(), redirect_stdout(printed):
        commands.run(RunRequest(good_delivery, pair.good))
        commands.predict(PredictRequest(good_delivery, pair.good, folder / "s.csv"), Worklist())
        commands.recalibrate(RecalibrateRequest(good_delivery, model, new))
        commands.evaluate(EvaluateRequest(good_delivery, new, folder / "evaluated"))
    return printed.getvalue()


def test_a_second_run_reruns_nothing_and_shows_the_same_graph_as_cached(pair, later):
    stages = summary_of(pair.good)["stages"]
    assert "train" in stages
    assert set(stages.values()) == {"cached"}
    assert set(recorded(pair.machine, pair.good, "task_run", "state_name", 1)) == {("Cached",)}
    assert edges(pair.machine, pair.good, 1) == edges(pair.machine, pair.good)


def test_the_commands_for_a_trained_model_are_flows_that_name_no_patient(pair, later):
    folder = pair.machine.folder
    assert (
        len((folder / "s.csv").read_text().splitlines()) - 1 == summary_of(pair.good)["landmarks"]
    )
    assert "the hazard is multiplied by" in later and "cannot tell" in later
    with closing(sqlite3.connect(pair.machine.home / "prefect.db")) as database:
        query = "select flow.name, state_name from flow_run join flow on flow.id = flow_id"
        runs = set(database.execute(query))
    assert runs >= {
        (f"ehrpipe-{name}", "Completed") for name in ("score", "recalibrate", "evaluate")
    }
    assert files_with_marker(pair.machine.home, folder / "evaluated" / "report.html") == []


@pytest.mark.parametrize("mistake", ["folder", "setting"])
def test_a_mistake_in_the_request_comes_before_any_server(tmp_path, good_delivery, mistake):
    machine = Machine(tmp_path)
    request = [tmp_path / "absent"] if mistake == "folder" else [good_delivery, "--set=modle.x=1"]
    output = machine.finish("run", *request, "--out", tmp_path / "out", code=2)
    assert output.startswith("error: ")
    assert not machine.home.exists()


def test_a_server_named_in_the_profile_is_used_and_its_absence_explained(tmp_path, good_delivery):
    machine = Machine(tmp_path)
    machine.home.mkdir()
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{refusing.getsockname()[1]}/api"
        profile = f'active = "site"\n[profiles.site]\nPREFECT_API_URL = "{url}"\n'
        (machine.home / "profiles.toml").write_text(profile)
        output = machine.finish("validate", good_delivery, "--out", tmp_path / "out", code=2)
    assert f"No Prefect server answers at {url}" in output
    assert not (machine.home / "prefect.db").exists()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_an_interrupted_run_ends_with_130_and_leaves_no_process(pair, good_delivery, sent):
    out = pair.machine.folder / sent.name
    if sent == signal.SIGINT:  # which comes in training, so the data may be prepared already
        shutil.copytree(pair.good, out)
    with pair.machine.ehrpipe("run", good_delivery, "--out", out, *as_options(ENDLESS)) as run:
        run.wait_for("Epoch 1 " if sent == signal.SIGINT else "read: running")
        assert run.listening_on() == {"127.0.0.1"}
        (port,) = {
            c.laddr.port for p in run.family() for c in p.net_connections() if c.status == "LISTEN"
        }
        stranger = httpx.post(
            f"http://127.0.0.1:{port}/api/logs/filter", timeout=120, trust_env=False
        )
        assert stranger.status_code == 401
        os.killpg(run.process.pid, sent)  # as a terminal does
        assert run.wait() == 130, run.output
        assert run.family() == []
    assert run.output.splitlines()[-1].startswith("Interrupted.")
    assert "Traceback" not in run.output
    assert recorded(pair.machine, out, "flow_run", "state_name") == [("Crashed",)]


def test_the_temporary_server_ends_after_the_command_is_killed(pair, good_delivery, tmp_path):
    with pair.machine.ehrpipe("run", good_delivery, "--out", tmp_path, *as_options(ENDLESS)) as run:
        run.wait_for("read: running")
        assert len(run.family()) > 1
        run.process.kill()
        run.wait()
        eventually(lambda: not run.family(), "the server has ended")
