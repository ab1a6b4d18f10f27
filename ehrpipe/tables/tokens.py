"""Token rows, built with no sight of any label, and the shard that holds them.

A token stands for all the rows of one code in one visit.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.engine.stage import stage
from ehrpipe.indices import is_sorted, run_offsets, stable_order
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import Frames, read_frame, visits_of_tokens
from ehrpipe.tables.ancestors import code_ids, ids_in
from ehrpipe.tables.code_enums import code_names, sequence_keys, with_more_names
from ehrpipe.tables.code_runs import code_runs, sum_up
from ehrpipe.tables.hiding import AGE, SEX, without_excluded
from ehrpipe.tables.moments import END, START, Moment
from ehrpipe.tables.value_ranks import normal_scores, settle_results, token_codes
from ehrpipe.tensors.shards import ARRAYS, DEFAULTS, SEXES, SPLITS, SUMMARIES, Shard, write_shard
from ehrpipe.tensors.vocabulary import (
    DAY_VISIT,
    EMPTY,
    IN_PROGRESS,
    SPECIAL_CODES,
    SPECIAL_KINDS,
    UNK,
    UNKNOWN_KIND,
    Vocabulary,
)

RUN_COLUMNS = ("visit_index", "block", "code", "value", "unit", "known_at", "known_at_is_date")
# Columns of token rows that are there for checks and for people, and that no model sees.
NOT_IN_SHARDS = ("code", "value", "known_at", "last_known_at")

_KNOWN_AT = Moment("known_at")
_MOST_ROWS = np.iinfo(np.uint16).max
_LONGEST_DAYS = float(np.finfo(np.float16).max)


def token_rows(visits: pl.DataFrame, events: pl.DataFrame, vocabulary: Vocabulary) -> pl.DataFrame:
    """In sequence order: by visit, block and code. A visit with no event gets an [EMPTY] token."""
    events = without_excluded(events, vocabulary.excluded)
    if vocabulary.bins_only:
        # Such a vocabulary knows neither bounded numbers nor words.
        exact = pl.col("value_bound").fill_null(0) == 0
        events = events.with_columns(value=pl.when(exact).then("value"))
    else:
        events = settle_results(events, vocabulary.free_text)
    runs = code_runs(events.select(*RUN_COLUMNS, "^(since|stop)$"))
    units = vocabulary.ranked_units
    scores = normal_scores(runs.rows, vocabulary.scales, units) if vocabulary.scales else None
    summed = sum_up(runs, scores)
    chosen = runs.rows.select("block", "code", "value", "unit", "known_at")[summed.chosen]
    chosen = chosen.with_columns(visit_index=pl.Series(summed.visit_index, dtype=pl.UInt32))
    latest = runs.rows.select(_KNOWN_AT.time, _KNOWN_AT.is_date)[summed.latest]
    binned = token_codes(chosen, vocabulary.bins, units)
    codes = with_more_names(binned, pl.Series([SPECIAL_CODES[EMPTY]]))
    ids = code_ids(code_names(codes), vocabulary)
    ends = visits.select(END.time, END.is_date)[chosen["visit_index"]]
    elapsed = latest.hstack(ends).select(_KNOWN_AT.days_until(END).clip(0, _LONGEST_DAYS))
    tokens = chosen.select(
        "visit_index",
        "block",
        "known_at",
        "value",
        code=codes,
        code_id=ids.gather(codes.to_physical()),
        last_known_at=_where_other(latest["known_at"], chosen["known_at"]),
        count=pl.Series(summed.rows.clip(max=_MOST_ROWS), dtype=pl.UInt16),
        elapsed_days=elapsed.to_series().cast(pl.Float32),
    )
    if (summaries := summed.summaries) is not None:
        # The model cannot tell what an unknown code's value is a value of.
        summaries[:, tokens["code_id"].to_numpy() == UNK] = np.nan
        tokens = tokens.hstack(list(map(pl.Series, SUMMARIES, summaries)))
    if not is_sorted(keys := sequence_keys(chosen)):
        tokens = tokens[stable_order(keys)]

    sizes = np.bincount(tokens["visit_index"].to_numpy(), minlength=len(visits))
    if not sizes.all():
        empty = visits.with_row_index("visit_index").filter(sizes == 0)
        fillers = empty.select(
            "visit_index",
            block=0,
            known_at=END.earliest,
            code=pl.lit(SPECIAL_CODES[EMPTY], codes.dtype),
            code_id=EMPTY,
            count=1,
            **{name: DEFAULTS[name] for name in tokens.columns if name in DEFAULTS},
        )
        fillers = fillers.cast({name: tokens.schema[name] for name in fillers.columns})
        fillers = pl.concat([tokens.clear(), fillers], how="diagonal")
        tokens = tokens.merge_sorted(fillers, "visit_index")
    return visits.select("subject_index", "visit_id", "age")[tokens["visit_index"]].hstack(tokens)


def _where_other(times: pl.Series, others: pl.Series) -> pl.Series:
    """Null elsewhere. `pl.when` would leave the times under the nulls, and they would be stored."""
    rows = (times != others).arg_true()
    return times.clear(len(times)).scatter(rows, times[rows])


def to_shard(
    tokens: pl.DataFrame,
    visits: pl.DataFrame,
    subjects: pl.DataFrame,
    traits: pl.DataFrame,
    vocabulary: Vocabulary,
) -> Shard:
    """`visits` may be steps, which say whether each `is_open` and whether it `is_partial`."""
    if "is_partial" not in visits.columns:
        visits = visits.with_columns(is_open=False, is_partial=False)
    subject_offsets = run_offsets(visits["subject_index"].to_numpy())
    owners = visits.select("subject_id")[subject_offsets[:-1]]
    records = owners.join(subjects, "subject_id", "left", maintain_order="left")
    previous = Moment("previous")
    last_finished = (
        pl.when(~pl.col("is_partial")).then(column).forward_fill().shift()
        for column in (*END.renamed("previous"), pl.col("subject_index").alias("previous_subject"))
    )
    is_own = pl.col("previous_subject") == pl.col("subject_index")
    gaps = visits.with_columns(last_finished).select(
        pl.when(is_own).then(previous.days_until(END)).cast(pl.Float32)
    )

    def index_in(column: str, names: tuple[str, ...]) -> np.ndarray:
        return records[column].cast(pl.Enum(names)).to_physical().cast(pl.UInt8).to_numpy()

    shard = Shard(
        codes=tokens["code_id"].to_numpy(),
        ages=tokens["age"].to_numpy(),
        visit_ids=tokens["visit_id"].to_numpy(),
        blocks=tokens["block"].to_numpy(),
        visit_offsets=run_offsets(tokens["visit_index"].to_numpy()),
        subject_offsets=subject_offsets,
        gap_days=gaps.to_series().fill_null(np.nan).to_numpy(),
        sex=index_in("sex", SEXES),
        split=index_in("split", SPLITS),
    )
    if AGE in vocabulary.excluded:
        shard = replace(shard, ages=np.zeros_like(shard.ages))
    if SEX in vocabulary.excluded:
        shard = replace(shard, sex=np.full_like(shard.sex, SEXES.index("unknown")))
    if visits["is_partial"].any():
        shard = replace(shard, is_partial=visits["is_partial"].to_numpy())
    if vocabulary.bins_only:
        return shard
    return replace(
        shard,
        **_token_details(tokens),
        **_visit_details(visits, vocabulary),
        **_trait_arrays(owners, traits, vocabulary),
    )


def _token_details(tokens: pl.DataFrame) -> dict[str, NDArray[Any]]:
    """Those that say anything. A shard reads the others as their defaults."""
    arrays: dict[str, NDArray[Any]] = {}
    if SUMMARIES[0] in tokens.columns:
        arrays["values"] = tokens.select(SUMMARIES).to_numpy(order="c").astype(np.float16)
    if (tokens["count"] > 1).any():
        arrays["counts"] = tokens["count"].to_numpy()
    for name in DEFAULTS.keys() & tokens.columns:  # a column that is named like an input
        if (tokens[name] != DEFAULTS[name]).any():
            arrays[name] = tokens[name].to_numpy().astype(ARRAYS[name].dtype)
    return arrays


def _visit_details(visits: pl.DataFrame, vocabulary: Vocabulary) -> dict[str, NDArray[Any]]:
    named = ids_in(visits["kind"], vocabulary.visit_kinds, len(SPECIAL_KINDS), default=UNKNOWN_KIND)
    # A stay's kind can be settled at discharge, as when an emergency visit becomes an admission.
    kind = (
        pl.when("is_open").then(IN_PROGRESS).when("is_day_visit").then(DAY_VISIT).otherwise(named)
    )
    details = visits.with_columns(start_is_date=False).select(
        stay_days=START.days_until(END).clip(0).cast(pl.Float32), visit_kinds=kind.cast(pl.UInt16)
    )
    return {column.name: column.to_numpy() for column in details}


def _trait_arrays(
    owners: pl.DataFrame, traits: pl.DataFrame, vocabulary: Vocabulary
) -> dict[str, NDArray[Any]]:
    """A trait outside the vocabulary is left out. Several values of one trait give their mean."""
    if not vocabulary.traits or traits.is_empty():
        return {}
    traits = settle_results(without_excluded(traits, vocabulary.excluded), vocabulary.free_text)
    scores = normal_scores(traits, vocabulary.scales, vocabulary.ranked_units)
    known = (
        traits.select(
            "subject_id",
            code_id=ids_in(traits["code"], vocabulary.traits, 0, default=-1),
            score=pl.Series(scores, nan_to_null=True).cast(pl.Float64),
        )
        .filter(pl.col("code_id") >= 0)
        .group_by("subject_id", "code_id")
        .mean()
    )
    rows = owners.with_row_index("record").join(known, "subject_id").sort("record", "code_id")
    return {
        "trait_offsets": np.searchsorted(rows["record"].to_numpy(), np.arange(len(owners) + 1)),
        "trait_codes": rows["code_id"].to_numpy(),
        "trait_values": rows["score"].cast(pl.Float32).to_numpy(),
    }


@dataclass(frozen=True)
class TokenFacts:
    tokens: int


@dataclass(frozen=True)
class ShardFacts:
    subjects: int
    visits: int
    tokens: int


def shard_of(kept: Frames[Any], tokenised: Frames[Any], vocabulary: Vocabulary) -> Shard:
    rows = read_frame(tokenised, "tokens", without=NOT_IN_SHARDS)
    visits = read_frame(*visits_of_tokens(kept, tokenised))
    traits = read_frame(kept, "traits") if vocabulary.traits else pl.DataFrame()
    return to_shard(rows, visits, read_frame(tokenised, "subjects"), traits, vocabulary)


@stage(version=3)
def shards(
    folder: Path, kept_rows: Entry[None], tokens: Entry[Any], vocabulary: Entry[Any]
) -> ShardFacts:
    shard = shard_of(kept_rows, tokens, Vocabulary.load(vocabulary.folder))
    write_shard(shard, folder)
    return ShardFacts(len(shard.split), len(shard.gap_days), len(shard.codes))
