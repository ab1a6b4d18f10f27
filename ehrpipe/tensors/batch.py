"""A batch of windows as torch tensors, and the contract it checks when it is made."""

import copy
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ehrpipe.errors import DataError
from ehrpipe.tensors.labels import LabelKeys
from ehrpipe.tensors.shards import INPUTS
from ehrpipe.tensors.vocabulary import PAD
from ehrpipe.tensors.windows import MASKS, TENSORS, Named, PaddedWindows

# A batch's tensors besides its inputs. Each has a row for each of the N landmarks scored in it.
LABELS = (
    "landmark_rows",  # into the windows
    "landmark_visits",  # into that window's visits
    "label_index",  # into the label files, laid end to end
    "duration_days",  # of the first outcome
    "event",  # 0 censored, 1 outcome, 2 competing, -1 not at risk of this outcome
    "outcome_duration_days",  # (N, outcomes)
    "outcome_event",  # (N, outcomes)
)


class Inputs(Named[Tensor]):
    """All that the model reads: `PaddedWindows`, with integers as int64 and the rest as float32."""

    @staticmethod
    def of(padded: PaddedWindows) -> "Inputs":
        arrays = {k: a if a.dtype.kind == "f" else a.astype(int) for k, a in vars(padded).items()}
        return Inputs(**{name: torch.from_numpy(array) for name, array in arrays.items()})

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A batch is not checked again: reading values back from a GPU would stall it."""
        changed = copy.copy(self)
        vars(changed).update({name: change(tensor) for name, tensor in vars(self).items()})
        return changed

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: send(tensor, device))

    def pin_memory(self) -> Self:
        return self.map(lambda tensor: tensor.pin_memory())

    def blanked(self, names: Iterable[str], kept: Tensor) -> Self:
        """Those tensors hold 0 where `kept` is false. It is chosen, since NaN * 0 is NaN."""

        def blank(tensor: Tensor) -> Tensor:
            return torch.where(kept if tensor.ndim == kept.ndim else kept[..., None], tensor, 0)

        return self.replace(**{name: blank(self[name]) for name in names})

    def without_masked(self) -> Self:
        """With 0 under every mask that is 0, whatever lay there."""
        inputs = self
        for mask, names in _MASKED.items():
            inputs = inputs.blanked(names, inputs[mask].bool())
        return inputs


# What each mask covers. A mask of values is itself covered by a mask of rows, so it comes later.
_MASKED = {mask: TENSORS[axis][1:] for axis, mask in MASKS.items()} | {
    array.value_mask: (name,) for name, array in INPUTS.items() if array.value_mask
}


class Batch(Inputs):
    """B windows, and the `LABELS` of the landmarks that are scored in them."""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        problem = self._misaligned()
        if problem is None and self.codes.is_cpu:
            problem = self._out_of_order() or self._badly_filled()
        if problem is not None:
            raise DataError(f"A batch breaks the tensor contract: {problem}.")

    @property
    def inputs(self) -> Inputs:
        return Inputs(**{name: self[name] for names in TENSORS.values() for name in names})

    def at_landmarks(self, kept: Tensor) -> Self:
        """With just those, and their windows. One window stays, so a network has one to read."""
        windows, rows = torch.unique(self.landmark_rows[kept], return_inverse=True)
        windows = windows if len(windows) else windows.new_zeros(1)
        part = copy.copy(self)
        vars(part).update({k: t[kept if k in LABELS else windows] for k, t in vars(self).items()})
        vars(part)["landmark_rows"] = rows
        return part

    def _misaligned(self) -> str | None:
        for axis, names in TENSORS.items():
            rows = (len(self.codes), *self[names[0]].shape[1:2])
            for name in names:
                columns = INPUTS[name].columns if name in INPUTS else None
                if self[name].shape != (rows if columns is None else (*rows, columns)):
                    return f"{name} and {names[0]} must have an entry for each {axis}"
        if (
            len({len(self[name]) for name in LABELS}) > 1
            or self.outcome_duration_days.shape != self.outcome_event.shape
        ):
            return "the labels must have an entry for each landmark"
        return None

    def _out_of_order(self) -> str | None:
        mask, visit_ids = self.attention_mask.numpy(), self.visit_ids.numpy()
        real = mask == 1
        if (mask[~real] != 0).any():
            return "attention_mask must hold only 0 and 1"
        if not real[:, :1].all() or (real[:, 1:] > real[:, :-1]).any():
            return "each row of attention_mask must be at least one 1, then only zeros"
        if (self.codes.numpy()[real] <= PAD).any():
            return "no real token may have the pad ID"
        steps = np.diff(visit_ids)[real[:, 1:]]
        if visit_ids[:, :1].any() or (steps < 0).any() or (steps > 1).any():
            return "visit_ids must start at 0 and rise by 0 or 1"
        last_visit = visit_ids.max(axis=1, initial=0, where=real)
        if (last_visit >= self.gap_days.shape[1]).any():
            return "gap_days must have a column for each visit"
        if (self.landmark_visits.numpy() > last_visit[self.landmark_rows.numpy()]).any():
            return "each landmark must be a visit of its window"
        return None

    def _badly_filled(self) -> str | None:
        for mask, names in _MASKED.items():
            masked = self[mask].numpy() == 0
            for name in names:
                filled = self[name].numpy() != 0
                if filled.any() and filled[masked].any():
                    return f"{name} must hold 0 where {mask} does"
        for name in INPUTS.keys() - {"gap_days"}:  # which is NaN for a first visit
            if self[name].is_floating_point() and not np.isfinite(self[name].numpy()).all():
                return "values and times must be finite"
        return None


class KeyedBatch(Batch):
    """With the keys by which its N landmarks are found in `run.labels()`. They are no tensors."""

    __slots__ = ("_label_keys",)  # which keeps it out of `vars`

    def __init__(self, label_keys: LabelKeys, /, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self._label_keys = label_keys

    def replace(self, **values: Tensor) -> Self:
        return type(self)(self._label_keys, **vars(self) | values)

    @property
    def subject_id(self) -> list[str]:
        return list(self._label_keys.at(self.label_index.cpu().numpy())[0].to_pylist())

    @property
    def prediction_time(self) -> NDArray[np.datetime64]:
        return np.asarray(self._label_keys.at(self.label_index.cpu().numpy())[1].to_numpy())


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy to a GPU goes through pinned memory, so that the host need not wait for it."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
