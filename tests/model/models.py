"""Small models for tests: trained ones, and ones with random weights throughout."""

import json
from typing import get_args

import numpy as np
import pytest
import torch

from ehrpipe.config.model import Attention, ModelSettings, Pooling, TrainingSettings
from ehrpipe.model.behrt import Behrt
from ehrpipe.model.hazards import time_bins
from ehrpipe.model.storage import StoredModel, save_model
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
    model = Behrt(settings, VOCABULARY_SIZE, time_bins((30, 365)), causes)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.head.baseline.data -= 3
    return model.eval()


def save_random_model(folder, settings, offsets=None):
    codes = (*SPECIAL_CODES, *map(str, range(len(SPECIAL_CODES), VOCABULARY_SIZE)))
    saved = StoredModel(
        random_model(settings), settings, Vocabulary(codes), "task", (30, 365), offsets
    )
    save_model(saved, TrainingSettings(), {}, folder)
    return folder


def trained(folder, prepared, model=TINY, **training):
    """The model's folder. Calling it again with the same folder resumes."""
    saved = folder / "saved"
    saved.mkdir(parents=True, exist_ok=True)
    settings = TrainingSettings(**{"epochs": 2, "device": "cpu", **training})
    train(prepared, model, settings, saved, folder / "checkpoints")
    return saved


def history_of(saved):
    return json.loads((saved / "history.json").read_text())


def bytes_of(saved):
    return {path.name: path.read_bytes() for path in saved.iterdir()}


def every_visit(shard):
    return np.arange(len(shard.gap_days))
