"""Splits by subject. A subject's split depends on its ID and the seed alone."""

import hashlib

import polars as pl

from ehrpipe.config.settings import SplitSettings
from ehrpipe.errors import UsageError
from ehrpipe.sources.reasons import IS_KEPT, Reason, first_reason
from ehrpipe.tables.subjects import mark_repeats

_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["tuning", "tune", "val", "valid", "validation", "dev"], "tuning"),
    **dict.fromkeys(["held_out", "held-out", "heldout", "holdout", "test"], "held_out"),
}


def hash_split(subject_id: str, settings: SplitSettings) -> str:
    digest = hashlib.blake2b(f"{settings.seed}:{subject_id}".encode(), digest_size=8).digest()
    position = int.from_bytes(digest) / 2**64
    if position >= 1 - settings.held_out:
        return "held_out"
    return "tuning" if position >= 1 - settings.held_out - settings.tuning else "train"


def with_splits(subjects: pl.DataFrame, settings: SplitSettings, *, supplied: bool) -> pl.DataFrame:
    """Adds `split`. Subjects that the supplied splits leave out fall to the hash."""
    hashed = pl.Series([hash_split(i, settings) for i in subjects["subject_id"]], dtype=pl.String)
    return subjects.with_columns(
        split=pl.coalesce("supplied_split", hashed) if supplied else hashed
    )


def settle_splits(rows: pl.DataFrame, files: list[str], *, hold_out_others: bool) -> pl.DataFrame:
    """Rows for subjects outside this delivery are no fault: one file may serve many."""
    named = pl.col("split").str.to_lowercase().replace_strict(_SPELLINGS, default=None)
    rows = rows.with_columns(other_name=named.is_null() & pl.col("split").is_not_null())
    if hold_out_others:
        # Whatever such a split was meant for, it is safe not to learn from it.
        named = pl.when("other_name").then(pl.lit("held_out")).otherwise(named)
    absent = pl.col("reason").is_in([Reason.UNKNOWN_SUBJECT.value, Reason.SUBJECT_SET_ASIDE.value])
    rows = rows.with_columns(
        first_reason("reason", Reason.FILTERED.where(absent)), split=named.cast(pl.String)
    )
    twofold = pl.col("split").filter(IS_KEPT).n_unique().over("subject_id") > 1
    for wrong, problem in (
        (pl.col("split").is_null(), "the split is not train, tuning or held_out"),
        (twofold, "this subject is listed in two splits"),
    ):
        for file, line in rows.filter(IS_KEPT & wrong).select("file", "line").head(1).rows():
            raise UsageError(f"{files[file]}, line {line}: {problem}. Correct the file.")
    return mark_repeats(rows, "subject_id")
