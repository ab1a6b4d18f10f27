"""Token rows, built with no sight of any label, and the shard that holds them."""

import numpy as np
import polars as pl

from ehrpipe.tables.codes import code_names, with_more_names
from ehrpipe.tables.moments import END, Moment
from ehrpipe.tables.results import one_per_visit
from ehrpipe.tables.vocabulary import token_codes
from ehrpipe.tensors.shards import SEXES, SPLITS, Shard
from ehrpipe.tensors.vocabulary import EMPTY, SPECIAL_CODES, UNK, Vocabulary


def token_rows(visits: pl.DataFrame, events: pl.DataFrame, vocabulary: Vocabulary) -> pl.DataFrame:
    events = one_per_visit(events)
    codes = with_more_names(token_codes(events, vocabulary.bins), pl.Series([SPECIAL_CODES[EMPTY]]))
    # A code that is spelled like a special token must not act as one.
    first = len(SPECIAL_CODES)
    ids = code_names(codes).replace_strict(
        pl.Series(vocabulary.codes[first:], dtype=pl.String),
        pl.int_range(first, len(vocabulary), dtype=pl.Int32, eager=True),
        default=UNK,
        return_dtype=pl.Int32,
    )
    tokens = events.select(
        "visit_index", "block", "known_at", code=codes, code_id=ids.gather(codes.to_physical())
    )
    sizes = np.bincount(events["visit_index"].to_numpy(), minlength=len(visits))
    if not sizes.all():
        empty = visits.with_row_index("visit_index").filter(sizes == 0)
        fillers = empty.select(
            "visit_index",
            block=pl.lit(0, pl.UInt8),
            known_at=END.earliest,
            code=pl.lit(SPECIAL_CODES[EMPTY], codes.dtype),
            code_id=pl.lit(EMPTY, pl.Int32),
        )
        tokens = tokens.merge_sorted(fillers, "visit_index")
    return visits.select("subject_index", "visit_id", "age")[tokens["visit_index"]].hstack(tokens)


def _offsets(*keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys starts, and where the last one ends."""
    starts = np.ones(len(keys[0]), dtype=bool)
    starts[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    return np.append(np.flatnonzero(starts), len(starts))


def to_shard(tokens: pl.DataFrame, visits: pl.DataFrame, subjects: pl.DataFrame) -> Shard:
    subjects = subjects.filter(pl.col("subject_id").is_in(visits["subject_id"].implode()))
    previous = Moment("previous")
    gaps = visits.with_columns(column.shift() for column in END.renamed("previous")).select(
        pl.when(pl.col("visit_id") > 0).then(previous.days_until(END)).cast(pl.Float32)
    )

    def index_in(column: str, names: tuple[str, ...]) -> np.ndarray:
        return subjects[column].cast(pl.Enum(names)).to_physical().cast(pl.UInt8).to_numpy()

    return Shard(
        codes=tokens["code_id"].to_numpy(),
        ages=tokens["age"].to_numpy(),
        visit_ids=tokens["visit_id"].to_numpy(),
        blocks=tokens["block"].to_numpy(),
        visit_offsets=_offsets(tokens["visit_index"].to_numpy()),
        subject_offsets=_offsets(visits["subject_index"].to_numpy()),
        gap_days=gaps.to_series().fill_null(np.nan).to_numpy(),
        sex=index_in("sex", SEXES),
        split=index_in("split", SPLITS),
    )
