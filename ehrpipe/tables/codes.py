"""A partition's codes as an Enum, so that work on millions of rows is work on small integers."""

import numpy as np
import polars as pl
from numpy.typing import NDArray


def as_enum(codes: pl.Series) -> pl.Series:
    """Its categories are in the order of their text."""
    if codes.null_count() == len(codes):
        return pl.Series(codes.name, dtype=pl.Enum([])).extend_constant(None, len(codes))
    encoded = codes.rechunk().to_arrow().dictionary_encode()
    names = pl.Series(codes.name, encoded.dictionary, pl.String)
    return names.cast(pl.Enum(names.sort())).gather(pl.Series(encoded.indices))


def code_names(codes: pl.Series) -> pl.Series:
    assert isinstance(codes.dtype, pl.Enum)
    return codes.dtype.categories.alias("code")


def code_positions(codes: pl.Series) -> NDArray[np.int64]:
    return codes.to_physical().to_numpy().astype(np.int64)


def with_more_names(codes: pl.Series, more: pl.Series) -> pl.Series:
    names = code_names(codes)
    kind = pl.Enum(pl.concat([names, more.alias("code")]).unique(maintain_order=True))
    return names.cast(kind).gather(codes.to_physical())


def count_codes(codes: pl.Series) -> pl.DataFrame:
    names = code_names(codes)
    rows = np.bincount(code_positions(codes), minlength=len(names))
    return pl.DataFrame({"code": names, "rows": rows}).filter(pl.col("rows") > 0)
