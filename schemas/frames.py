"""Pandera: a model for each frame that one stage stores and another reads.

A column is declared here, and nowhere else. It holds no nulls unless it says so, and must be there
unless its type ends in `| None`. A test refuses a stored column that its model does not declare.
"""

import math
from functools import partial
from typing import Any

import pandera.polars as pa
import polars as pl
from ehrpipe.schemas.reasons import NAMES

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.tensors.labels import COMPETING, NOT_AT_RISK
from ehrpipe.tensors.shards import INPUTS, SEXES, SPLITS, SUMMARIES

# Pandera would else gather every failing cell, which takes minutes for millions of them.
Field = partial(pa.Field, n_failure_cases=1)
_TIMES = "time|start|end|birth|death|follow_up"
# The model's inputs that are one real number for each token, such as `elapsed_days`.
_AMOUNTS = [
    name
    for name, array in INPUTS.items()
    if array.axis == "token" and "f" in array.dtype and not array.columns
]


def _optional(names: str) -> Any:
    """Any of the columns whose names this regular expression matches."""
    return Field(alias=f"^({names})$", regex=True, nullable=True)


def _on_every_row(data: pa.PolarsData, condition: pl.Expr) -> pl.LazyFrame:
    # Pandera lets a null verdict pass.
    return data.lazyframe.select(condition.fill_null(False).all())


class RowKeys(pa.DataFrameModel):
    """What a run of neighbouring rows shares, as `read` stores them. Faulty rows are still here."""

    subject_id: pl.String = Field(nullable=True)
    visit_id: pl.String | None = Field(nullable=True)
    file: pl.UInt32
    reason: pl.UInt8 = Field(nullable=True, lt=len(NAMES))


class _Attributes(pa.DataFrameModel):
    """The user's own columns, which are carried along and are never an input."""

    attributes: pl.String | None = _optional(f"{ATTRIBUTE}.*")


class RowCells(_Attributes):
    """The rest of each row. A table has those columns that its mapping names."""

    line: pl.UInt32
    value: pl.Float32 | None = Field(nullable=True)
    value_bound: pl.Int8 | None = Field(nullable=True, isin=(-1, 1))
    code: pl.Enum | None = Field(nullable=True)
    texts: pl.String | None = _optional("value_text|unit|sex|kind|split|source_code")
    times: pl.Datetime | None = _optional(_TIMES)
    are_dates: pl.Boolean | None = _optional(f"({_TIMES})_is_date")
    offsets: pl.Int16 | None = _optional(f"({_TIMES})_offset")
    flags: pl.Boolean | None = _optional(
        "died|death_given|in_progress|ended|not_input|is_top_age|sampled|at_discharge"
    )
    death_span_days: pl.UInt16 | None = Field(nullable=True)
    birth_age: pl.Int16 | None = Field(nullable=True)


class Subjects(_Attributes):
    """The subjects that ingest kept."""

    subject_id: pl.String = Field(unique=True)
    sex: pl.String = Field(isin=SEXES)
    birth: pl.Datetime
    death: pl.Datetime = Field(nullable=True)
    death_is_date: pl.Boolean = Field(nullable=True)
    follow_up: pl.Datetime = Field(nullable=True)
    follow_up_is_date: pl.Boolean = Field(nullable=True)
    supplied_split: pl.String = Field(nullable=True, isin=SPLITS)


class SplitSubjects(Subjects):
    """The same subjects, once each has a split."""

    split: pl.String = Field(isin=SPLITS)


class Stays(_Attributes):
    """The rows of the source's visit table that were kept."""

    subject_id: pl.String
    source_visit_id: pl.String = Field(nullable=True)
    kind: pl.String = Field(nullable=True)
    start: pl.Datetime
    start_is_date: pl.Boolean
    end: pl.Datetime = Field(nullable=True)  # NEVER while the stay is open
    end_is_date: pl.Boolean = Field(nullable=True)
    stale_at: pl.Datetime = Field(nullable=True)  # when an open stay stops counting
    ends_in_death: pl.Boolean = Field(nullable=True)  # the stay's own row says so


class Visits(_Attributes):
    """Each subject's timeline. A row's position is the `visit_index` of other frames."""

    subject_id: pl.String
    subject_index: pl.Int32
    visit_id: pl.Int32 = Field(ge=0)  # from 0 within a subject
    start: pl.Datetime
    end: pl.Datetime
    end_is_date: pl.Boolean
    is_day_visit: pl.Boolean
    kind: pl.String = Field(nullable=True)
    source_visit_id: pl.String = Field(nullable=True)
    age_years: pl.Int32
    age: pl.UInt8  # top-coded

    @pa.dataframe_check
    @classmethod
    def start_before_end(cls, data: pa.PolarsData) -> pl.LazyFrame:
        return _on_every_row(data, pl.col("start") <= pl.col("end"))

    @pa.dataframe_check
    @classmethod
    def ordered_by_end(cls, data: pa.PolarsData) -> pl.LazyFrame:
        end = pl.col("end")
        return _on_every_row(data, (pl.col("visit_id") == 0) | (end >= end.shift()))


class Steps(Visits):
    """The visits, with the steps that end inside them."""

    is_open: pl.Boolean  # it ends at a grid point or a landmark, and not with a visit
    is_partial: pl.Boolean  # it ends at a landmark, and only that landmark reads it


class _Results(pa.DataFrameModel):
    """A row of an event block, with the number that came with it."""

    block: pl.UInt8
    value: pl.Float32 = Field(nullable=True)
    value_bound: pl.Int8 = Field(nullable=True, isin=(-1, 1))  # for `<5` and `>50`


class _CodedResults(_Results):
    """Its text is held as Enums of the partition's own, since there are millions of rows."""

    code: pl.Enum
    value_text: pl.Enum = Field(nullable=True)
    unit: pl.Enum = Field(nullable=True)


class Events(_CodedResults):
    """The events that were kept, each placed in a visit."""

    visit_index: pl.UInt32
    known_at: pl.Datetime
    known_at_is_date: pl.Boolean
    occurred_at: pl.Datetime = Field(nullable=True)  # the row's own time, if it was known later

    @pa.dataframe_check
    @classmethod
    def ordered_by_visit(cls, data: pa.PolarsData) -> pl.LazyFrame:
        index = pl.col("visit_index")
        return _on_every_row(data, index >= index.shift(fill_value=0))


class Traits(_CodedResults):
    """Events with no time, which are known from the start."""

    subject_id: pl.String


class Withheld(_Results):
    """Events that give no token, but that cohort rules must see."""

    subject_id: pl.String
    code: pl.String
    value_text: pl.String = Field(nullable=True)
    unit: pl.String = Field(nullable=True)
    time: pl.Datetime = Field(nullable=True)
    time_is_date: pl.Boolean = Field(nullable=True)
    visit_start: pl.Datetime = Field(nullable=True)
    source_code: pl.String = Field(nullable=True)  # before any roll-up
    occurred_at: pl.Datetime = Field(nullable=True)
    is_input: pl.Boolean  # true in a stay that is still open, false for `input: false`


class Periods(pa.DataFrameModel):
    """When a subject was under observation."""

    subject_id: pl.String
    start: pl.Datetime = Field(nullable=True)
    end: pl.Datetime = Field(nullable=True)
    end_is_date: pl.Boolean = Field(nullable=True)


class SubjectStates(pa.DataFrameModel):
    """Every subject that the delivery names, for the ledger of a task's cohort table."""

    subject_id: pl.String
    subject_reason: pl.UInt8 = Field(nullable=True, lt=len(NAMES))  # why it was not kept
    birth_day: pl.Date = Field(nullable=True)
    death_day: pl.Date = Field(nullable=True)


class CohortTable(pa.DataFrameModel):
    """The prediction times that the user listed."""

    subject_id: pl.String
    time: pl.Datetime
    time_is_date: pl.Boolean


class Units(pa.DataFrameModel):
    """How many of a code's values came in each unit."""

    code: pl.String
    unit: pl.String
    len: pl.UInt32 = Field(gt=0)


class SetAside(pa.DataFrameModel):
    """Where each row that was not kept is, and why it was not."""

    table: pl.String
    file: pl.String
    line: pl.UInt32
    reason: pl.String = Field(isin=NAMES)


class Tokens(pa.DataFrameModel):
    """A row per token, in the order of the shard. The `tokens` suite checks the IDs."""

    subject_index: pl.Int32
    visit_id: pl.Int32
    visit_index: pl.UInt32
    age: pl.UInt8
    block: pl.UInt8
    code: pl.Enum
    code_id: pl.Int32
    known_at: pl.Datetime
    last_known_at: pl.Datetime = Field(nullable=True)  # where a later row is in the token too
    count: pl.UInt16 = Field(ge=1)
    amounts: pl.Float32 = Field(alias=f"^({'|'.join(_AMOUNTS)})$", regex=True, ge=0)
    value: pl.Float32 = Field(nullable=True)
    summaries: pl.Float32 | None = _optional("|".join(SUMMARIES))

    @pa.dataframe_check
    @classmethod
    def summaries_finite_or_absent(cls, data: pa.PolarsData) -> pl.LazyFrame:
        present = [pl.col(name) for name in SUMMARIES if name in data.lazyframe.collect_schema()]
        finite = pl.sum_horizontal(0, *(column.is_finite() for column in present))
        infinite = pl.any_horizontal(False, *(column.is_infinite() for column in present))
        return _on_every_row(data, finite.is_in([0, len(SUMMARIES)]) & ~infinite.fill_null(False))

    @pa.dataframe_check
    @classmethod
    def no_visit_skipped(cls, data: pa.PolarsData) -> pl.LazyFrame:
        index = pl.col("visit_index").cast(pl.Int64)
        return _on_every_row(data, (index - index.shift(fill_value=-1)).is_between(0, 1))


class _Outcomes(pa.DataFrameModel):
    """A duration and an event for each outcome. The first outcome's have no suffix."""

    durations: pl.Float64 = Field(alias=r"^duration_days(_\d+)?$", regex=True, ge=0)
    events: pl.Int8 = Field(alias=r"^event(_\d+)?$", regex=True, ge=NOT_AT_RISK, le=COMPETING)


class Labels(_Outcomes, _Attributes):
    """A row per landmark."""

    subject_id: pl.String
    subject_index: pl.Int32
    visit_index: pl.Int64 = Field(ge=0)
    visit_id: pl.Int32
    prediction_time: pl.Datetime
    prediction_time_is_date: pl.Boolean
    source_visit_id: pl.String = Field(nullable=True)
    split: pl.String = Field(isin=SPLITS)
    age: pl.UInt8
    sex: pl.String = Field(isin=SEXES)
    is_new_subject: pl.Boolean | None  # with a split by date: it has no landmark before that date
    split_group: pl.String | None  # with `splits.by`: one value for all of a subject's landmarks

    @pa.dataframe_check
    @classmethod
    def one_per_visit_in_order(cls, data: pa.PolarsData) -> pl.LazyFrame:
        return _on_every_row(data, pl.col("visit_index").diff().fill_null(1) > 0)


class Futures(pa.DataFrameModel):
    """A row for each step that pretraining learns from: its follow-up, and 1 if death ends that."""

    subject_id: pl.String
    prediction_time: pl.Datetime
    split: pl.String = Field(isin=("train", "tuning"))
    visit_index: pl.Int64 = Field(ge=0)  # among the finished steps
    duration_days: pl.Float32 = Field(ge=0, lt=math.inf)
    event: pl.Int8 = Field(isin=(0, 1))


class ShardVisits(pa.DataFrameModel):
    """A shard's arrays by visit."""

    gap_days: pl.Float32 = Field(nullable=True, ge=0, lt=math.inf)  # null for a first visit
    stay_days: pl.Float32 = Field(ge=0, lt=math.inf)
    kind: pl.Enum


class ShardTraits(pa.DataFrameModel):
    """A shard's arrays by trait."""

    trait: pl.Enum
    value: pl.Float32 = Field(nullable=True, gt=-math.inf, lt=math.inf)


class CodeCounts(pa.DataFrameModel):
    """How many events have each code."""

    code: pl.String = Field(unique=True)
    rows: pl.Int64 = Field(gt=0)


class ValueCounts(pa.DataFrameModel):
    """How many values each code has, and how many of them are implausible."""

    code: pl.String = Field(unique=True)
    rows: pl.UInt32
    outside: pl.UInt32


class CodeSplits(pa.DataFrameModel):
    """How many tokens of each code may be learnt from, and how many may not."""

    code_id: pl.Int64
    in_train: pl.Int64
    elsewhere: pl.Int64


class TraitLevels(pa.DataFrameModel):
    """Each record's traits, with their values in steps."""

    subject_index: pl.Int32
    trait_id: pl.Int32
    level: pl.Int32 = Field(nullable=True)


class CodeUsage(pa.DataFrameModel):
    """The cases and controls that have each code of the vocabulary, for the leak audit."""

    outcome: pl.Int64
    code_id: pl.Int64
    cases: pl.Int64
    controls: pl.Int64
    cases_since: pl.Int64
    controls_since: pl.Int64
    case_subjects: pl.Int64


class TraitUsage(pa.DataFrameModel):
    """The same for each trait, by the level of its value."""

    outcome: pl.Int32
    trait_id: pl.Int32
    level: pl.Int32 = Field(nullable=True)
    cases: pl.UInt32
    controls: pl.UInt32
    case_subjects: pl.UInt32


class BlockCounts(pa.DataFrameModel):
    """How many tokens each event block has, and how many of them the vocabulary lacks."""

    block: pl.Int64
    subjects: pl.UInt32
    codes: pl.UInt32
    tokens: pl.UInt32
    unknown: pl.UInt32
    new_tokens: pl.UInt32  # outside train
    new_unknown: pl.UInt32


class Tails(pa.DataFrameModel):
    """How many of a code's values lie at each end of its scale."""

    code: pl.String
    values: pl.UInt32
    subjects: pl.UInt32
    low: pl.UInt32
    high: pl.UInt32


class Landmarks(_Outcomes):
    """What the cohort's table and curves are made from. It names no subject."""

    split: pl.Enum
    age: pl.UInt8
    prediction_time: pl.Datetime
    subject: pl.UInt32  # counted from 0 in each partition
    stay: pl.UInt32  # likewise
    is_female: pl.Boolean
    visits_so_far: pl.Int32
    history_days: pl.Int32
    history_start: pl.Int32


class Descriptions(pa.DataFrameModel):
    """What the source's dictionaries call the codes."""

    code: pl.String
    description: pl.String = Field(nullable=True)


class Predictions(pa.DataFrameModel):
    """A risk at each horizon. It is null for an outcome that lacks that horizon."""

    subject_id: pl.String
    prediction_time: pl.Datetime
    # A sum of probabilities in 32 bits can pass 1 by rounding.
    risks: pl.Float64 = Field(
        alias=r"^risk_\d+(d|h|min)$", regex=True, nullable=True, ge=0, le=1 + 1e-5
    )

    @pa.dataframe_check
    @classmethod
    def no_risk_is_missing(cls, data: pa.PolarsData) -> pl.LazyFrame:
        given = pl.col("^risk_.*$").is_not_null()
        outcome = pl.coalesce("^outcome$", pl.lit(""))
        as_its_outcome = pl.all_horizontal(given == given.any().over(outcome))
        return _on_every_row(data, as_its_outcome & pl.any_horizontal(given))


# By the name under which a frame is stored, which is also that of its check, `contract:NAME`.
MODELS: dict[str, type[pa.DataFrameModel]] = {
    "row_keys": RowKeys,
    "row_cells": RowCells,
    "ingested_subjects": Subjects,
    "subjects": SplitSubjects,
    "stays": Stays,
    "visits": Visits,
    "events": Events,
    "unrolled": Events,
    "traits": Traits,
    "withheld": Withheld,
    "periods": Periods,
    "subject_states": SubjectStates,
    "cohort_table": CohortTable,
    "record_visits": Steps,
    "units": Units,
    "set_aside": SetAside,
    "tokens": Tokens,
    "labels": Labels,
    "futures": Futures,
    "shard_visits": ShardVisits,
    "shard_traits": ShardTraits,
    "codes": CodeCounts,
    "values": ValueCounts,
    "code_splits": CodeSplits,
    "trait_levels": TraitLevels,
    "usage": CodeUsage,
    "trait_usage": TraitUsage,
    "block_counts": BlockCounts,
    "tails": Tails,
    "landmarks": Landmarks,
    "descriptions": Descriptions,
    "predictions": Predictions,
}
