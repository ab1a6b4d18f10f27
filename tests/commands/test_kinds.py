"""Each kind of model, from prepared shards to scores."""

import sys

import numpy as np
import pytest

from ehrpipe import api
from ehrpipe.commands.train import fit_ahead
from ehrpipe.engine.executor import Runner
from ehrpipe.errors import UsageError
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry import history
from ehrpipe.store.folder import Folder
from ehrpipe.tensors.shards import open_shard
from tests.deliveries import QUICK_MODEL, run
from tests.report.summaries import Page

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def out(simulated, tmp_path_factory):
    out = tmp_path_factory.mktemp("kinds") / "out"
    run("prepare", simulated, out, *QUICK_MODEL, "model.kind=blend")
    return out


def without_lightgbm(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)


def train(out, *settings):
    return api.train(out, run=1, settings=settings)


def first_shard(out):
    folder = Folder.open(out)
    return open_shard(history.latest_passed(folder, "shards").entries(folder, "shards")[0].folder)


def test_a_blend_is_the_weighted_mean_of_its_members_and_the_report_shows_them_all(out):
    summary = train(out, "evaluation.baselines=true").summary
    model, horizon = summary["model"], summary["metrics"]["horizons"]["365"]
    assert model["members"] == model["in_use"] == ["behrt", "linear", "boosted"]
    assert [member["name"] for member in horizon["members"]] == model["members"]
    assert len(horizon["baselines"]) == 2
    assert model["reason"] in Page((out / "report.html").read_text()).sections["performance"]

    scorer, shard, visits = Scorer(out / model["folder"]), first_shard(out), np.arange(20)
    logits = [member.logits(shard, visits) for member in scorer.members.values()]
    assert scorer.weights == model["weights"]
    mean = np.average(logits, axis=0, weights=[*scorer.weights.values()])
    np.testing.assert_allclose(scorer.logits(shard, visits), mean, atol=1e-5)
    assert scorer.embeddings(shard, visits).shape == (20, 32)


@pytest.mark.parametrize("kind", ["linear", "boosted"])
def test_a_family_alone_scores_and_explains_itself_without_lightgbm(
    simulated, out, kind, monkeypatch
):
    result = train(out, f"model.kind={kind}")
    assert "train" not in result.summary["stages"]
    without_lightgbm(monkeypatch)
    scores = api.predict(simulated, out).join(
        result.predictions(), ["subject_id", "prediction_time"]
    )
    assert len(scores) == len(result.labels())
    np.testing.assert_array_equal(scores["risk_365d"], scores["risk_365d_right"])

    scorer, shard = Scorer(out / result.summary["model"]["folder"]), first_shard(out)
    [(code, change)] = scorer.explain(shard, 0, top=1)
    assert code in shard.codes[: shard.visit_offsets[1]]
    assert change != 0
    with pytest.raises(UsageError, match="no embeddings"):
        scorer.embeddings(shard, np.arange(2))


def test_behrt_is_the_network_alone(out):
    summary = train(out, "model.kind=behrt").summary
    assert "fit" not in summary["stages"]
    assert Scorer(out / summary["model"]["folder"]).weights == {"behrt": 1}


def test_without_lightgbm_a_blend_says_what_it_left_out(out, monkeypatch):
    without_lightgbm(monkeypatch)
    model = train(out, "training.seed=5").summary["model"]
    assert model["members"] == ["behrt", "linear"]
    assert "LightGBM" in model["left_out"]["boosted"]
    assert "left out the boosted trees" in Page((out / "report.html").read_text()).text
    with pytest.raises(UsageError, match="pip install lightgbm"):
        train(out, "training.seed=5", "model.kind=boosted")


def test_trees_fitted_beside_a_locked_folder_reach_a_machine_without_lightgbm(
    simulated, tmp_path, monkeypatch
):
    run("prepare", simulated, tmp_path, *QUICK_MODEL, "model.kind=boosted")
    folder = Folder.open(tmp_path)
    with folder.locked("train"):
        fit_ahead(folder, history.latest_passed(folder, "shards"), Runner())
    without_lightgbm(monkeypatch)
    summary = api.train(tmp_path).summary
    assert (summary["stages"]["fit"], summary["model"]["in_use"]) == ("cached", ["boosted"])
