import sqlite3
from contextlib import closing

import pytest

import ehrpipe
from tests.flows.cohorts import files_with_marker, summary_of

pytestmark = pytest.mark.slow


def test_evaluating_and_recalibrating_are_flows_that_name_no_patient(
    machine, good_delivery, tmp_path
):
    ehrpipe.run(good_delivery, tmp_path / "out", settings={"model.kind": "linear"})
    model, new, out = (tmp_path / name for name in ("model.zip", "new.zip", "evaluated"))
    ehrpipe.export_model(tmp_path / "out", model)
    for arguments, words in (
        (("recalibrate", "--model", model, "--to", new), "the hazard is multiplied by"),
        (("evaluate", "--model", new, "--out", out, "--from", "2000-01-01"), "cannot tell"),
    ):
        with machine.ehrpipe(*arguments, good_delivery) as command:
            assert command.wait() == 0 and words in command.output, command.output
    assert summary_of(out)["evaluated"]["from"] == "2000-01-01T00:00:00"
    with closing(sqlite3.connect(machine.home / "prefect.db")) as database:
        query = "select flow.name, state_name from flow_run join flow on flow.id = flow_id"
        runs = set(database.execute(query))
    assert runs >= {("ehrpipe-recalibrate", "Completed"), ("ehrpipe-evaluate", "Completed")}
    assert files_with_marker(machine.home, out / "report.html") == []
