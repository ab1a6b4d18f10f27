"""A run's stored tables as users see them: whole, and in an order that partitions do not affect."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import polars as pl

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.model.frozen import SETUP, FrozenModel
from ehrpipe.registry import history
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.frames import CODE_AS_TEXT, verified_frame, visits_of_tokens
from ehrpipe.store.records import Record
from ehrpipe.tensors.labels import NOT_AT_RISK, outcome_columns

_BIN = r"//Q\d+$"


def partition_entry(out: Folder, record: Record, stage: str, index: int) -> Entry[Any]:
    return record.entry(out, f"{stage}/{index:03d}")


def partition_frame(out: Folder, record: Record, stage: str, name: str, index: int) -> pl.DataFrame:
    rows = verified_frame(partition_entry(out, record, stage, index), name)
    return rows.with_columns(CODE_AS_TEXT)


def input_visits(out: Folder, record: Record, index: int) -> pl.DataFrame:
    """The visits that the `visit_index` of a partition's tokens points into."""
    entries = (partition_entry(out, record, stage, index) for stage in ("ingest", "tokens"))
    return verified_frame(*visits_of_tokens(*entries))


def descriptions(out: Folder, record: Record) -> pl.DataFrame:
    if record.has("describe"):
        return verified_frame(record.entry(out, "describe"), "descriptions")
    texts = {}
    if record.has(history.KEPT_MODEL):
        kept = record.entry(out, history.KEPT_MODEL).verified(SETUP)
        texts = FrozenModel.open(kept).setup.descriptions
    schema = {"code": pl.String, "description": pl.String}
    return pl.DataFrame(list(texts.items()), schema, orient="row")


def description_of_code(out: Folder, record: Record) -> pl.Expr:
    """A code with a bin has the description of the plain code."""
    described, code = descriptions(out, record), pl.col("code")
    found = (
        spelled.replace_strict(described["code"], described["description"], default=None)
        for spelled in (code, code.str.replace(_BIN, ""))
    )
    return pl.coalesce(*found).cast(pl.String).alias("description")


def partition_tokens(out: Folder, record: Record, index: int) -> pl.DataFrame:
    rows = partition_frame(out, record, "tokens", "tokens", index)
    visits = input_visits(out, record, index)
    # Where each landmark has a record of its own, its time tells a subject's records apart.
    landmark = pl.col("end").last().over("subject_index").alias("prediction_time")
    records = [landmark] if "is_open" in visits.columns else []
    owners = visits.select("subject_id", "is_day_visit", *records, visit_end="end")[
        rows["visit_index"]
    ]
    return rows.hstack(owners).select(
        "subject_id",
        "visit_id",
        pl.col("age").cast(pl.Int32),
        "code",
        "code_id",
        "known_at",
        "visit_end",
        "is_day_visit",
        "^prediction_time$",
        description=description_of_code(out, record),
    )


def _by_subject(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames).sort("subject_id", maintain_order=True)


def tokens(out: Folder, record: Record) -> pl.DataFrame:
    return _by_subject([partition_tokens(out, record, p) for p in range(len(record.of("tokens")))])


def per_outcome(labels: pl.DataFrame, outcomes: Sequence[str]) -> pl.DataFrame:
    """A label file with a row for each landmark and each outcome that it is at risk of."""
    rows = labels.with_row_index("landmark")
    if "source_visit_id" not in rows.columns:  # format 1
        rows = rows.with_columns(source_visit_id=pl.lit(None, pl.String))
    each = (
        rows.with_columns(duration_days=duration, event=event, outcome=pl.lit(name))
        for name, (duration, event) in zip(outcomes, map(outcome_columns, count()), strict=False)
    )
    return (
        pl.concat(each).filter(pl.col("event") != NOT_AT_RISK).sort("landmark", maintain_order=True)
    )


def labels(out: Folder, record: Record) -> pl.DataFrame:
    entries = record.entries(out, "unseen" if record.has("unseen") else "labels")
    rows = _by_subject([verified_frame(entry, "labels") for entry in entries])
    return per_outcome(rows, history.config_of(record).task.outcome_names).select(
        *("subject_id", "prediction_time", "duration_days", "event", "split", "visit_id"),
        *("outcome", "source_visit_id"),
        pl.col(f"^{ATTRIBUTE}.*$").name.map(lambda name: name.removeprefix(ATTRIBUTE)),
    )


def predictions(out: Folder, record: Record) -> pl.DataFrame:
    rows = _by_subject([verified_frame(record.entry(out, "predict"), "predictions")])
    if "outcome" in rows.columns:
        return rows
    name = history.config_of(record).task.name  # format 1 has one outcome, and no visit's ID
    return rows.with_columns(outcome=pl.lit(name), source_visit_id=pl.lit(None, pl.String))
