"""Which entry of the vocabulary stands for a code."""

import polars as pl

from ehrpipe.tensors.vocabulary import SPECIAL_CODES, UNK, Vocabulary


def ids_in(names: pl.Series, listed: tuple[str, ...], first: int, *, default: int) -> pl.Series:
    """Each name's index in `listed`, from `first` on: no code may pass for a special token."""
    return names.cast(pl.String).replace_strict(
        pl.Series(listed[first:], dtype=pl.String),
        pl.int_range(first, len(listed), dtype=pl.Int32, eager=True),
        default=default,
        return_dtype=pl.Int32,
    )


def code_ids(names: pl.Series, vocabulary: Vocabulary) -> pl.Series:
    """`names` are distinct, and a result's name ends in its bin."""
    return ids_in(names, vocabulary.codes, len(SPECIAL_CODES), default=UNK)
