"""What is done otherwise for a GPU: shapes, sizes, attention kernels and pinning."""

import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.model.behrt import predictor as behrt_predictor
from ehrpipe.model.behrt import survival
from ehrpipe.model.behrt.building_blocks import Transformer
from ehrpipe.model.behrt.devices import compiled, prefetched, window_rule
from ehrpipe.model.behrt.distributed import TrainingSpec
from ehrpipe.model.behrt.network import Behrt, ReadTarget
from ehrpipe.model.pretrained.heads import Pretrained
from ehrpipe.model.pretrained.targets import DEATH, Futures
from ehrpipe.tensors.loader import Loader, ShardGroup, ShardGroups
from tests.model.models import (
    EVERY_MODEL,
    TINY,
    every_visit,
    random_pretrained,
    save_random_model,
    survival_batch,
)
from tests.tensors.cohorts import (
    Subject,
    Visit,
    prepare,
    random_subjects,
    shard_of,
    vocabulary_of,
    with_details,
)

CPU, GPU = torch.device("cpu"), torch.device("cuda")


def test_a_gpu_gets_at_most_16_shapes_of_batch_and_a_last_one_that_is_not_full(tmp_path):
    lengths = np.random.default_rng(0).lognormal(np.log(40), 1, 4000).clip(1, 256).astype(int)
    halves = [(length // 2, length - length // 2) for length in lengths]
    prepared = prepare(tmp_path, [Subject([Visit([5] * n) for n in two if n]) for two in halves])

    def shapes(device):
        groups = ShardGroups(
            prepared, "train", window_rule(ModelSettings(attention="visit_causal"), device)
        )
        return [b.codes.shape for b in Loader(groups, ShardGroup.batch, batch_tokens=1024, seed=0)]

    on_gpu = shapes(GPU)
    assert len(set(on_gpu)) <= 17 < 100 < len(set(shapes(CPU)))
    assert sum(rows for rows, _ in on_gpu) == len(lengths)
    assert max(shape.numel() for shape in on_gpu) <= 1024
    assert lengths.sum() > 0.8 * sum(shape.numel() for shape in on_gpu)


def test_over_steps_a_length_decides_the_shape_of_every_tensor(tmp_path):
    corpus, rule = prepare(tmp_path, with_details(random_subjects(400))), window_rule(TINY, GPU)
    groups, targets = ShardGroups(corpus, "train", rule), random_pretrained(TINY, corpus)[0].targets
    for build in (ShardGroup.batch, Futures(targets, vocabulary_of())):
        batches = list(Loader(groups, build, batch_tokens=96, seed=0))
        flat = [
            [*dict(b[0]).values(), *b[1:]] if isinstance(b, tuple) else dict(b).values()
            for b in batches
        ]
        assert len({tuple(t.shape for t in tensors) for tensors in flat}) <= 3 < len(batches) / 5


@pytest.mark.slow
def test_the_losses_of_training_and_pretraining_trace_as_one_graph_each(tmp_path):
    corpus = prepare(tmp_path, with_details(random_subjects(20)), causes=2)
    rule = window_rule(TINY, GPU)
    pretrained, future = random_pretrained(TINY, corpus, rule)
    read = [ReadTarget("code 6", 0, recurs=True), ReadTarget(DEATH, 1, recurs=False)]
    network = Behrt(TINY, vocabulary_of(), (0, 30, 365), [2], read)
    [group] = ShardGroups(corpus, "train", rule)
    for loss, arguments in (
        (Pretrained.forward, (pretrained, future)),
        (survival.landmark_loss, (network.eval(), pretrained.values, group.batch(group.rows))),
    ):
        traced = torch.compile(loss, fullgraph=True, backend="aot_eager")
        weights = [weight for weight in arguments[0].parameters() if weight.requires_grad]
        found, plain = traced(*arguments), loss(*arguments)
        gradients = (torch.autograd.grad(one, weights) for one in (found, plain))
        torch.testing.assert_close(
            (found, next(gradients)), (plain, next(gradients)), rtol=1e-3, atol=1e-3
        )


@pytest.mark.slow
def test_a_gpu_trains_uncompiled_where_compiling_fails(monkeypatch, caplog):
    def no_compiler(graph, inputs):
        raise OSError("no C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    caplog.set_level("INFO")
    doubled = compiled(lambda x: 2 * x, GPU)
    assert [doubled(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert sum("without it" in line for line in caplog.messages) == 1


def test_padding_for_a_gpu_goes_to_the_next_size_and_never_past_the_longest_window():
    rule = window_rule(ModelSettings(max_length=100, attention="visit_causal"), GPU)
    counts = np.array([1, 3, 5, 8, 9, 13, 48, 49, 65, 97])
    assert rule.padded(counts).tolist() == [1, 3, 6, 8, 12, 16, 48, 64, 96, 100]


@pytest.mark.parametrize("settings", EVERY_MODEL)
def test_padding_for_a_gpu_changes_no_risk(tmp_path, monkeypatch, settings):
    # The longest window has 17 to 22 tokens in 5 visits.
    visits = [Visit([5, 20, 21], values={20: 0.5})] * 4 + [Visit([6, 7, 8, 9, 22])]
    shard = shard_of(with_details([Subject(visits), Subject(visits[2:])]))
    saved = save_random_model(tmp_path, replace(settings, max_length=32))
    predictor = behrt_predictor.BehrtPredictor.load(saved, "cpu")
    plain = predictor.logits(shard, every_visit(shard))
    monkeypatch.setattr(behrt_predictor, "window_rule", lambda model, _: window_rule(model, GPU))
    np.testing.assert_allclose(predictor.logits(shard, every_visit(shard)), plain, atol=1e-5)


@pytest.mark.parametrize(
    ("tokens", "size", "on_cpu", "on_gpu"),
    [
        (5_000, "small", 64, 64),
        (900_000, "small", 3000, 3000),
        (10**8, "small", 4096, 32_768),
        (10**8, "large", 4096, 16_384),
    ],
)
def test_only_a_large_cohort_gets_larger_batches_on_a_gpu(
    tmp_path, monkeypatch, tokens, size, on_cpu, on_gpu
):
    prepared, training = (
        prepare(tmp_path, random_subjects(5)),
        TrainingSettings(cross_validate=False),
    )
    monkeypatch.setattr(survival.Trainer, "_start_at_crude_rates", lambda _: (1, tokens))
    for device, expected in ((CPU, on_cpu), (GPU, on_gpu)):
        monkeypatch.setattr(survival, "choose_device", lambda _, device=device: device)
        spec = TrainingSpec(prepared, ModelSettings(size), training, tmp_path)
        assert survival.Trainer(spec).phase.train.batch_tokens == expected


def test_cudnn_is_off_during_attention_on_a_gpu_and_on_again_even_after_an_error(monkeypatch):
    def out_of_memory(*_):
        raise MemoryError(f"cuDNN: {torch.backends.cuda.cudnn_sdp_enabled()}")

    transformer, x = Transformer(TINY.dimensions, 1, 0), torch.empty(1, device="meta")
    monkeypatch.setattr(transformer.blocks[0], "forward", out_of_memory)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    with pytest.raises(MemoryError, match="cuDNN: False"):
        transformer(x, x)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_every_tensor_of_a_batch_is_pinned_off_the_training_thread(tmp_path, monkeypatch):
    pinned_by = {}

    def pin_memory(tensor):
        pinned = tensor.clone()
        pinned_by[pinned] = threading.current_thread()
        return pinned

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    batch = survival_batch(prepare(tmp_path, random_subjects(5)), TINY)
    [(item, weight)] = prefetched([(batch, 1.0)], GPU)
    threads = {pinned_by[tensor] for tensor in dict(item[0]).values()}
    assert threading.current_thread() not in threads
    assert weight == 1 and item[0].codes.equal(batch[0].codes)


def test_prefetching_keeps_the_order_and_passes_errors_on(monkeypatch):
    def items():
        yield from (1, 2, 3)
        raise OSError("the disk is gone")

    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    fetched = []
    with pytest.raises(OSError, match="disk"):
        for item in prefetched(items(), GPU):
            fetched.append(item)
    assert fetched == [1, 2, 3]
