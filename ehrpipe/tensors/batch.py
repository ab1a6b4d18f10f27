"""A batch of windows as torch tensors, and the contract it checks when it is made."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ehrpipe.errors import DataError
from ehrpipe.tensors.vocabulary import PAD
from ehrpipe.tensors.windows import PaddedWindows


class Inputs(NamedTuple):
    """All that the model reads of B windows, of up to L tokens in up to V visits."""

    codes: Tensor  # (B, L)
    ages: Tensor  # (B, L)
    visit_ids: Tensor  # (B, L)
    attention_mask: Tensor  # (B, L)
    gap_days: Tensor  # (B, V)
    sex: Tensor  # (B,)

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
    duration_days: Tensor  # (N,)
    event: Tensor  # (N,) 0 censored, 1 outcome, 2 competing
    label_index: Tensor  # (N,) into the label files, laid end to end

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

    def _misaligned(self) -> str | None:
        tokens = (self.codes, self.ages, self.visit_ids, self.attention_mask)
        if self.codes.ndim != 2 or len({tensor.shape for tensor in tokens}) > 1:
            return "codes, ages, visit_ids and attention_mask must share one shape (B, L)"
        if not len(self.codes) == len(self.gap_days) == len(self.sex):
            return "gap_days and sex must have a row for each window"
        labels = (self.landmark_visits, self.duration_days, self.event, self.label_index)
        if any(tensor.shape != self.landmark_rows.shape for tensor in labels):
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
        return None


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy to a GPU goes through pinned memory, so that the host need not wait for it."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
