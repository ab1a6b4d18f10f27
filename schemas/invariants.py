"""The tensors as tables, a row per token, window or slot, for the suites to test.

Nothing is judged or counted here. Great Expectations cannot group by subject or look at the row
before, so a row also carries its step from that row. A slot is one position of one padded window.
"""

from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ehrpipe.tensors.vocabulary import PAD
from ehrpipe.tensors.windows import PaddedWindows

if TYPE_CHECKING:
    import polars as pl

Columns = dict[str, NDArray[Any]]

# The arrays of `PaddedWindows`, by what their second axis counts. The mask comes first.
SLOT_TENSORS = (
    "attention_mask",
    "codes",
    "ages",
    "visit_ids",
    "values",
    "value_mask",
    "counts",
    "elapsed_days",
)
VISIT_TENSORS = ("gap_days", "stay_days", "visit_kinds")
TRAIT_TENSORS = ("trait_mask", "trait_codes", "trait_values")


def token_rows(tokens: "pl.DataFrame") -> Columns:
    subject_step = np.diff(tokens["subject_index"].to_numpy(), prepend=np.int32(-1))
    visit = tokens["visit_id"].to_numpy()
    step = np.diff(visit, prepend=np.int32(0))
    # A subject's first token has no step. It must be in visit 0, and subjects must not interleave.
    first = np.flatnonzero(subject_step)
    step[first] = np.where((subject_step[first] == 1) & (visit[first] == 0), 0, -1)
    codes, ages = tokens["code_id"].to_numpy(), tokens["age"].to_numpy()
    return {"codes": codes, "ages": ages, "visit_id_step": step}


def window_rows(padded: PaddedWindows, token_counts: NDArray[Any]) -> Columns:
    """`token_counts` come from the window plan, which knows nothing of the mask."""
    mask = padded.attention_mask
    lengths = {
        f"{name}_length": np.full(len(mask), getattr(padded, name).shape[1])
        for name in (*SLOT_TENSORS, *VISIT_TENSORS, *TRAIT_TENSORS)
    }
    return lengths | {
        "token_count": token_counts,
        "mask_sum": mask.sum(axis=1, dtype=np.int64),
        "first_visit_id": padded.visit_ids[:, 0],
        "first_mask": mask[:, 0],
    }


def slot_rows(padded: PaddedWindows) -> tuple[Columns, Columns]:
    """The real slots and the padding. The mask alone tells them apart, as it does in the model."""
    tensors = {name: getattr(padded, name) for name in SLOT_TENSORS}
    # Unequal lengths are the `windows` suite's to report.
    length = min(tensor.shape[1] for tensor in tensors.values())
    tensors = {name: tensor[:, :length] for name, tensor in tensors.items()}
    mask, visit_ids = tensors["attention_mask"], tensors["visit_ids"]
    is_real = mask == 1
    real = {
        "codes": tensors["codes"],
        "ages": tensors["ages"],
        "visit_id_step": np.diff(visit_ids, prepend=visit_ids[:, :1]),
        "previous_mask": np.hstack([mask[:, :1], mask[:, :-1]]),
    }
    others = np.flatnonzero(~is_real)
    padding = {
        name: tensor.reshape(mask.size, *tensor.shape[2:]).take(others, axis=0)
        for name, tensor in tensors.items()
    }
    padding["values"] = reduce(np.maximum, np.abs(padding["values"]).T)  # a slot has several
    padding["pad_value"] = np.full(len(padding["codes"]), PAD, np.int32)
    return {name: tensor[is_real] for name, tensor in real.items()}, padding
