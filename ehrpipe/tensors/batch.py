"""A batch of windows as torch tensors, and the contract it checks when it is made."""

import copy
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ehrpipe.errors import DataError
from ehrpipe.tensors.shards import SUMMARIES
from ehrpipe.tensors.vocabulary import PAD
from ehrpipe.tensors.windows import PaddedWindows


class Inputs(NamedTuple):
    """All that the model reads of B windows, of up to L tokens in up to V visits.

    `Batch` says what each tensor holds.
    """

    codes: Tensor  # (B, L)
    ages: Tensor  # (B, L)
    visit_ids: Tensor  # (B, L)
    attention_mask: Tensor  # (B, L)
    gap_days: Tensor  # (B, V)
    sex: Tensor  # (B,)
    values: Tensor  # (B, L, SUMMARIES)
    value_mask: Tensor  # (B, L)
    counts: Tensor  # (B, L)
    elapsed_days: Tensor  # (B, L)
    stay_days: Tensor  # (B, V)
    visit_kinds: Tensor  # (B, V)
    trait_codes: Tensor  # (B, R)
    trait_values: Tensor  # (B, R)
    trait_mask: Tensor  # (B, R)

    @classmethod
    def of(cls, padded: PaddedWindows) -> "Inputs":
        arrays = (getattr(padded, name) for name in cls._fields)
        return cls(*(torch.from_numpy(a if a.dtype.kind == "f" else a.astype(int)) for a in arrays))

    def to(self, device: torch.device | str) -> "Inputs":
        return Inputs(*(send(tensor, device) for tensor in self))


@dataclass(frozen=True, eq=False)
class Batch:
    """B windows and the N landmarks scored in them. Integers are int64, the rest float32."""

    codes: Tensor  # (B, L)
    ages: Tensor  # (B, L)
    visit_ids: Tensor  # (B, L) from 0 in each window; visit 0 is real
    attention_mask: Tensor  # (B, L) ones, then zeros; it alone says what is real
    gap_days: Tensor  # (B, V) since the previous visit; NaN for a subject's first
    sex: Tensor  # (B,)
    landmark_rows: Tensor  # (N,) into B
    landmark_visits: Tensor  # (N,) into V
    duration_days: Tensor  # (N,) of the first outcome
    event: Tensor  # (N,) 0 censored, 1 outcome, 2 competing, -1 not at risk of this outcome
    label_index: Tensor  # (N,) into the label files, laid end to end
    outcome_duration_days: Tensor  # (N, outcomes)
    outcome_event: Tensor  # (N, outcomes)
    values: Tensor  # (B, L, SUMMARIES) normal scores of the code's results in its visit, or 0
    value_mask: Tensor  # (B, L) 1 where the token has a value
    counts: Tensor  # (B, L) the code's rows in its visit
    elapsed_days: Tensor  # (B, L) from its last row to the visit's end
    stay_days: Tensor  # (B, V)
    visit_kinds: Tensor  # (B, V) into Vocabulary.visit_kinds
    trait_codes: Tensor  # (B, R) into Vocabulary.traits
    trait_values: Tensor  # (B, R) a normal score, or 0
    trait_mask: Tensor  # (B, R) 1 for a real trait

    def __post_init__(self) -> None:
        problem = self._misaligned()
        # Reading values back from a GPU would stall it, and they were checked before they left.
        if problem is None and self.codes.is_cpu:
            problem = self._invalid()
        if problem is not None:
            raise DataError(f"A batch breaks the tensor contract: {problem}.")

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = vars(self)[name]
        return tensor

    def keys(self) -> list[str]:
        return [field.name for field in fields(self)]

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    @property
    def inputs(self) -> Inputs:
        return Inputs(*(self[name] for name in Inputs._fields))

    def to(self, device: torch.device | str) -> "Batch":
        if torch.device(device) == self.codes.device:
            return self
        return Batch(**{name: send(tensor, device) for name, tensor in vars(self).items()})

    def pin_memory(self) -> "Batch":
        pinned = copy.copy(self)  # which does not check the same values again
        vars(pinned).update({name: tensor.pin_memory() for name, tensor in vars(self).items()})
        return pinned

    def _misaligned(self) -> str | None:
        tokens = (self.codes, self.ages, self.visit_ids, self.attention_mask)
        if self.codes.ndim != 2 or _differ(*tokens):
            return "codes, ages, visit_ids and attention_mask must share one shape (B, L)"
        results = (self.value_mask, self.counts, self.elapsed_days)
        if self.values.shape != (*self.codes.shape, len(SUMMARIES)) or _differ(
            self.codes, *results
        ):
            return "values, value_mask, counts and elapsed_days must have an entry for each token"
        if _differ(self.gap_days, self.stay_days, self.visit_kinds):
            return "gap_days, stay_days and visit_kinds must share one shape (B, V)"
        if _differ(self.trait_codes, self.trait_values, self.trait_mask):
            return "trait_codes, trait_values and trait_mask must share one shape (B, R)"
        if not len(self.codes) == len(self.gap_days) == len(self.sex) == len(self.trait_mask):
            return "gap_days, sex and the traits must have a row for each window"
        labels = (self.landmark_visits, self.duration_days, self.event, self.label_index)
        if (
            _differ(self.landmark_rows, *labels)
            or _differ(self.outcome_duration_days, self.outcome_event)
            or len(self.outcome_event) != len(self.event)
        ):
            return "the labels must have an entry for each landmark"
        return None

    def _invalid(self) -> str | None:
        # Comparisons alone, in numpy: they make only small boolean arrays, which stay in the cache.
        codes, ages, visit_ids, mask = (tensor.numpy() for tensor in self.inputs[:4])
        real = mask == 1
        if ((mask != 0) > real).any():
            return "attention_mask must hold only 0 and 1"
        if not real[:, :1].all() or (real[:, 1:] > real[:, :-1]).any():
            return "each row of attention_mask must be at least one 1, then only zeros"
        if (((codes != 0) | (ages != 0) | (visit_ids != 0)) > real).any():
            return "padding must hold 0"
        if ((codes > PAD) < real).any():
            return "no real token may have the pad ID"
        last_visit = visit_ids.max(axis=1, initial=0)
        # A row that starts at 0 and never falls skips no ID if it rises once per later visit.
        before, after = visit_ids[:, :-1], visit_ids[:, 1:]
        skips = np.count_nonzero(after > before) != last_visit.sum()
        if visit_ids[:, :1].any() or ((after < before) & real[:, 1:]).any() or skips:
            return "visit_ids must start at 0 and rise by 0 or 1"
        if (last_visit >= self.gap_days.shape[1]).any():
            return "gap_days must have a column for each visit"
        if (self.landmark_visits.numpy() > last_visit[self.landmark_rows.numpy()]).any():
            return "each landmark must be a visit of its window"
        return self._invalid_details(real)

    def _invalid_details(self, real: NDArray[np.bool_]) -> str | None:
        held = (self[name].numpy() != 0 for name in ("value_mask", "counts", "elapsed_days"))
        no_trait = self.trait_mask.numpy() == 0
        if any((filled > real).any() for filled in held) or any(
            tensor.numpy()[no_trait].any() for tensor in (self.trait_codes, self.trait_values)
        ):
            return "padding must hold 0"
        values = self.values.numpy()
        valued = values[self.value_mask.numpy() != 0]
        if np.count_nonzero(values != 0) != np.count_nonzero(valued != 0):
            return "values must hold 0 where value_mask does"
        numbers = (self.elapsed_days, self.stay_days, self.trait_values)
        if not all(np.isfinite(array).all() for array in (valued, *(t.numpy() for t in numbers))):
            return "values and times must be finite"
        return None


def _differ(*tensors: Tensor) -> bool:
    return len({tensor.shape for tensor in tensors}) > 1


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy to a GPU goes through pinned memory, so that the host need not wait for it."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
