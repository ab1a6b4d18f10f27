"""A run's stored tables as users see them: whole, and in an order that partitions do not affect."""

import polars as pl

from ehrpipe.store.folder import Folder
from ehrpipe.store.frames import CODE_AS_TEXT, verified_frame
from ehrpipe.store.records import Record

_BIN = r"//Q\d+$"


def partition_frame(out: Folder, record: Record, stage: str, name: str, index: int) -> pl.DataFrame:
    rows = verified_frame(record.entry(out, f"{stage}/{index:03d}"), name)
    return rows.with_columns(CODE_AS_TEXT)


def descriptions(out: Folder, record: Record) -> pl.DataFrame:
    if record.has("describe"):
        return verified_frame(record.entry(out, "describe"), "descriptions")
    return pl.DataFrame(schema={"code": pl.String, "description": pl.String})


def partition_tokens(out: Folder, record: Record, index: int) -> pl.DataFrame:
    rows = partition_frame(out, record, "tokens", "tokens", index)
    visits = partition_frame(out, record, "ingest", "visits", index)
    owners = visits.select("subject_id", "is_day_visit", visit_end="end")[rows["visit_index"]]
    described = descriptions(out, record)

    def description(code: pl.Expr) -> pl.Expr:
        return code.replace_strict(described["code"], described["description"], default=None)

    code = pl.col("code")
    return rows.hstack(owners).select(
        "subject_id",
        "visit_id",
        pl.col("age").cast(pl.Int32),
        "code",
        "code_id",
        "known_at",
        "visit_end",
        "is_day_visit",
        description=pl.coalesce(description(code), description(code.str.replace(_BIN, ""))).cast(
            pl.String
        ),
    )


def _by_subject(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames).sort("subject_id", maintain_order=True)


def tokens(out: Folder, record: Record) -> pl.DataFrame:
    return _by_subject([partition_tokens(out, record, p) for p in range(len(record.of("tokens")))])


def labels(out: Folder, record: Record) -> pl.DataFrame:
    rows = _by_subject([verified_frame(entry, "labels") for entry in record.entries(out, "labels")])
    return rows.select(
        "subject_id", "prediction_time", "duration_days", "event", "split", "visit_id"
    )


def predictions(out: Folder, record: Record) -> pl.DataFrame:
    return _by_subject([verified_frame(record.entry(out, "predict"), "predictions")])
