"""Chooses among the runs of an output folder: which data and which model are current."""

from pathlib import Path

from ehrpipe.config.convert import from_tree
from ehrpipe.config.settings import Config
from ehrpipe.errors import UsageError
from ehrpipe.results.summary import Summary
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.vocabulary import FILE_NAME, Vocabulary

_MADE_BY = {
    "vocabulary": ("validated data", "validate"),
    "shards": ("shards", "prepare"),
    "train": ("model", "train"),
}


def summary_of(record: Record) -> Summary:
    return Summary.from_dict(record.summary)


def config_of(record: Record) -> Config:
    return from_tree(Config, record.config, lambda _: f"run {record.id}")


def has_sound_data(record: Record) -> bool:
    """A `run` whose training died has still validated its delivery and written the shards."""
    summary = summary_of(record)
    prepared = summary.command == "run" and summary.verdict == "passed" and record.has("shards")
    return record.passed or prepared


def latest_sound(out: Folder) -> Record | None:
    return records.latest(out, has_sound_data, skip_damaged=True)


def last_delivery(out: Folder, stage: str = "profile") -> Record | None:
    """The newest sound data that has this stage. A later `train` may be of older data."""
    runs = records.newest_first(out, skip_damaged=True)
    trained = None
    for record in filter(lambda run: has_sound_data(run) and run.has(stage), runs):
        if summary_of(record).command != "train":
            return record
        trained = trained or record
    return trained


def model_label(record: Record) -> str | None:
    """Of the entry that `Scorer` opens, if there is a model. Format 1 has only `train`."""
    return next(filter(record.has, ("freeze", "train")), None)


def _has_model(record: Record) -> bool:
    return record.passed and model_label(record) is not None


def current_model(out: Folder, *, skip_damaged: bool = False) -> Record | None:
    return records.latest(out, _has_model, skip_damaged=skip_damaged)


def trainer_of(out: Folder, record: Record) -> Record:
    """The run that trained a record's model. Later runs on the same data only carry it along."""
    trained_in = (summary_of(record).model or {})["run"]
    listed = trained_in in records.run_ids(out)
    return (listed and records.intact_record(out, trained_in)) or record


def latest_passed(out: Folder, stage: str, run_id: str | None = None) -> Record:
    """The named run, or the latest one whose output of this stage can be used."""

    def usable(run: Record) -> bool:
        return _has_model(run) if stage == "train" else has_sound_data(run) and run.has(stage)

    if run_id:
        record: Record | None = records.named_record(out, run_id)
    else:
        record = current_model(out) if stage == "train" else last_delivery(out, stage)
    if record is None or not usable(record):
        what, command = _MADE_BY[stage]
        where = f"Run {run_id} in {out.root}" if run_id else out.root
        raise UsageError(f"{where} has no {what}. Run `ehrpipe {command}` first.")
    return record


def staleness(out: Folder, record: Record) -> str | None:
    """A warning, if a later delivery than this run's has failed."""
    last = records.latest(out, lambda run: summary_of(run).command != "train", skip_damaged=True)
    if last is None or has_sound_data(last):
        return None
    return f"warning: run {last.id} failed. This is the data of run {record.id}, which passed."


def kept_runs(out: Folder, keep: int) -> list[Record]:
    """The newest runs, the pinned ones, and those that hold the current data and model."""
    runs = list(records.newest_first(out, skip_damaged=True))
    current = (
        latest_sound(out),
        last_delivery(out, "profile"),
        last_delivery(out, "shards"),
        current_model(out, skip_damaged=True),
    )
    ids = records.pinned_runs(out) | {run.id for run in (*runs[:keep], *current) if run}
    for run in [run for run in runs if run.id in ids]:
        if model := run.config["scoring"]["model"]:
            ids.add(model.zfill(6))
    # A model of format 1 is not frozen: its mapping is that of the run that trained it.
    unfrozen = [run for run in runs if run.id in ids and _has_model(run) and not run.has("freeze")]
    ids.update(trainer_of(out, run).id for run in unfrozen)
    return [run for run in runs if run.id in ids]


def stored_vocabulary(path: Path) -> Vocabulary:
    """From a vocabulary file, a model's folder, or an output folder (its latest model's first)."""
    if path.name == FILE_NAME or (path / FILE_NAME).is_file():
        return Vocabulary.load(path.parent if path.name == FILE_NAME else path)
    out = Folder.open(path)
    record = current_model(out) or latest_passed(out, "vocabulary")
    return Vocabulary.load(record.entry(out, "vocabulary").verified())
