"""The GPU's path through training and scoring, as far as a machine without one can follow it."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

from ehrpipe.model.behrt import survival
from ehrpipe.model.behrt.devices import window_rule
from ehrpipe.model.behrt.network import Behrt
from ehrpipe.model.behrt.optimiser import Optimiser
from ehrpipe.model.behrt.predictor import BehrtPredictor
from ehrpipe.model.behrt.survival import SurvivalLoss, plan_folds
from ehrpipe.model.risks import time_bins
from ehrpipe.tensors.labels import outcome_columns
from ehrpipe.tensors.loader import ShardGroups
from tests.model.gpu_checks import pretraining
from tests.model.meta_device import META, stand_in_gpu
from tests.model.models import EACH_CHOICE, TINY, every_visit, save_random_model, trained
from tests.tensors.cohorts import prepare, random_subjects, shard_of, vocabulary_of, with_details

# torch works out each `meta` shape in Python, and takes seconds to load the code for that.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Two outcomes, of which the first has a competing cause."""
    one = prepare(tmp_path_factory.mktemp("meta"), with_details(random_subjects(20)), causes=2)
    for path in one.labels:
        labels = pq.read_table(path)
        for first, second in zip(outcome_columns(0), outcome_columns(1), strict=True):
            labels = labels.append_column(second, labels[first])
        pq.write_table(labels, path)
    return replace(one, outcomes=("first", "second"), outcome_causes=(2, 1))


def network_and_batch(prepared, settings):
    network = Behrt(settings, vocabulary_of(), time_bins((30, 365)), prepared.outcome_causes)
    rule = window_rule(settings, META)
    [group] = ShardGroups(prepared, "train", rule, landmarks_only=True)
    return network.to(META), plan_folds(prepared, rule, False).to_learn(group, group.rows)


def step(objective, batch):
    with stand_in_gpu() as gpu:
        optimiser = Optimiser(objective, learning_rate=1e-3, steps_per_epoch=2, epochs=1)
        loss, terms = optimiser.step(batch, 0, 1.0)
    assert not gpu.read_backs, "the step read a value back"
    assert loss.is_meta and terms > 0


@pytest.mark.parametrize("settings", [*EACH_CHOICE, replace(TINY, whole_record=False)])
def test_a_step_leaves_no_tensor_on_the_host_and_reads_none_back(prepared, settings):
    network, item = network_and_batch(prepared, settings)
    step(SurvivalLoss([network]), item)
    objective, batch = pretraining(prepared, settings)
    step(objective.to(META), batch)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda loss: loss * torch.ones(len(loss)), "on the host"),
        (lambda loss: loss[torch.arange(len(loss))], "on the host"),
        (lambda loss: loss / loss.max().item(), "read a value back"),
        (lambda loss: loss if loss.isfinite().all() else None, "read a value back"),
        (lambda loss: loss * len(loss.tolist()), "read a value back"),
        (lambda loss: loss[loss > 0], "nonzero"),
    ],
)
def test_the_stand_in_catches_a_fault_that_is_put_into_the_loss(
    prepared, monkeypatch, fault, message
):
    network, item = network_and_batch(prepared, TINY)
    sound = survival.hazard_loss
    monkeypatch.setattr(survival, "hazard_loss", lambda *arguments: fault(sound(*arguments)))
    with pytest.raises((AssertionError, NotImplementedError), match=message):
        step(SurvivalLoss([network]), item)


def test_networks_that_cross_validate_take_such_a_step_too(prepared):
    folds = plan_folds(prepared, TINY.window, True)
    [group] = ShardGroups(prepared, folds.learning_splits, TINY.window, landmarks_only=True)
    networks = [network_and_batch(prepared, TINY)[0] for _ in range(folds.count)]
    assert len(networks) > 1
    # One window, so that the network of its fold has nothing to learn from.
    step(SurvivalLoss(networks), folds.to_learn(group, group.rows[:1]))


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_a_whole_training_reads_back_no_more_often_for_taking_more_steps(prepared, tmp_path):
    def read_backs(batch_tokens):
        with stand_in_gpu() as gpu:
            trained(tmp_path / str(batch_tokens), prepared, epochs=1, batch_tokens=batch_tokens)
        return gpu.read_backs

    assert read_backs(32) == read_backs(4096) > 0


@pytest.mark.parametrize("settings", EACH_CHOICE)
def test_scoring_reads_back_only_its_result(tmp_path, settings):
    shard = shard_of(with_details(random_subjects(5)))
    visits, saved = every_visit(shard), save_random_model(tmp_path, settings)
    with stand_in_gpu() as gpu:
        predictor = BehrtPredictor.load(saved)
        results = predictor.logits(shard, visits), predictor.embeddings(shard, visits)
    assert gpu.read_backs == 2
    assert [len(result) for result in results] == [len(visits)] * 2
