"""What must hold on a real GPU. Each check takes an empty folder and a device's name.

test_cuda.py runs them under pytest, and benchmarks/gpu.py on an image that has no pytest.
"""

from dataclasses import replace

import numpy as np
import torch

from ehrpipe.model.behrt.devices import mixed_precision, prefetched
from ehrpipe.model.behrt.masked_codes import MaskedCodeLoss
from ehrpipe.model.behrt.optimiser import Optimiser
from ehrpipe.model.behrt.survival import SurvivalLoss
from ehrpipe.model.pretrained.trainer import TimeToEventLoss
from ehrpipe.model.scoring import Scorer
from tests.model.models import (
    EACH_CHOICE,
    EVERY_MODEL,
    TINY,
    every_visit,
    history_of,
    pretrained,
    random_model,
    random_pretrained,
    save_random_model,
    survival_batch,
    trained,
)
from tests.tensors.cohorts import Subject, Visit, prepare, random_subjects, shard_of, with_details


def pretraining(corpus, settings):
    """The objective that goes with these settings, and a batch for it."""
    if settings.encoder == "steps":
        network, future = random_pretrained(settings, corpus)
        return TimeToEventLoss(network), future
    return MaskedCodeLoss(random_model(settings).encoder), survival_batch(corpus, settings)[0]


def every_model_gives_the_risks_of_the_cpu(folder, device):
    shard = shard_of(with_details(random_subjects(30)))
    for settings in EVERY_MODEL:
        saved = save_random_model(folder, settings)
        risks = [Scorer(saved, d).risks(shard, every_visit(shard)) for d in ("cpu", device)]
        np.testing.assert_allclose(*risks, atol=1e-4, err_msg=str(settings))


def a_visit_of_512_tokens_under_bf16_gives_nearly_the_float32_loss(folder, device):
    visit = Visit([5 + i % 35 for i in range(512)], label=(9.0, 1))
    prepared = prepare(folder, with_details([Subject([visit])]))
    for settings in (replace(short, max_length=1024) for short in EACH_CHOICE):
        batch = survival_batch(prepared, settings)
        objective = SurvivalLoss([random_model(settings)]).to(device)
        with torch.autocast(device, dtype=torch.bfloat16):
            loss, _ = objective(batch)
        loss.backward()
        exact = objective(batch)[0].item()
        np.testing.assert_allclose(loss.item(), exact, rtol=0.03, err_msg=str(settings))
        assert all(weight.grad.isfinite().all() for weight in objective.parameters()), settings


def training_reaches_the_loss_of_the_cpu(folder, device):
    prepared = prepare(folder, random_subjects(400, hazard_ratio=5))
    for fit in (pretrained, trained):
        on_cpu, on_device = (
            history_of(fit(folder / f"{fit.__name__}-{name}", prepared, device=name))
            for name in ("cpu", device)
        )
        assert on_device["device"] == device
        losses = (history["epochs"][-1]["tuning_loss"] for history in (on_device, on_cpu))
        np.testing.assert_allclose(*losses, rtol=0.03)


def no_step_of_any_model_waits_for_the_gpu(folder, device):
    prepared = prepare(folder, with_details(random_subjects(20)))
    for settings in EACH_CHOICE:
        item, network = survival_batch(prepared, settings), random_model(settings)
        for objective, batch in ((SurvivalLoss([network]), item), pretraining(prepared, settings)):
            objective.to(device).train()
            optimiser = Optimiser(objective, learning_rate=1e-3, steps_per_epoch=2, epochs=1)
            optimiser.step(batch, 0, 1.0)
            torch.cuda.set_sync_debug_mode("error")
            try:
                loss, _ = optimiser.step(batch, 1, 1.0)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert loss.isfinite(), settings


def attention_runs_in_a_fused_kernel_that_is_not_cudnn(folder, device):
    prepared = prepare(folder, random_subjects(20))
    for settings in EVERY_MODEL:
        objective = SurvivalLoss([random_model(settings)]).to(device)
        host = torch.profiler.ProfilerActivity.CPU
        with (
            torch.profiler.profile(activities=[host]) as run,
            mixed_precision(torch.device(device)),
            torch.compiler.set_stance("force_eager"),
        ):
            objective(survival_batch(prepared, settings))
        kernels = {event.name for event in run.events() if "::_scaled_dot_product" in event.name}
        assert kernels == {"aten::_scaled_dot_product_efficient_attention"}, (settings, kernels)


def a_batch_arrives_pinned(folder, device):
    batch = survival_batch(prepare(folder, with_details(random_subjects(20))), TINY)
    [item] = prefetched([batch], torch.device(device, torch.cuda.current_device()))
    assert all(tensor.is_pinned() for tensor in dict(item[0]).values())


ON_ANY_DEVICE = (
    every_model_gives_the_risks_of_the_cpu,
    a_visit_of_512_tokens_under_bf16_gives_nearly_the_float32_loss,
    training_reaches_the_loss_of_the_cpu,
)
ON_CUDA = (
    *ON_ANY_DEVICE,
    no_step_of_any_model_waits_for_the_gpu,
    attention_runs_in_a_fused_kernel_that_is_not_cudnn,
    a_batch_arrives_pinned,
)
