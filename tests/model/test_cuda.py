from dataclasses import replace

import numpy as np
import pytest
import torch

from ehrpipe.model.devices import prefetched
from ehrpipe.model.scoring import Scorer
from ehrpipe.training.losses import SurvivalLoss
from ehrpipe.training.optimiser import Optimiser
from tests.model.models import (
    EVERY_MODEL,
    TINY,
    every_visit,
    history_of,
    random_model,
    save_random_model,
    survival_batch,
    trained,
)
from tests.tensors.cohorts import Subject, Visit, prepare, random_subjects, shard_of, with_details

NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])


@on_gpu
def test_a_gpu_gives_the_risks_of_the_cpu(tmp_path, device):
    shard = shard_of(with_details(random_subjects(30)))
    for case in EVERY_MODEL:
        saved = save_random_model(tmp_path, *case.values)
        risks = [Scorer(saved, d).risks(shard, every_visit(shard)) for d in ("cpu", device)]
        np.testing.assert_allclose(*risks, atol=1e-4, err_msg=case.id)


@on_both
def test_a_visit_of_512_tokens_under_bf16_gives_nearly_the_float32_loss(tmp_path, device):
    settings = replace(TINY, max_length=1024)
    visit = Visit([5 + i % 35 for i in range(512)], label=(9.0, 1))
    batch = survival_batch(prepare(tmp_path, with_details([Subject([visit])])), settings)
    objective = SurvivalLoss([random_model(settings)]).to(device)
    with torch.autocast(device, dtype=torch.bfloat16):
        loss, _ = objective(batch)
    loss.backward()
    assert loss.item() == pytest.approx(objective(batch)[0].item(), rel=0.03)
    assert all(weight.grad.isfinite().all() for weight in objective.parameters())


@on_gpu
def test_a_step_never_waits_for_the_gpu(tmp_path, device):
    batch = survival_batch(prepare(tmp_path, with_details(random_subjects(20))), TINY)
    objective = SurvivalLoss([random_model(TINY)]).to(device).train()
    optimiser = Optimiser(objective, learning_rate=1e-3, steps_per_epoch=2, epochs=1)
    optimiser.step(batch, 0, 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss, _ = optimiser.step(batch, 1, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@on_gpu
def test_training_on_a_gpu_reaches_the_loss_of_the_cpu(tmp_path, device):
    prepared = prepare(tmp_path, random_subjects(400, hazard_ratio=5))
    on_cpu, on_device = (
        history_of(trained(tmp_path / name, prepared, device=name, pretraining_epochs=1))
        for name in ("cpu", device)
    )
    assert on_device["device"] == "cuda"
    expected = on_cpu["epochs"][-1]["tuning_loss"]
    assert on_device["epochs"][-1]["tuning_loss"] == pytest.approx(expected, rel=0.03)


def test_prefetching_keeps_the_order_and_passes_errors_on():
    def items():
        yield from (1, 2, 3)
        raise OSError("the disk is gone")

    fetched = []
    with pytest.raises(OSError, match="disk"):
        for item in prefetched(items(), torch.device("cuda")):
            fetched.append(item)
    assert fetched == [1, 2, 3]
