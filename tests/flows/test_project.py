from ehrpipe.flows.project import project_text

from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from tests.deliveries import ROOT


def test_prefect_yaml_is_what_serve_deploys():
    remedy = "run: python -m ehrpipe.flows.project > prefect.yaml"
    assert (ROOT / "prefect.yaml").read_text() == project_text(), remedy


def test_the_pin_of_a_parent_that_died_lapses(tmp_path):
    out = Folder.create(tmp_path)
    records.pin(out, "dead", "000001", seconds=-1)
    records.pin(out, "waiting", "000002", seconds=3600)
    assert records.pinned_runs(out) == {"000002"}
