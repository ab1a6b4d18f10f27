"""Small models for tests: trained ones, and ones with random weights throughout."""

import json
from typing import get_args

import numpy as np
import pytest
import torch

from ehrpipe.config.model import Attention, ModelSettings, Pooling, TrainingSettings
from ehrpipe.model.bundle import Bundle, save_bundle
from ehrpipe.model.hazards import time_bins
from ehrpipe.model.survival import SurvivalModel
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary
from ehrpipe.training.fit import train
from tests.tensors.cohorts import VOCABULARY_SIZE

TINY = ModelSettings(size="tiny", max_length=24)
EVERY_MODEL = [
    pytest.param(
        ModelSettings("tiny", 16, attention, pooling, sex_embedding=True, gap_embedding=True),
        id=f"{attention}-{pooling}",
    )
    for attention in get_args(Attention)
    for pooling in get_args(Pooling)
]


def random_model(settings, causes=2):
    """A new model starts with tables and a head of zeros, which would hide what they are fed."""
    torch.manual_seed(0)
    model = SurvivalModel(settings, VOCABULARY_SIZE, time_bins((30, 365)), causes)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.head.baseline.data -= 3
    return model.eval()


def save_random_bundle(folder, settings, offsets=None):
    codes = (*SPECIAL_CODES, *map(str, range(len(SPECIAL_CODES), VOCABULARY_SIZE)))
    bundle = Bundle(random_model(settings), settings, Vocabulary(codes), "task", (30, 365), offsets)
    save_bundle(bundle, TrainingSettings(), {}, folder)
    return folder


def trained(folder, prepared, model=TINY, say=lambda _: None, **training):
    """The bundle's folder. Calling it again with the same folder resumes."""
    bundle = folder / "bundle"
    bundle.mkdir(parents=True, exist_ok=True)
    settings = TrainingSettings(**{"epochs": 2, "device": "cpu", **training})
    train(prepared, model, settings, bundle, folder / "checkpoints", say)
    return bundle


def history_of(bundle):
    return json.loads((bundle / "history.json").read_text())


def bytes_of(bundle):
    return {path.name: path.read_bytes() for path in bundle.iterdir()}


def every_visit(shard):
    return np.arange(len(shard.gap_days))
