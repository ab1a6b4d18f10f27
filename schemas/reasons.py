"""Why a row is set aside. Where several reasons apply, the first in this order is recorded."""

from enum import IntEnum

import polars as pl


class Reason(IntEnum):
    FILTERED = 0
    MALFORMED_ROW = 1
    UNREADABLE_TIME = 2
    MISSING_ID = 3
    DAMAGED_ID = 4
    CONFLICTING_ROWS = 5
    UNKNOWN_SUBJECT = 6
    SUBJECT_SET_ASIDE = 7
    UNKNOWN_VISIT = 8
    OTHER_SUBJECTS_VISIT = 9
    VISIT_SET_ASIDE = 10
    MISSING_CODE = 11
    MISSING_TIME = 12
    ENDS_BEFORE_START = 13
    BEFORE_BIRTH = 14
    AFTER_DEATH = 15
    # The rest, like FILTERED, are counted but are no faults.
    UNMAPPED = 16
    NO_CODE = 17
    OPEN_VISIT = 18
    DUPLICATE = 19

    def where(self, condition: pl.Expr) -> pl.Expr:
        return pl.when(condition).then(pl.lit(self.value, pl.UInt8))


NAMES = tuple(reason.name.lower() for reason in Reason)
FAULTS = NAMES[Reason.MALFORMED_ROW : Reason.AFTER_DEATH + 1]

IS_KEPT = pl.col("reason").is_null()


def first_reason(*reasons: pl.Expr | str) -> pl.Expr:
    return pl.min_horizontal(*reasons).cast(pl.UInt8).alias("reason")


def has_reason(*reasons: Reason) -> pl.Expr:
    return pl.col("reason").is_in([reason.value for reason in reasons]).fill_null(False)
