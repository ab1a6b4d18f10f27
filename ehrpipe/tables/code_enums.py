"""A partition's codes as an Enum, so that work on millions of rows is work on small integers."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.indices import is_sorted, stable_order
from ehrpipe.store.stage_frames import enum_at


def as_enum(codes: pl.Series) -> pl.Series:
    """Text gets its categories in alphabetical order. An Enum keeps its own."""
    if isinstance(codes.dtype, pl.Enum):
        return codes
    return codes.cast(pl.Enum(codes.drop_nulls().unique().sort().cast(pl.String)))


def concat_coded(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Their codes become one Enum, of just those that occur and in alphabetical order."""
    codes = [as_enum(frame["code"]) for frame in frames]
    kind = pl.Enum(pl.concat(count_codes(some)["code"] for some in codes).unique().sort())
    names = list(map(code_names, codes))
    known = pl.concat(names).cast(kind, strict=False)  # once, since a cast copies all the names
    starts = accumulate(map(len, names[:-1]), initial=0)
    return pl.concat(
        frame.with_columns(known[start:].gather(some.to_physical()))
        for frame, some, start in zip(frames, codes, starts, strict=True)
    )


def code_names(codes: pl.Series) -> pl.Series:
    assert isinstance(codes.dtype, pl.Enum)
    return codes.dtype.categories.alias("code")


def sequence_keys(rows: pl.DataFrame, *, one_block_a_code: bool = False) -> NDArray[np.int64]:
    """Integers that sort as `visit_index`, `block` and `code` do.

    With `one_block_a_code`, a code that several blocks have counts under just one of them. Equal
    keys then mean the same visit and code. Mostly no code is shared, and one sort serves both ends.
    """
    codes, blocks = rows["code"].to_physical().to_numpy(), rows["block"].to_numpy()
    count = int(codes.max(initial=0)) + 1
    if one_block_a_code:
        block_of, index = np.zeros(count, blocks.dtype), codes.astype(np.intp)
        block_of[index] = blocks
        blocks = block_of.take(index)
    keys = rows["visit_index"].to_numpy().astype(np.int64)
    keys *= int(blocks.max(initial=0)) + 1
    keys += blocks
    keys *= count
    keys += codes
    return keys


def in_sequence(rows: pl.DataFrame) -> pl.DataFrame:
    keys = sequence_keys(rows)
    return rows if is_sorted(keys) else rows[stable_order(keys)]


def with_more_names(codes: pl.Series, more: pl.Series) -> pl.Series:
    names = pl.concat([code_names(codes), more.alias("code")]).unique(maintain_order=True)
    return enum_at(names, codes.to_physical())


def count_codes(codes: pl.Series) -> pl.DataFrame:
    names = code_names(codes)
    rows = np.bincount(codes.to_physical().to_numpy(), minlength=len(names))
    return pl.DataFrame({"code": names, "rows": rows}).filter(pl.col("rows") > 0)
