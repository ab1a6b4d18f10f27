"""Great Expectations: the named suites. invariants.py lays the tensors out as their rows.

Each expectation on the tensors names, in its `meta`, the check of checks.yaml that it decides.
"""

from dataclasses import dataclass

import great_expectations.expectations as gxe
from ehrpipe.schemas.invariants import SLOT_TENSORS, TRAIT_TENSORS, VISIT_TENSORS

from ehrpipe.tensors.shards import TOP_AGE
from ehrpipe.tensors.vocabulary import PAD


@dataclass(frozen=True)
class Suite:
    """A `gx.ExpectationSuite` can only be made inside a context, so the checkpoint makes it."""

    name: str
    expectations: list[gxe.Expectation]

    @property
    def checks(self) -> list[str]:
        return [one.meta["check"] for one in self.expectations if one.meta]


def _between(check: str, column: str, low: int | None, high: int | None) -> gxe.Expectation:
    return gxe.ExpectColumnValuesToBeBetween(
        column=column, min_value=low, max_value=high, meta={"check": check}
    )


def _equal(check: str, *columns: str) -> gxe.Expectation:
    return gxe.ExpectMulticolumnValuesToBeEqual(
        column_list=list(columns), ignore_row_if="never", meta={"check": check}
    )


def tokens(vocabulary_size: int) -> Suite:
    """A row per stored token."""
    return Suite(
        "tokens",
        [
            _between("monotone_visit_ids", "visit_id_step", 0, 1),
            _between("ids_in_range", "codes", 0, vocabulary_size - 1),
            _between("ids_in_range", "ages", 0, TOP_AGE),
            gxe.ExpectColumnValuesToNotBeInSet(
                column="codes", value_set=[PAD], meta={"check": "no_real_pad_id"}
            ),
        ],
    )


def windows(max_length: int) -> Suite:
    """A row per window that the model is given."""
    aligned = [
        _equal("aligned_lengths", *(f"{name}_length" for name in tensors))
        for tensors in (SLOT_TENSORS, VISIT_TENSORS, TRAIT_TENSORS)
    ]
    return Suite(
        "windows",
        [
            *aligned,
            _between("aligned_lengths", "attention_mask_length", 1, max_length),
            _equal("mask_sum", "mask_sum", "token_count"),
            # Visit 0 and padding share the ID 0, so only the mask can say that a token is real.
            _between("visit_zero_is_real", "first_visit_id", 0, 0),
            _between("visit_zero_is_real", "first_mask", 1, 1),
        ],
    )


def real_slots(vocabulary_size: int) -> Suite:
    """A row per slot whose mask is 1: it is a token, and no padding comes before it."""
    unbroken = _between("mask_ones_then_zeros", "previous_mask", 1, 1)
    return Suite("real_slots", [*tokens(vocabulary_size).expectations, unbroken])


def padding() -> Suite:
    """A row per slot whose mask is not 1."""
    mask, *tensors = SLOT_TENSORS
    return Suite(
        "padding",
        [
            _between("mask_ones_then_zeros", mask, 0, 0),
            _equal("padding_values", "pad_value", *tensors),
        ],
    )


def delivery() -> Suite:
    """A row per check, with its `share` of failures and its two thresholds."""
    return Suite(
        "delivery",
        [
            gxe.ExpectColumnPairValuesAToBeGreaterThanB(
                column_A=limit, column_B="share", or_equal=True
            )
            for limit in ("warn_above", "fail_above")
        ],
    )
