"""The `model` and `training` sections of the config. Reading them does not import torch."""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

from ehrpipe.config.convert import require_at_least
from ehrpipe.tensors.windows import WindowRule

Kind = Literal["blend", "behrt", "pretrained", "linear", "boosted"]
Size = Literal["auto", "tiny", "small", "base", "medium", "large", "xlarge", "huge"]
Attention = Literal["steps", "visit_causal", "full", "hierarchical"]
Pooling = Literal["mean", "sqrt", "max", "attention", "cls"]
Objective = Literal["time_to_event", "masked_codes"]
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
    "base": Dimensions(width=96, layers=2, heads=4, mlp_width=192),
    "medium": Dimensions(width=128, layers=4, heads=4, mlp_width=512),
    "large": Dimensions(width=256, layers=6, heads=8, mlp_width=1024),
    "xlarge": Dimensions(width=512, layers=8, heads=8, mlp_width=2048),
    "huge": Dimensions(width=768, layers=13, heads=12, mlp_width=3072),
}
# The steps of `train` from which `auto` takes each size, on a CPU and on a GPU.
_SIZE_FROM_STEPS: dict[Size, tuple[float, float]] = {
    "huge": (math.inf, 500e6),
    "xlarge": (math.inf, 100e6),
    "large": (math.inf, 20e6),
    "medium": (math.inf, 3e6),
    "base": (200e3, 200e3),
    "small": (0, 0),
}
TOKENS_A_STEP = 16  # a step with more takes several places of a window


@dataclass(frozen=True)
class ModelSettings:
    size: Size = "auto"
    max_length: int = 256  # steps, or tokens if those attend; a visit takes at most half
    attention: Attention | None = None  # see `encoder`
    pooling: Pooling = "mean"
    dropout: float = 0.25
    sex_embedding: bool = True
    gap_embedding: bool = True  # of the time since the previous visit
    whole_record: bool = True  # exact values and their times, stays and traits
    kind: Kind = "blend"  # all the other settings here are BEHRT's

    def __post_init__(self) -> None:
        _require_choice("kind", self.kind, Kind)
        _require_choice("size", self.size, Size)
        _require_choice("attention", self.encoder, Attention)
        _require_choice("pooling", self.pooling, Pooling)
        WindowRule(self.max_length)  # refuses a length out of bounds
        if not 0 <= self.dropout < 1:
            raise ValueError("dropout: must be at least 0 and below 1. Try 0.2.")
        if self.encoder == "steps" and self._asks_for_tokens:
            raise ValueError(
                "attention: `steps` sums each step's whole record. For another `pooling`, or "
                "without `whole_record` or `gap_embedding`, set it to visit_causal."
            )

    @property
    def _asks_for_tokens(self) -> bool:
        return self.pooling != "mean" or not (self.whole_record and self.gap_embedding)

    @property
    def encoder(self) -> Attention:
        """Attention is over steps, unless a setting has a meaning only where tokens attend."""
        return self.attention or ("visit_causal" if self._asks_for_tokens else "steps")

    def settled(self, steps: int, *, on_gpu: bool) -> "ModelSettings":
        """With nothing left open, for a network that learns from so many steps."""
        size = self.size
        if size == "auto":
            steps = steps if self.encoder == "steps" else 0
            size = next(name for name, least in _SIZE_FROM_STEPS.items() if steps >= least[on_gpu])
        return replace(self, size=size, attention=self.encoder)

    @property
    def dimensions(self) -> Dimensions:
        return SIZES["small" if self.size == "auto" else self.size]

    @property
    def window(self) -> WindowRule:
        if self.encoder == "steps":
            return WindowRule(self.max_length, tokens_a_place=TOKENS_A_STEP)
        return self.token_window

    @property
    def token_window(self) -> WindowRule:
        """For any model in which tokens attend, such as a user's own."""
        return WindowRule(
            self.max_length, cls=self.pooling == "cls", cut_at_landmark=self.attention == "full"
        )


@dataclass(frozen=True)
class TrainingSettings:
    epochs: int | None = None  # at most; by default fewer for a pretrained network
    patience: int = 2  # epochs without a better loss on `tuning` before training stops
    learning_rate: float | None = None  # the peak; by default it follows the model's width
    batch_tokens: int | None = None  # per step and process; by default it follows the cohort's size
    pretraining_epochs: int | None = None  # by default, pretraining is done where it pays
    pretraining_objective: Objective | None = None  # by default it follows the encoder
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
        if self.freeze_encoder and self.pretraining_epochs == 0 and not self.pretrained_from:
            raise ValueError(
                "freeze_encoder: would freeze random weights. "
                "Set training.pretraining_epochs or training.pretrained_from as well."
            )

    @property
    def must_pretrain(self) -> bool:
        """Whether or not it is likely to pay."""
        if self.pretraining_epochs is not None:
            return self.pretraining_epochs > 0
        return not self.pretrained_from and (
            self.freeze_encoder or bool(self.pretraining_objective)
        )


def network_settings(model: ModelSettings, training: TrainingSettings) -> ModelSettings:
    """Each objective has its encoder: masked codes need tokens that attend to each other."""
    objective = training.pretraining_objective
    if objective == "masked_codes" and model.attention is None:
        model = replace(model, attention="visit_causal")
    if objective and (objective == "time_to_event") != (model.encoder == "steps"):
        raise ValueError(
            f"training: the pretraining_objective {objective} does not go with the attention "
            f"{model.encoder}. Leave out one of the two."
        )
    is_pretrained = model.encoder == "steps" and (
        training.pretraining_epochs != 0 or training.pretrained_from
    )
    if model.kind == "pretrained" and not is_pretrained:
        raise ValueError(
            "model: the kind `pretrained` reads risks from time-to-event pretraining. Leave out "
            "training.pretraining_epochs=0, and the settings that make tokens attend."
        )
    return model


def _require_choice(name: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f'{name}: is "{value}". Choose from {", ".join(get_args(choices))}.')
