"""Token rows, built with no sight of any label, and the shard that holds them.

A token stands for all the rows of one code in one visit.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.engine.stage import stage
from ehrpipe.indices import Indices, is_sorted, run_offsets, spans, stable_order
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import Frames, InMemory, read_frame, visits_of_tokens
from ehrpipe.tables.ancestors import code_ids, ids_in
from ehrpipe.tables.code_enums import code_names, sequence_keys, with_more_names
from ehrpipe.tables.moments import END, START, Moment
from ehrpipe.tables.splits import SplitRule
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
# In `recent`, a code's first result in a visit weighs exp(-4) times as much as its last.
_RECENT_DECAY = 4.0
_MOST_ROWS = np.iinfo(np.uint16).max
_LONGEST_DAYS = float(np.finfo(np.float16).max)


class CodeRuns(NamedTuple):
    """Events in an order in which each token's rows are one run, sorted by time."""

    rows: pl.DataFrame
    offsets: Indices  # (tokens + 1,)
    chosen: Indices  # (tokens,) the row that gives the token its block, bin and time


def _result_that_counts(results: pl.DataFrame) -> pl.Series:
    """Which of a code's results in one visit names its token. `place` puts them in order of time.

    It is the last one with a value, which is what a clinician would see at discharge. If none has
    a value, it is the first. Where several blocks have the code, only the first block counts.
    """
    place, has_value = pl.col("place"), pl.col("value").is_not_null()
    by_block = results.group_by("token", "block").agg(
        last_with_value=pl.when(has_value).then(place).max(), first=place.min()
    )
    first_block = by_block.sort("token", "block").filter(pl.col("token").is_first_distinct())
    return first_block.select(pl.coalesce("last_with_value", "first")).to_series()


def code_runs(events: pl.DataFrame) -> CodeRuns:
    """The result does not depend on the order of the rows."""
    key = sequence_keys(events, one_block_a_code=True)
    if not is_sorted(key):
        order = stable_order(key)
        events, key = events[order], key[order]
    offsets = run_offsets(key)
    chosen, sizes = offsets[:-1].copy(), np.diff(offsets)
    # Most tokens have one row. Only the others need sorting, and a choice.
    shared = np.flatnonzero(sizes > 1)
    places = spans(offsets[shared], sizes[shared])
    several = events[places].with_columns(place=places, token=key[places])
    several = several.sort("token", "known_at", "value", "known_at_is_date", "block", "place")
    if not is_sorted(moved := several["place"].to_numpy()):
        order = np.arange(len(events))
        order[places] = moved
        events = events[order]
    chosen[shared] = _result_that_counts(several.with_columns(place=places)).to_numpy()
    return CodeRuns(events, offsets, chosen)


def token_rows(visits: pl.DataFrame, events: pl.DataFrame, vocabulary: Vocabulary) -> pl.DataFrame:
    """In sequence order: by visit, block and code. A visit with no event gets an [EMPTY] token."""
    if vocabulary.bins_only:
        # Such a vocabulary knows neither bounded numbers nor words.
        exact = pl.col("value_bound").fill_null(0) == 0
        events = events.with_columns(value=pl.when(exact).then("value"))
    else:
        events = settle_results(events, vocabulary.free_text)
    runs = code_runs(events.select(RUN_COLUMNS))
    chosen = runs.rows.drop("known_at_is_date")[runs.chosen]
    latest = runs.rows.select(_KNOWN_AT.time, _KNOWN_AT.is_date)[runs.offsets[1:] - 1]
    units = vocabulary.ranked_units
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
        count=pl.Series(np.diff(runs.offsets).clip(max=_MOST_ROWS), dtype=pl.UInt16),
        elapsed_days=elapsed.to_series().cast(pl.Float32),
    )
    if vocabulary.scales:
        summaries = _summaries(runs, normal_scores(runs.rows, vocabulary.scales, units))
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


def _summaries(runs: CodeRuns, scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """(SUMMARIES, tokens), of the rows that have a score."""
    summaries = np.full((len(SUMMARIES), len(runs.chosen)), np.nan, np.float32)
    scored = ~np.isnan(scores)
    token = np.repeat(np.arange(len(runs.chosen)), np.diff(runs.offsets))[scored]
    score = scores[scored].astype(np.float64)
    time = runs.rows["known_at"].to_physical().to_numpy()[scored]
    offsets = run_offsets(token)
    first, last, sizes = offsets[:-1], offsets[1:] - 1, np.diff(offsets)

    def total(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.add.reduceat(values, first)

    span = np.repeat((time[last] - time[first]).clip(min=1), sizes)
    weight = np.exp(-_RECENT_DECAY * (np.repeat(time[last], sizes) - time) / span)
    mean = total(score) / sizes
    columns = {
        "last": score[last],
        "first": score[first],
        "mean": mean,
        "lowest": np.minimum.reduceat(score, first),
        "highest": np.maximum.reduceat(score, first),
        "recent": total(score * weight) / total(weight),
        "spread": np.sqrt(total((score - np.repeat(mean, sizes)) ** 2) / sizes),
    }
    places = token[first]
    for summary, name in zip(summaries, SUMMARIES, strict=True):
        summary[places] = columns[name]
    return summaries


def to_shard(
    tokens: pl.DataFrame,
    visits: pl.DataFrame,
    subjects: pl.DataFrame,
    traits: pl.DataFrame,
    vocabulary: Vocabulary,
) -> Shard:
    """A record is a run of `subject_index` in `visits`. Several records may share a `subject_id`.

    `visits` may have a column `is_open`, for a stay in progress. Its `end` is then the landmark.
    """
    subject_offsets = run_offsets(visits["subject_index"].to_numpy())
    owners = visits.select("subject_id")[subject_offsets[:-1]]
    records = owners.join(subjects, "subject_id", "left", maintain_order="left")
    previous = Moment("previous")
    gaps = visits.with_columns(column.shift() for column in END.renamed("previous")).select(
        pl.when(pl.col("visit_id") > 0).then(previous.days_until(END)).cast(pl.Float32)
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
    is_open = pl.col("is_open") if "is_open" in visits.columns else pl.lit(False)
    named = ids_in(visits["kind"], vocabulary.visit_kinds, len(SPECIAL_KINDS), default=UNKNOWN_KIND)
    # A stay's kind can be settled at discharge, as when an emergency visit becomes an admission.
    kind = pl.when(is_open).then(IN_PROGRESS).when("is_day_visit").then(DAY_VISIT).otherwise(named)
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
    traits = settle_results(traits, vocabulary.free_text)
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


def tokenise(
    kept: Frames[Any], vocabulary: Vocabulary, splits: SplitRule, shortlisted: Frames[Any] | None
) -> InMemory[TokenFacts]:
    """With the labels of a worklist as `shortlisted`, other subjects' events are left out."""
    visits, events = read_frame(kept, "visits"), read_frame(kept, "events", without=["occurred_at"])
    if shortlisted:
        listed = read_frame(shortlisted, "labels")["subject_id"].implode()
        events = events.filter(visits["subject_id"].is_in(listed).gather(events["visit_index"]))
    rows = token_rows(visits, events, vocabulary)
    return InMemory({"tokens": rows, "subjects": splits.subjects(kept)}, TokenFacts(len(rows)))


def shard_of(kept: Frames[Any], tokenised: Frames[Any], vocabulary: Vocabulary) -> Shard:
    rows = read_frame(tokenised, "tokens", without=NOT_IN_SHARDS)
    visits = read_frame(*visits_of_tokens(kept, tokenised))
    traits = read_frame(kept, "traits") if vocabulary.traits else pl.DataFrame()
    return to_shard(rows, visits, read_frame(tokenised, "subjects"), traits, vocabulary)


@stage(version=4)
def tokens(
    folder: Path,
    kept_rows: Entry[None],
    vocabulary: Entry[Any],
    splits: SplitRule,
    shortlisted: Entry[None] | None = None,
) -> TokenFacts:
    known = Vocabulary.load(vocabulary.folder)
    return tokenise(kept_rows, known, splits, shortlisted).store(folder)


@stage(version=2)
def shards(
    folder: Path, kept_rows: Entry[None], tokens: Entry[Any], vocabulary: Entry[Any]
) -> ShardFacts:
    shard = shard_of(kept_rows, tokens, Vocabulary.load(vocabulary.folder))
    write_shard(shard, folder)
    return ShardFacts(len(shard.split), len(shard.gap_days), len(shard.codes))
