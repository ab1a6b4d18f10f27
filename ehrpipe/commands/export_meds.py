"""`export-meds`: a run's events, splits and labels as a MEDS 0.4 data set."""

import hashlib
import json
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe import __version__
from ehrpipe.cohort.partition import KNOWN, VISIBLE_AT
from ehrpipe.config.settings import Config
from ehrpipe.durations import horizon_key, short_name
from ehrpipe.errors import UsageError
from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.registry import history
from ehrpipe.results.stored_run import Partition, StoredRun
from ehrpipe.sources.cells.times import TIME
from ehrpipe.store.documents import write_text
from ehrpipe.store.entries import file_digest
from ehrpipe.store.folder import Folder, hidden_folder
from ehrpipe.store.publish import Written, publish, refuse_files_of_others
from ehrpipe.store.upgrade.old_records import exported_files
from ehrpipe.tables.hiding import without_excluded
from ehrpipe.tables.moments import DEATH, in_days
from ehrpipe.tensors.labels import CENSORED, OCCURRED

DATASET, TASK = "metadata/dataset.json", "metadata/task.json"
_WRITTEN = "metadata/ehrpipe_files.json"  # each file that an export wrote, with its digests

_TIME, _DAYS, _EVENT = pl.col("prediction_time"), pl.col("duration_days"), pl.col("event")
_MICROSECONDS_A_DAY = timedelta(days=1) / timedelta(microseconds=1)
_SUBJECT = pl.col("meds_id").alias("subject_id")
_DATA = {
    "subject_id": pl.String(),
    "time": TIME,
    "code": pl.String(),
    "numeric_value": pl.Float32(),
    "text_value": pl.String(),
    "unit": pl.String(),
}


def _write(rows: pl.DataFrame, path: Path) -> None:
    """MEDS asks for Arrow's plain strings and lists, where Polars writes the large kinds.

    `text_value` is the exception.
    """
    plain = {
        pa.large_string(): pa.string(),
        pa.large_list(pa.large_string()): pa.list_(pa.string()),
    }
    table = rows.to_arrow()
    schema = pa.schema(
        field if field.name == "text_value" else field.with_type(plain.get(field.type, field.type))
        for field in table.schema
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.cast(schema), path)


def _with_meds_ids(subjects: pl.DataFrame) -> pl.DataFrame:
    """MEDS IDs are integers. Where one ID is not, such as 007, all are hashed."""
    numbers = subjects["subject_id"].cast(pl.Int64, strict=False)
    if numbers.cast(pl.String).eq_missing(subjects["subject_id"]).all():
        return subjects.with_columns(meds_id=numbers)
    digests = (hashlib.blake2b(i.encode(), digest_size=8).digest() for i in subjects["subject_id"])
    return subjects.with_columns(meds_id=pl.Series([int.from_bytes(d) >> 1 for d in digests]))


def _results(rows: pl.DataFrame, time: pl.Expr) -> pl.DataFrame:
    """`>50` is no number that MEDS can hold, so it goes as text."""
    bound = pl.col("value_bound").replace_strict({1: ">", -1: "<"}, default=None)
    return rows.select(
        "subject_id",
        "code",
        pl.col("unit").cast(pl.String),
        time=time,
        numeric_value=pl.when(bound.is_null()).then("value"),
        text_value=pl.coalesce(
            bound + pl.col("value").cast(pl.String), pl.col("value_text").cast(pl.String)
        ),
    )


def _events(partition: Partition, subjects: pl.DataFrame) -> pl.DataFrame:
    """The inputs, each at the time from which it is known. `input: false` blocks stay out."""
    events, static = partition.frame("ingest", "events"), pl.lit(None, TIME)
    owners = partition.frame("ingest", "visits").select(
        "subject_id", visit_start="start", visit_end="end"
    )
    events = events.with_columns(KNOWN.renamed("time")).hstack(owners[events["visit_index"]])
    sexed = subjects.filter(pl.col("sex") != "unknown")
    sexes = sexed.select("subject_id", code="SEX//" + pl.col("sex"), time=static)
    traits = [sexes, _results(partition.frame("ingest", "traits"), static)]
    in_open_stays = (
        partition.frame("ingest", "withheld").filter("is_input").with_columns(visit_end=static)
    )
    dead = subjects.drop_nulls("death")
    rows = [
        pl.DataFrame(schema=_DATA),
        pl.concat(traits, how="diagonal").unique(maintain_order=True),
        subjects.select("subject_id", code=pl.lit("MEDS_BIRTH"), time="birth"),
        _results(events, VISIBLE_AT),
        _results(in_open_stays, VISIBLE_AT),
        dead.select("subject_id", code=pl.lit("MEDS_DEATH"), time=DEATH.latest),
    ]
    return pl.concat(rows, how="diagonal")


def _last_instant(landmarks: pl.DataFrame, days: float) -> datetime | None:
    """When nobody is followed any further, if that cuts some landmark short."""
    end = _TIME + pl.duration(microseconds=(_DAYS * _MICROSECONDS_A_DAY).round().cast(pl.Int64))
    cut_short = (_EVENT == CENSORED) & (days > _DAYS) & (end.dt.date() == end.dt.date().max())
    found: datetime | None = landmarks.filter(_DAYS > 0).select(end.filter(cut_short).max()).item()
    return found


def _thinned(landmarks: pl.DataFrame, days: float) -> pl.DataFrame:
    """Where subjects are lost one by one, nobody knows when the dead would have been.

    So the landmarks with an event are left out at even steps, as often as the others were lost.
    """
    rows = landmarks.sort(_EVENT, _DAYS, "subject_id", _TIME)
    known = Outcomes(rows["duration_days"].to_numpy(), rows["event"].to_numpy(), days)
    weights = known.weights
    chance = weights / weights.max(initial=1)
    is_drawn = np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0
    return rows.filter(pl.Series(is_drawn | (chance == 1)))


def uncensored(
    landmarks: pl.DataFrame, days: float, stated_end: date, *, until_discharge: bool
) -> pl.DataFrame:
    """The landmarks of one outcome that make labels at this horizon, with `boolean_value`.

    MEDS labels cannot be censored, and an event is seen sooner than its absence. So keeping every
    landmark whose fate is known would overstate the rate. Which are kept must not depend on what
    follows them.
    """
    last = min(
        _last_instant(landmarks, days) or datetime.max,
        datetime.combine(stated_end, datetime.max.time()),
    )
    needed_days = pl.min_horizontal(days, _DAYS.max()) if until_discharge else days
    # Whole days are days of the calendar, and hours are hours of the clock.
    days_left = in_days(last - _TIME if days % 1 else last.date() - _TIME.dt.date())
    reached = landmarks.filter(days_left >= needed_days)
    happened = (_EVENT == OCCURRED) & (days >= _DAYS)
    return _thinned(reached, days).with_columns(boolean_value=happened)


def _labels(labels: pl.DataFrame, config: Config, folder: Path) -> dict[str, int]:
    """Readers take all the files of a folder for one task, so each horizon has one of its own."""
    task, ends, cut, left_out = config.task, config.source.follow_up_ends, config.splits.cut, {}
    last_day = date.fromisoformat(str(ends.at)) if ends.rule == "date" else date.max
    sides = [(labels, last_day)]
    if cut:  # the earlier landmarks are followed only until then
        is_later, eve = pl.col("prediction_time") >= cut, cut.date() - timedelta(days=1)
        sides = [
            (labels.filter(~is_later), min(last_day, eve)),
            (labels.filter(is_later), last_day),
        ]
    folders = [(name, days) for name in task.outcome_names for days in task.horizons_of(name)]
    for name, days in folders:
        in_stay = all(part.until for part in task.parts(name))
        known = pl.concat(
            uncensored(side.filter(outcome=name), days, end, until_discharge=in_stay)
            for side, end in sides
        )
        rows = known.select(_SUBJECT, "prediction_time", "boolean_value")
        rows = rows.sort("subject_id", "prediction_time")
        prefix = f"{name}/" if len(task.outcome_names) > 1 else ""
        _write(rows, folder / "labels" / f"{prefix}{short_name(days)}" / "0.parquet")
        left_out[f"{prefix}{horizon_key(days)}"] = len(labels.filter(outcome=name)) - len(known)
    return left_out


def _by_subject_alone(subjects: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    """MEDS splits whole subjects. After a split by date, those never learnt from are held out."""
    learnt_from = labels.filter(pl.col("split") != "held_out")["subject_id"]
    keeps = pl.when(pl.col("subject_id").is_in(learnt_from.implode()))
    return subjects.with_columns(keeps.then("split").otherwise(pl.lit("held_out")))


def _export(run: StoredRun, folder: Path) -> dict[str, Any]:
    parts = [partition.frame("tokens", "subjects") for partition in run.partitions]
    ids = _with_meds_ids(pl.concat(parts).select("subject_id", "split")).sort("meds_id")
    columns = "subject_id", "prediction_time", "duration_days", "event", "split", "outcome"
    config, labels = run.config, run.labels().select(columns)
    if config.splits.cut:
        ids = _by_subject_alone(ids, labels)
    codes, count = pl.Series("code", [], pl.String), 0
    for partition, subjects in zip(run.partitions, parts, strict=True):
        events = _events(partition, subjects).join(ids, "subject_id", maintain_order="left")
        events = without_excluded(events, config.inputs.exclude)
        events = events.sort("meds_id", "time", maintain_order=True)
        codes, count = pl.concat([codes, events["code"]]).unique(), count + len(events)
        for (split,), rows in events.partition_by("split", as_dict=True).items():
            data = rows.select(_SUBJECT, *list(_DATA)[1:])
            _write(data, folder / "data" / str(split) / f"{partition.index}.parquet")
    described = codes.to_frame().join(run.descriptions, "code", "left").sort("code")
    parents = pl.lit(None, pl.List(pl.String))
    _write(described.with_columns(parent_codes=parents), folder / "metadata/codes.parquet")
    _write(ids.select(_SUBJECT, "split"), folder / "metadata/subject_splits.parquet")
    _write(ids.select(_SUBJECT, source_id="subject_id"), folder / "metadata/subject_ids.parquet")
    # A later landmark of a subject who was learnt from would pass for training data.
    exported = labels.join(ids, ["subject_id", "split"])
    left_out = {
        "censored_left_out": _labels(exported, config, folder),
        "later_left_out": len(labels) - len(exported),
    }
    dataset = {
        "dataset_name": run.summary.preset or "ehrpipe export",
        "etl_name": "ehrpipe",
        "etl_version": __version__,
        "meds_version": "0.4.1",
    }
    (folder / DATASET).write_text(json.dumps(dataset, indent=1), encoding="utf-8")
    (folder / TASK).write_text(json.dumps(run.summary.task | left_out, indent=1), encoding="utf-8")
    return {"subjects": len(ids), "events": count, **left_out}


def _earlier_export(to: Path) -> Written:
    """Refuses a folder that is someone else's, and an exported file that has since been edited."""
    if not to.exists() or (to.is_dir() and not any(to.iterdir())):
        return {}
    ours: Written
    try:
        listed = json.loads((to / _WRITTEN).read_bytes())
        ours = {name: listed[name] for name in listed.keys() & _files(to)}
    except (OSError, ValueError, AttributeError):
        if not (ours := dict.fromkeys(exported_files(to))):
            raise UsageError(
                f"--to {to}: it holds files that ehrpipe did not export. Give a new folder."
            ) from None
    refuse_files_of_others(to, ours, ours)
    return ours


def _files(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def _move_into(new: Path, to: Folder) -> None:
    """MEDS readers need `dataset.json`. It comes last, so half an export cannot pass for one."""
    files = {name: new / name for name in sorted(_files(new), key=DATASET.__eq__)}
    ours, is_first = _earlier_export(to.root), not (to.root / "metadata").exists()

    def note(written: Written) -> None:
        folder = new if is_first else to.root
        write_text(folder / _WRITTEN, json.dumps(written, indent=1), to.file_mode)

    if is_first:
        note({name: [file_digest(path)] for name, path in files.items()})
        new.replace(to.root)
    else:
        publish(to, files, ours, note, as_a_set=True)


def export_meds(root: Path, to: Path, task: str | None = None) -> dict[str, Any]:
    out, to = Folder.open(root), to.resolve()
    record = history.latest_passed(out, "vocabulary", task=task)
    _earlier_export(to)  # to refuse before the work is done
    with hidden_folder(to, "export-meds", shared=out.shared) as work:
        facts = _export(StoredRun(out, record), work.root / "new")
        out.protect(work.root / "new")
        _move_into(work.root / "new", Folder(to, out.shared))
    return facts | {"run": record.id, "warning": history.staleness(out, record)}
