"""The `model` and `training` sections of the config. Reading them does not import torch."""

from dataclasses import dataclass
from typing import Literal, get_args

from ehrpipe.config.convert import require_at_least
from ehrpipe.tensors.windows import WindowRule

Kind = Literal["blend", "behrt", "linear", "boosted"]
Size = Literal["tiny", "small", "medium", "large"]
Attention = Literal["visit_causal", "full", "hierarchical"]
Pooling = Literal["mean", "sqrt", "max", "attention", "cls"]
Device = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class Dimensions:
    width: int
    layers: int
    heads: int
    mlp_width: int


SIZES: dict[Size, Dimensions] = {
    "tiny": Dimensions(width=32, layers=2, heads=2, mlp_width=64),
    "small": Dimensions(width=64, layers=2, heads=4, mlp_width=128),
    "medium": Dimensions(width=128, layers=4, heads=4, mlp_width=512),
    "large": Dimensions(width=256, layers=6, heads=8, mlp_width=1024),
}


@dataclass(frozen=True)
class ModelSettings:
    size: Size = "small"
    max_length: int = 256  # tokens in a window; a visit takes at most half
    attention: Attention = "visit_causal"
    pooling: Pooling = "mean"
    dropout: float = 0.1
    sex_embedding: bool = True
    gap_embedding: bool = True  # of the time since the previous visit
    whole_record: bool = True  # exact values and their times, stays and traits
    kind: Kind = "blend"  # all the other settings here are BEHRT's

    def __post_init__(self) -> None:
        _require_choice("kind", self.kind, Kind)
        _require_choice("size", self.size, Size)
        _require_choice("attention", self.attention, Attention)
        _require_choice("pooling", self.pooling, Pooling)
        WindowRule(self.max_length)  # refuses a length out of bounds
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout: must be at least 0 and below 1. Try 0.1.")

    @property
    def dimensions(self) -> Dimensions:
        return SIZES[self.size]

    @property
    def window(self) -> WindowRule:
        return WindowRule(
            self.max_length, cls=self.pooling == "cls", cut_at_landmark=self.attention == "full"
        )


@dataclass(frozen=True)
class TrainingSettings:
    epochs: int = 6  # at most
    patience: int = 2  # epochs without a better loss on `tuning` before training stops
    learning_rate: float | None = None  # the peak; by default it follows the model's width
    batch_tokens: int | None = None  # per step and process; by default it follows the cohort's size
    pretraining_epochs: int = 0
    pretrained_from: str | None = None  # a model whose encoder is the starting point
    freeze_encoder: bool = False
    seed: int = 0
    device: Device = "auto"
    cross_validate: bool | None = None  # a network per fold; by default, for a small cohort

    def __post_init__(self) -> None:
        _require_choice("device", self.device, Device)
        require_at_least(1, self, "epochs", "patience", "batch_tokens")
        require_at_least(0, self, "pretraining_epochs", "seed")
        if self.learning_rate is not None and not 0 < self.learning_rate <= 1:
            raise ValueError("learning_rate: must be above 0 and at most 1. Try 0.001.")
        if self.freeze_encoder and not (self.pretraining_epochs or self.pretrained_from):
            raise ValueError(
                "freeze_encoder: would freeze random weights. "
                "Set training.pretraining_epochs or training.pretrained_from as well."
            )


def _require_choice(name: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f'{name}: is "{value}". Choose from {", ".join(get_args(choices))}.')
