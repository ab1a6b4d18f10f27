"""Chooses among the runs of an output folder: which data and which model are current."""

from pathlib import Path
from typing import Any

from ehrpipe.config.convert import from_tree
from ehrpipe.config.settings import Config
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.registry.promotions import Event, promoted_runs, read_events
from ehrpipe.results.summary import Summary
from ehrpipe.store import records
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.vocabulary import FILE_NAME, Vocabulary

KEPT_MODEL = "model"  # the stage in which an evaluation keeps the model that it was given

_MADE_BY = {
    "vocabulary": ("validated data", "validate"),
    "shards": ("shards", "prepare"),
    "train": ("model", "train"),
}
_FORMAT_1_DECISION = {"action": "promoted", "reason": "Every new model was used at that time."}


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


def scoring_model(out: Folder, record: Record) -> Entry[Any] | None:
    """The model that gave this run's risks: its own, or the one that it evaluated."""
    label = model_label(record) or KEPT_MODEL
    return record.entry(out, label) if record.has(label) else None


def _has_model(record: Record) -> bool:
    return record.passed and model_label(record) is not None


def model_address(record: Record) -> str:
    return record.outputs[model_label(record) or ""]


def weights_digest(out: Folder, record: Record) -> str | None:
    """Unlike its address, this outlasts a new release, and a setting that changes no weight."""
    try:
        files = record.entry(out, "blend" if record.has("blend") else "train").files
    except DamagedOutputError:
        return None
    return digest_of([digest for name, digest in files.items() if not name.endswith(".json")])


def trained_in(record: Record) -> str:
    """The ID by which a model is known."""
    return str((summary_of(record).model or {})["run"])


def latest_trained(out: Folder) -> Record | None:
    return records.latest(out, _has_model, skip_damaged=True)


def stored_models(out: Folder) -> dict[str, Record]:
    """Oldest first, by `trained_in`. Each comes with the first run that still holds it."""
    runs = filter(_has_model, records.newest_first(out, skip_damaged=True))
    return dict(sorted({trained_in(run): run for run in runs}.items()))


def model_events(out: Folder, stored: dict[str, Record]) -> list[Event]:
    """The log, after what the runs that it lacks say of themselves. Format 1 had no log."""
    logged = read_events(out)
    unlogged = []
    for run_id in sorted(stored.keys() - {event.run for event in logged}):
        summary = summary_of(stored[run_id])
        decision = (summary.model or {}).get("promotion") or _FORMAT_1_DECISION
        unlogged.append(Event(run_id, at=summary.finished or "", **decision))
    return [*unlogged, *logged]


def runs_in_use(out: Folder) -> dict[str, Record | None]:
    """The current model's run is the last. A promotion counts only once its run has passed.

    A run whose record is damaged keeps its place, with None, so that no older model moves up.
    """
    stored, damaged = stored_models(out), records.damaged_ids(out)
    promoted = promoted_runs(model_events(out, stored))
    runs = [run for run in promoted if run in stored or run in damaged]
    logged = {event.run for event in read_events(out)}
    if runs and runs[-1] not in logged:  # then any later run may have trained a model
        runs += [run for run in damaged if run > runs[-1] and run not in logged]
    return {run: stored.get(run) for run in runs}


def current_model(out: Folder) -> Record | None:
    for run_id in set(promoted_runs(read_events(out))[-1:]) & set(records.run_ids(out)):
        record = records.intact_record(out, run_id)
        if record and _has_model(record):
            return record  # as it mostly is, and without reading every run
    run_id, record = next(reversed(runs_in_use(out).items()), ("", None))
    if run_id and record is None:
        raise DamagedOutputError(
            f"{out.root / 'runs' / run_id}.json: the record of the current model is missing or "
            "damaged. Train again, or choose another model with `ehrpipe rollback` or "
            "`ehrpipe promote`."
        )
    return record


def rollback_model(out: Folder) -> Record | None:
    """The last model in use that is not the current one. Runs on the same data give the same."""
    current, *earlier = [*reversed(runs_in_use(out).values()), None]
    address = current and model_address(current)
    return next((run for run in earlier if run and model_address(run) != address), None)


def rollback_of(out: Folder, record: Record) -> Event | None:
    """The rollback of this run's weights, under whichever ID, unless they were promoted since."""
    stored, wanted = stored_models(out), weights_digest(out, record)
    events = model_events(out, stored)
    runs = {run for run in stored if weights_digest(out, stored[run]) == wanted}
    runs |= {event.run for event in events if event.weights == wanted}
    moves = [e for e in events if e.run in runs and e.action in ("promoted", "rolled back")]
    return moves[-1] if moves and moves[-1].action == "rolled back" else None


def trainer_of(out: Folder, record: Record) -> Record:
    """The run that trained a record's model. Later runs on the same data only carry it along."""
    run_id = trained_in(record)
    return (run_id in records.run_ids(out) and records.intact_record(out, run_id)) or record


def latest_passed(out: Folder, stage: str, run_id: str | None = None) -> Record:
    """The named run, or the latest one whose output of this stage can be used."""

    def usable(run: Record) -> bool:
        return _has_model(run) if stage == "train" else has_sound_data(run) and run.has(stage)

    if run_id:
        record: Record | None = records.named_record(out, run_id)
    else:
        record = current_model(out) if stage == "train" else last_delivery(out, stage)
    newest = record or records.latest(out, skip_damaged=True)
    if stage != "vocabulary" and newest and newest.summary["command"] == "evaluate":
        raise UsageError(
            f"{out.root} holds an evaluation. Give the output folder of `ehrpipe prepare` or "
            "`ehrpipe run`."
        )
    if record is None and stage == "train" and latest_trained(out):
        raise UsageError(
            f"{out.root} has no model in use. `ehrpipe models` lists those that it has, "
            "and `ehrpipe promote` chooses one."
        )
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
        latest_trained(out),
        current_model(out),
        rollback_model(out),
    )
    ids = records.pinned_runs(out) | {run.id for run in (*runs[:keep], *current) if run}
    for run in [run for run in runs if run.id in ids]:
        if model := run.config["scoring"]["model"]:
            ids.add(records.full_run_id(model))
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
