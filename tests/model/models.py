"""Small models for tests: trained ones, and ones with random weights throughout.

benchmarks/gpu.py uses them where there is no pytest and no Polars.
"""

import json
from dataclasses import replace
from itertools import cycle
from typing import get_args

import numpy as np
import torch

from ehrpipe.config.model import ModelSettings, Pooling, TrainingSettings
from ehrpipe.model.behrt.distributed import TrainingSpec
from ehrpipe.model.behrt.network import Behrt
from ehrpipe.model.behrt.predictor import save_networks
from ehrpipe.model.behrt.survival import plan_folds
from ehrpipe.model.behrt.training import train_networks
from ehrpipe.model.families import fit_family
from ehrpipe.model.pretrained.heads import Pretrained
from ehrpipe.model.pretrained.targets import Futures, Targets
from ehrpipe.model.risks import time_bins
from ehrpipe.model.scoring import Scorer
from ehrpipe.tensors.loader import Loader, ShardGroups
from tests.tensors.cohorts import vocabulary_of

TINY = ModelSettings(size="tiny", max_length=24)  # over steps, as by default
TOKENS = replace(TINY, attention="visit_causal")
STEPS = ModelSettings("tiny", 6, "steps")
_TOKEN_ATTENTION = ("visit_causal", "hierarchical", "full")
EVERY_MODEL = [
    STEPS,
    *(ModelSettings("tiny", 16, a, p) for a in _TOKEN_ATTENTION for p in get_args(Pooling)),
]
# For tests that take long: each attention and each pooling, in six models and not sixteen.
EACH_CHOICE = [
    STEPS,
    *(ModelSettings("tiny", 16, *pair) for pair in zip(cycle(_TOKEN_ATTENTION), get_args(Pooling))),
]


def random_model(settings, causes=2):
    """A new model starts with tables and a head of zeros, which would hide what they are fed."""
    torch.manual_seed(0)
    model = Behrt(settings, vocabulary_of(), time_bins((30, 365)), [causes])
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.head.baseline.data -= 3
    return model.eval()


def random_pretrained(settings, corpus, rule=None):
    """With all of `train` as one batch."""
    torch.manual_seed(0)
    codes, kinds = vocabulary_of().base_codes[5:35], vocabulary_of().visit_kinds[3:]
    network = Pretrained(settings, vocabulary_of(), Targets(codes, kinds, True, (0, 30, 200, 700)))
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    network.baseline.data -= 6
    [group] = ShardGroups(corpus, "train", rule or settings.window)
    return network.eval(), Futures(network.targets, vocabulary_of())(group, group.rows)


def save_random_model(folder, settings):
    networks = [random_model(settings)]
    save_networks(networks, settings, vocabulary_of(), TrainingSettings(), {}, folder)
    return Scorer.of_members(folder, ["task"], (30, 365), {"behrt": 1}).folder


def _fitted(folder, prepared, model, training, **spec):
    saved = folder / "saved"
    saved.mkdir(parents=True, exist_ok=True)
    settings = TrainingSettings(
        **{"epochs": 2, "device": "cpu", "cross_validate": False, **training}
    )
    train_networks(TrainingSpec(prepared, model, settings, folder / "checkpoints", **spec), saved)
    return saved


def pretrained(folder, corpus, model=TINY, start=None, **training):
    """Its folder. Every visit of `corpus` must have a label, for the time to death."""
    training = {"pretraining_epochs": 2} | training
    return _fitted(folder, corpus, model, training, start=start, pretrains=True)


def trained(folder, prepared, model=TINY, start=None, task=None, **training):
    """The model's folder. Calling it again with the same folder resumes."""
    saved = _fitted(folder, prepared, model, training, start=start, task=task)
    return Scorer.of_members(saved, prepared.outcomes, prepared.horizons_days, {"behrt": 1}).folder


def trained_with_linear(folder, prepared, model=TINY, **training):
    """A blend of the two."""
    saved, weights = trained(folder, prepared, model, **training), {"behrt": 0.5, "linear": 0.5}
    (saved / "linear.safetensors").write_bytes(fit_family("linear", prepared).model.to_bytes())
    return Scorer.of_members(saved, prepared.outcomes, prepared.horizons_days, weights).folder


def survival_batch(prepared, settings, split="train"):
    """All of a split, as the loss of one network reads it."""
    folds = plan_folds(prepared, settings.window, False)
    groups = ShardGroups(prepared, split, settings.window, landmarks_only=True)
    [item] = Loader(groups, folds.to_learn, batch_size=10**6)
    return item


def history_of(saved):
    return json.loads((saved / "history.json").read_text())


def bytes_of(saved):
    return {path.name: path.read_bytes() for path in saved.iterdir()}


def every_visit(shard):
    return np.arange(len(shard.gap_days))
