"""The tensor invariants, each defined once as bounds on a fact about a token row or a window.

Pandera's checks, Great Expectations' suites and the reported counts all come from these rules.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.tensors.shards import TOP_AGE
from ehrpipe.tensors.vocabulary import PAD
from ehrpipe.tensors.windows import PaddedWindows


@dataclass(frozen=True)
class Rule:
    """The fact has the name of the check."""

    name: str
    low: int = 0
    high: int = 0

    @property
    def holds(self) -> pl.Expr:
        return pl.col(self.name).is_between(self.low, self.high).fill_null(False)


TOKEN_RULES = (Rule("monotone_visit_ids", 0, 1), Rule("ids_in_range"), Rule("no_real_pad_id"))
WINDOW_RULES = (
    Rule("monotone_visit_ids"),
    Rule("ids_in_range"),
    Rule("aligned_lengths"),
    Rule("mask_sum"),
    Rule("mask_ones_then_zeros"),
    Rule("padding_values"),
    Rule("no_real_pad_id"),
    Rule("visit_zero_is_real"),
)


def token_facts(tokens: pl.DataFrame, vocabulary_size: int) -> pl.DataFrame:
    """Per token: the step in visit_id, and how many of its values break each other rule."""
    subject, visit, code = pl.col("subject_index"), pl.col("visit_id"), pl.col("code_id")
    subject_step = subject.diff().fill_null(1)
    step = (
        pl.when(subject_step == 0)
        .then(visit.diff())
        .when((subject_step == 1) & (visit == 0))
        .then(0)
        .otherwise(-1)
    )
    in_range = code.is_between(0, vocabulary_size - 1) & (pl.col("age") <= TOP_AGE)
    return tokens.select(
        monotone_visit_ids=step.clip(-1, 2), ids_in_range=~in_range, no_real_pad_id=code == PAD
    ).cast(pl.Int8)


def window_facts(
    padded: PaddedWindows, expected_lengths: NDArray[Any], vocabulary_size: int, max_length: int
) -> dict[str, NDArray[Any]]:
    """Per window, how many slots break each rule."""
    tensors = (padded.codes, padded.ages, padded.visit_ids, padded.attention_mask)
    widths = [tensor.shape[1] for tensor in tensors]
    codes, ages, visit_ids, mask = (tensor[:, : min(widths)] for tensor in tensors)
    real = mask == 1
    steps = np.diff(visit_ids, axis=1)

    def count(broken: NDArray[np.bool_]) -> Any:
        return np.count_nonzero(broken, axis=1)

    out_of_range = (codes < 0) | (codes >= vocabulary_size) | (ages > TOP_AGE)
    misfit = max(widths) - min(widths) + max(max(widths) - max_length, 0)
    return {
        "monotone_visit_ids": count(real[:, 1:] & real[:, :-1] & ((steps < 0) | (steps > 1))),
        "ids_in_range": count(real & out_of_range),
        "aligned_lengths": np.full(len(codes), misfit),
        "mask_sum": mask.sum(axis=1, dtype=np.int64) - expected_lengths,
        "mask_ones_then_zeros": count(real[:, 1:] & ~real[:, :-1]) + count(~real & (mask != 0)),
        "padding_values": count(~real & ((codes != PAD) | (ages != 0) | (visit_ids != 0))),
        "no_real_pad_id": count(real & (codes == PAD)),
        "visit_zero_is_real": 1 - count(real[:, :1] & (visit_ids[:, :1] == 0)),
    }
