"""Each subject's split. It depends on that subject's own rows and the settings alone."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.config.settings import SplitSettings
from ehrpipe.errors import UsageError
from ehrpipe.schemas.reasons import IS_KEPT, Reason, first_reason
from ehrpipe.store.stage_frames import Frames, read_frame, scan_frame
from ehrpipe.tables.moments import START
from ehrpipe.tables.subjects import ATTRIBUTES, mark_repeats

_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["tuning", "tune", "val", "valid", "validation", "dev"], "tuning"),
    **dict.fromkeys(["held_out", "held-out", "heldout", "holdout", "test"], "held_out"),
}


def hash_splits(keys: pl.Series, settings: SplitSettings) -> pl.Series:
    texts = (f"{settings.seed}:" + keys).cast(pl.Binary).to_list()
    digests = b"".join([hashlib.blake2b(text, digest_size=8).digest() for text in texts])
    position = pl.lit(pl.Series(np.frombuffer(digests, ">u8") / 2**64))
    # Where a date or a site says what is held out, the hash only picks the tuning subjects.
    last = "train" if settings.cut or settings.held_out_where else "held_out"
    return pl.select(
        split=pl.when(position >= 1 - settings.held_out)
        .then(pl.lit(last))
        .when(position >= 1 - settings.held_out - settings.tuning)
        .then(pl.lit("tuning"))
        .otherwise(pl.lit("train"))
    ).to_series()


def is_at_held_out_site(settings: SplitSettings) -> pl.Expr:
    """For rows that have the attributes of a subject and of a visit."""
    tests = (
        pl.col(ATTRIBUTE + name).str.to_lowercase().is_in([value.lower() for value in values])
        for name, values in settings.held_out_where.items()
    )
    return pl.all_horizontal(tests).fill_null(False)


def _with_splits(
    subjects: pl.DataFrame, stays: pl.LazyFrame, settings: SplitSettings, *, supplied: bool
) -> pl.DataFrame:
    """Adds `split`. Subjects that the supplied splits leave out fall to the hash.

    Unless `supplied`, those splits leave nobody to train on, and only their `held_out` stands.
    With `held_out_from`, this is the split of the subject's landmarks before that date.
    """
    keys = subjects["subject_id"]
    if settings.by or settings.held_out_where:
        earlier = stays.filter(START.time < (settings.cut or datetime.max))
        described = subjects.select("subject_id", ATTRIBUTES).join(
            earlier.select("subject_id", "start", ATTRIBUTES).collect(), "subject_id", "left"
        )
    if settings.by:
        group = pl.col(ATTRIBUTE + settings.by)
        first = described.group_by("subject_id").agg(
            key=group.sort_by("start", group).drop_nulls().first()
        )
        groups = keys.to_frame().join(first, "subject_id", "left", maintain_order="left")
        keys = groups["key"].fill_null(keys)
    split = pl.lit(hash_splits(keys, settings))
    if settings.held_out_where:
        held_out = described.filter(is_at_held_out_site(settings))["subject_id"]
        is_held_out = pl.col("subject_id").is_in(held_out.implode())
        split = pl.when(is_held_out).then(pl.lit("held_out")).otherwise(split)
    if settings.is_random:
        listed = pl.col("supplied_split")
        split = pl.coalesce(
            listed if supplied else pl.when(listed == "held_out").then(listed), split
        )
    return subjects.with_columns(split=split)


@dataclass(frozen=True)
class SplitRule:
    """How subjects are split: as delivered, where that leaves some to train on, or by settings."""

    settings: SplitSettings
    supplied: bool
    from_date: datetime | None = None  # then all are held out, from this time on

    def subjects(self, kept: Frames[Any]) -> pl.DataFrame:
        subjects, stays = read_frame(kept, "subjects"), scan_frame(kept, "stays")
        if self.from_date:
            return subjects.with_columns(split=pl.lit("held_out"))
        return _with_splits(subjects, stays, self.settings, supplied=self.supplied)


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
