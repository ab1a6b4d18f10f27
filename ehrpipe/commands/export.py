"""`export-meds`: a run's events, splits and labels as a MEDS 0.4 data set."""

import hashlib
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe import __version__
from ehrpipe.errors import UsageError
from ehrpipe.results import history, tables
from ehrpipe.sources.times import TIME
from ehrpipe.store.folder import Folder
from ehrpipe.store.frames import verified_frame
from ehrpipe.store.records import Record
from ehrpipe.tables.moments import DEATH, Moment

_DATASET = "metadata/dataset.json"
_SUBJECT = pl.col("meds_id").alias("subject_id")


def _write(rows: pl.DataFrame, path: Path) -> None:
    """MEDS asks for Arrow's plain strings and lists, where Polars writes the large kinds."""
    plain = {
        pa.large_string(): pa.string(),
        pa.large_list(pa.large_string()): pa.list_(pa.string()),
    }
    table = rows.to_arrow()
    schema = pa.schema([(field.name, plain.get(field.type, field.type)) for field in table.schema])
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.cast(schema), path)


def _with_meds_ids(subjects: pl.DataFrame) -> pl.DataFrame:
    """MEDS IDs are integers. Where one ID is not, such as 007, all are hashed."""
    numbers = subjects["subject_id"].cast(pl.Int64, strict=False)
    if numbers.cast(pl.String).eq_missing(subjects["subject_id"]).all():
        return subjects.with_columns(meds_id=numbers)
    digests = (hashlib.blake2b(i.encode(), digest_size=8).digest() for i in subjects["subject_id"])
    return subjects.with_columns(meds_id=pl.Series([int.from_bytes(d) >> 1 for d in digests]))


def _events(out: Folder, record: Record, index: int, subjects: pl.DataFrame) -> pl.DataFrame:
    events = tables.partition_frame(out, record, "ingest", "events", index)
    visits = tables.partition_frame(out, record, "ingest", "visits", index)
    coded = events.hstack(visits.select("subject_id")[events["visit_index"]]).select(
        "subject_id", "code", time=Moment("known_at").latest, numeric_value="value"
    )
    sexed = subjects.filter(pl.col("sex") != "unknown")
    rows = [
        sexed.select("subject_id", code="SEX//" + pl.col("sex"), time=pl.lit(None, TIME)),
        subjects.select("subject_id", code=pl.lit("MEDS_BIRTH"), time="birth"),
        coded,
        subjects.drop_nulls("death").select(
            "subject_id", code=pl.lit("MEDS_DEATH"), time=DEATH.latest
        ),
    ]
    return pl.concat(rows, how="diagonal")


def _labels(labels: pl.DataFrame, record: Record, folder: Path) -> dict[str, int]:
    """MEDS labels cannot be censored, so each horizon leaves out those censored before it."""
    task, left_out = history.summary_of(record).task, {}
    for days in task["horizons_days"]:
        known = labels.filter((pl.col("event") > 0) | (pl.col("duration_days") >= days))
        happened = (pl.col("event") == 1) & (pl.col("duration_days") <= days)
        rows = known.select(_SUBJECT, "prediction_time", boolean_value=happened)
        _write(rows.sort("subject_id", "prediction_time"), folder / "labels" / f"{days}d.parquet")
        left_out[str(days)] = len(labels) - len(known)
    return left_out


def _export(out: Folder, record: Record, folder: Path) -> dict[str, Any]:
    parts = [verified_frame(entry, "subjects") for entry in record.entries(out, "tokens")]
    ids = _with_meds_ids(pl.concat(parts).select("subject_id", "split")).sort("meds_id")
    codes, count = pl.Series("code", [], pl.String), 0
    for index, subjects in enumerate(parts):
        events = _events(out, record, index, subjects).join(
            ids, "subject_id", maintain_order="left"
        )
        events = events.sort("meds_id", "time", maintain_order=True)
        codes, count = pl.concat([codes, events["code"]]).unique(), count + len(events)
        for (split,), rows in events.partition_by("split", as_dict=True).items():
            data = rows.select(_SUBJECT, "time", "code", "numeric_value")
            _write(data, folder / "data" / str(split) / f"{index}.parquet")
    described = codes.to_frame().join(tables.descriptions(out, record), "code", "left").sort("code")
    parents = pl.lit(None, pl.List(pl.String))
    _write(described.with_columns(parent_codes=parents), folder / "metadata/codes.parquet")
    _write(ids.select(_SUBJECT, "split"), folder / "metadata/subject_splits.parquet")
    _write(ids.select(_SUBJECT, source_id="subject_id"), folder / "metadata/subject_ids.parquet")
    labels = tables.labels(out, record).join(ids.drop("split"), "subject_id")
    facts = {
        "subjects": len(ids),
        "events": count,
        "censored_left_out": _labels(labels, record, folder),
    }
    dataset = {
        "dataset_name": history.summary_of(record).preset or "ehrpipe export",
        "etl_name": "ehrpipe",
        "etl_version": __version__,
        "meds_version": "0.4.1",
    }
    (folder / _DATASET).write_text(json.dumps(dataset, indent=1), encoding="utf-8")
    task = history.summary_of(record).task | {"censored_left_out": facts["censored_left_out"]}
    (folder / "metadata/task.json").write_text(json.dumps(task, indent=1), encoding="utf-8")
    return facts | {"run": record.id, "warning": history.staleness(out, record)}


def _may_replace(to: Path) -> bool:
    if not to.exists() or (to.is_dir() and not any(to.iterdir())):
        return True
    with suppress(OSError, ValueError, KeyError):
        ours = json.loads((to / _DATASET).read_bytes())["etl_name"] == "ehrpipe"
        return bool(ours) and {path.name for path in to.iterdir()} <= {"data", "labels", "metadata"}
    return False


def export_meds(root: Path, to: Path) -> dict[str, Any]:
    out, to = Folder.open(root), to.resolve()
    record = history.latest_passed(out, "vocabulary")
    if not _may_replace(to):
        raise UsageError(
            f"--to {to}: it holds files that ehrpipe did not export. Give a new folder."
        )
    to.parent.mkdir(parents=True, exist_ok=True)
    aside = Path(tempfile.mkdtemp(".partial", f".{to.name}.", to.parent))
    try:
        facts = _export(out, record, aside / "new")
        out.protect(aside / "new")
        if to.exists():
            to.rename(aside / "old")
        (aside / "new").rename(to)
    finally:
        shutil.rmtree(aside)
    return facts
