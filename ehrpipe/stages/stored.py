"""Finds what earlier runs left in an output folder. Needs no Polars."""

from pathlib import Path

from ehrpipe.config.convert import from_tree
from ehrpipe.config.settings import Config
from ehrpipe.errors import UsageError
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.prepared import Prepared
from ehrpipe.tensors.vocabulary import FILE_NAME, Vocabulary

_MADE_BY = {
    "vocabulary": ("validated data", "validate"),
    "shards": ("shards", "prepare"),
    "train": ("model", "train"),
}


def good_run(out: Folder, stage: str, run_id: str | None = None) -> Record:
    """The named run, or the latest that passed and has this stage's output."""
    if run_id:
        record: Record | None = records.named_record(out, run_id)
    elif stage == "train":
        record = records.latest(out, lambda record: record.passed and record.has(stage))
    else:
        record = records.last_delivery(out, stage)
    if record is None or not (record.passed and record.has(stage)):
        what, command = _MADE_BY[stage]
        where = f"Run {run_id} in {out.root}" if run_id else out.root
        raise UsageError(f"{where} has no {what}. Run `ehrpipe {command}` first.")
    return record


def staleness(out: Folder, record: Record) -> str | None:
    """A warning, if a later delivery than this run's has failed."""
    last = records.latest(out, skip_damaged=True)
    if last is None or last.passed:
        return None
    return f"warning: run {last.id} failed. This is the data of run {record.id}, which passed."


def stored_config(record: Record) -> Config:
    return from_tree(Config, record.config, lambda _: f"run {record.id}")


def stored_vocabulary(path: Path) -> Vocabulary:
    """From a vocabulary file, a model's folder, or an output folder (its latest model's first)."""
    if path.name == FILE_NAME or (path / FILE_NAME).is_file():
        return Vocabulary.load(path.parent if path.name == FILE_NAME else path)
    out = Folder.open(path)
    trained = records.latest(out, lambda record: record.passed and record.has("train"))
    record = trained or good_run(out, "vocabulary")
    return Vocabulary.load(record.entry(out, "vocabulary").verified())


def prepared(out: Folder, record: Record) -> Prepared:
    """Every file is hashed first, so that a damaged shard never reaches a model."""
    task = stored_config(record).task
    return Prepared(
        shards=tuple(entry.verified() for entry in record.entries(out, "shards")),
        labels=tuple(entry.path("labels.parquet") for entry in record.entries(out, "labels")),
        vocabulary=record.entry(out, "vocabulary").verified(),
        task=task.name,
        horizons_days=task.horizons_days,
        causes=task.causes,
    )
