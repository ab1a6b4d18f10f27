"""A run's stored tables as users see them. They hold patient data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.labelling import per_outcome
from ehrpipe.cohort.latest_results import BIN
from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.indices import run_offsets, spans
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry import history
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.stage_frames import CODE_AS_TEXT, verified_frame, visits_of_tokens
from ehrpipe.store.upgrade.old_frames import with_outcome
from ehrpipe.tensors.shards import visits_read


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
        kept = record.entry(out, history.KEPT_MODEL).verified()
        texts = Scorer(kept).descriptions
    schema = {"code": pl.String, "description": pl.String}
    return pl.DataFrame(list(texts.items()), schema, orient="row")


def description_of_code(out: Folder, record: Record) -> pl.Expr:
    """A code with a bin has the description of the plain code."""
    described, code = descriptions(out, record), pl.col("code")
    found = (
        spelled.replace_strict(described["code"], described["description"], default=None)
        for spelled in (code, code.str.replace(BIN, ""))
    )
    return pl.coalesce(*found).cast(pl.String).alias("description")


def partition_tokens(out: Folder, record: Record, index: int) -> pl.DataFrame:
    """Steps on a grid are listed once. Other landmarks inside stays each get all that they read,
    so that no row shows what came after its `prediction_time`."""
    rows = partition_frame(out, record, "tokens", "tokens", index)
    visits, config = input_visits(out, record, index), history.config_of(record)
    if config.task.landmarks.kind != "visit_end" and not config.step_days:
        rows = _as_read(rows, visits, partition_frame(out, record, "labels", "labels", index))
    owners = visits.select("subject_id", "is_day_visit", "^(is_partial)$", visit_end="end")
    return rows.hstack(owners[rows["visit_index"]]).select(
        "subject_id",
        "visit_id",
        pl.col("age").cast(pl.Int32),
        "code",
        "code_id",
        "known_at",
        "visit_end",
        "is_day_visit",
        "prediction_time" if "prediction_time" in rows.columns else "^is_partial$",
        description=description_of_code(out, record),
    )


def _as_read(tokens: pl.DataFrame, visits: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    own = labels["visit_index"].to_numpy()
    is_partial = visits.get_column("is_partial", default=pl.repeat(False, len(visits), eager=True))
    first = own - visits["visit_id"].to_numpy()[own]
    read, counts = visits_read(first, own, is_partial.to_numpy())
    offsets = run_offsets(tokens["visit_index"].to_numpy())
    sizes = np.diff(offsets)[read]
    return tokens[spans(offsets[read], sizes)].with_columns(
        labels["prediction_time"].gather(np.repeat(np.arange(len(own)), counts).repeat(sizes)),
        visit_id=pl.Series(spans(np.zeros_like(counts), counts).repeat(sizes), dtype=pl.Int32),
    )


def _by_subject(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """In an order that partitions do not affect."""
    return pl.concat(frames).sort("subject_id", maintain_order=True)


def tokens(out: Folder, record: Record) -> pl.DataFrame:
    return _by_subject([partition_tokens(out, record, p) for p in range(len(record.of("tokens")))])


def label_entries(out: Folder, record: Record) -> Sequence[Entry[Any]]:
    return record.entries(out, "unseen" if record.has("unseen") else "labels")


def labels(out: Folder, record: Record) -> pl.DataFrame:
    rows = _by_subject([verified_frame(entry, "labels") for entry in label_entries(out, record)])
    rows = per_outcome(rows.lazy(), history.config_of(record).task.outcome_names).collect()
    return rows.select(
        *("subject_id", "prediction_time", "duration_days", "event", "split", "visit_id"),
        *("outcome", "source_visit_id"),
        pl.col(f"^{ATTRIBUTE}.*$").name.map(lambda name: name.removeprefix(ATTRIBUTE)),
    )


def predictions(out: Folder, record: Record) -> pl.DataFrame:
    rows = _by_subject([verified_frame(record.entry(out, "predict"), "predictions")])
    return with_outcome(rows, record.task)
