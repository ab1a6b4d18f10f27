"""Each subject's split. It depends on that subject's own rows and the settings alone.

Only the bounds of `splits.folds` depend on the others, so that the folds are about equally large.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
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


Fold = tuple[float, float]  # the positions that are held out, from the first up to the second


def _positions(keys: pl.Series, seed: int | str) -> pl.Series:
    """Uniform between 0 and 1."""
    texts = (f"{seed}:" + keys).cast(pl.Binary).to_list()
    digests = b"".join([hashlib.blake2b(text, digest_size=8).digest() for text in texts])
    return pl.Series(np.frombuffer(digests, ">u8") / 2**64)


def hash_splits(keys: pl.Series, settings: SplitSettings, fold: Fold | None = None) -> pl.Series:
    position = pl.lit(_positions(keys, settings.seed))
    if settings.folds:
        first, end = fold or (0, 0)
        is_tuning = pl.lit(_positions(keys, f"tuning {settings.seed}")) < settings.tuning
        return pl.select(
            split=pl.when(position.is_between(first, end, closed="left"))
            .then(pl.lit("held_out"))
            .when(is_tuning)
            .then(pl.lit("tuning"))
            .otherwise(pl.lit("train"))
        ).to_series()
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


def _described(subjects: pl.DataFrame, stays: pl.LazyFrame, cut: datetime | None) -> pl.DataFrame:
    earlier = stays.filter(START.time < (cut or datetime.max))
    return subjects.select("subject_id", ATTRIBUTES).join(
        earlier.select("subject_id", "start", ATTRIBUTES).collect(), "subject_id", "left"
    )


def _keys(subjects: pl.DataFrame, stays: pl.LazyFrame, settings: SplitSettings) -> pl.Series:
    """What is hashed: each subject's first value of `by`, or else its ID."""
    ids = subjects["subject_id"]
    if not settings.by:
        return ids
    group = pl.col(ATTRIBUTE + settings.by)
    described = _described(subjects, stays, settings.cut).group_by("subject_id")
    first = described.agg(key=group.sort_by("start", group).drop_nulls().first())
    groups = ids.to_frame().join(first, "subject_id", "left", maintain_order="left")
    return groups["key"].fill_null(ids)


def _with_splits(
    subjects: pl.DataFrame,
    stays: pl.LazyFrame,
    settings: SplitSettings,
    *,
    supplied: bool,
    fold: Fold | None = None,
) -> pl.DataFrame:
    """Adds `split`. Subjects that the supplied splits leave out fall to the hash.

    Unless `supplied`, those splits leave nobody to train on, and only their `held_out` stands.
    With `held_out_from`, this is the split of the subject's landmarks before that date.
    """
    split = pl.lit(hash_splits(_keys(subjects, stays, settings), settings, fold))
    if settings.held_out_where:
        described = _described(subjects, stays, settings.cut)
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
    fold: Fold | None = None  # with `splits.folds` and no fold, nobody is held out

    def subjects(self, kept: Frames[Any]) -> pl.DataFrame:
        subjects, stays = read_frame(kept, "subjects"), scan_frame(kept, "stays")
        if self.from_date:
            return subjects.with_columns(split=pl.lit("held_out"))
        return _with_splits(subjects, stays, self.settings, supplied=self.supplied, fold=self.fold)


def fold_ranges(
    kept: Sequence[Frames[Any]], labels: Sequence[Frames[Any]], settings: SplitSettings
) -> list[Fold]:
    """Each has about as many subjects with a landmark, and at least one group of `splits.by`."""
    found, count = [], settings.folds or 1
    for rows, labelled in zip(kept, labels, strict=True):
        subjects = read_frame(rows, "subjects")
        subjects = subjects.join(read_frame(labelled, "labels"), "subject_id", "semi")
        keys = _keys(subjects, scan_frame(rows, "stays"), settings)
        found.append(_positions(keys, settings.seed).to_numpy())
    positions, sizes = np.unique(np.concatenate(found), return_counts=True)
    if len(positions) < count:
        what = f"values of {settings.by}" if settings.by else "subjects"
        raise UsageError(
            f"splits.folds: is {count}, but the cohort has only {len(positions)} {what}. "
            "Give fewer folds."
        )
    before, starts = np.cumsum(sizes) - sizes, [0]
    for left in range(count - 1, 0, -1):
        even = before[starts[-1]] + (sizes.sum() - before[starts[-1]]) / (left + 1)
        starts.append(int(np.clip(abs(before - even).argmin(), starts[-1] + 1, len(sizes) - left)))
    return list(pairwise([0.0, *positions[starts[1:]].tolist(), 2.0]))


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
