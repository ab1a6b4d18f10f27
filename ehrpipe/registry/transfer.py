"""Another model as the starting point of a training, and what it may give away."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ehrpipe.engine.stage import Digested
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.model.stored_files import PRETRAINED_WEIGHTS, WEIGHTS
from ehrpipe.registry import history
from ehrpipe.registry.model_copy import take_model
from ehrpipe.store import records
from ehrpipe.store.arrow import read_table
from ehrpipe.store.entries import digest_of, file_digest
from ehrpipe.store.folder import MARKER, Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.labels import read_labels
from ehrpipe.tensors.vocabulary import FILE_NAME


@dataclass(frozen=True)
class Start:
    weights: Digested[Path] | None = None  # the other model's folder
    held_out_seen: int | None = 0  # None where it may have learnt from our held-out subjects


def _people(out: Folder, record: Record, *, held_out: bool) -> set[tuple[str, datetime]]:
    """By ID and birth, since two sites may use the same IDs."""
    splits, later = history.config_of(record).splits, set[str]()
    if held_out and splits.cut:  # a date holds out landmarks
        for entry in record.entries(out, "labels"):
            rows = read_labels(entry.path("labels.parquet"), ["subject_id", "split"]).to_pylist()
            later.update(row["subject_id"] for row in rows if row["split"] == "held_out")
    return {
        (row["subject_id"], row["birth"])
        for entry in record.entries(out, "tokens")
        for row in read_table(entry.path("subjects.arrow")).to_pylist()
        if (row["split"] == "held_out") == held_out or row["subject_id"] in later or splits.folds
    }


def _has_seen_held_out(other: Folder, run: Record, out: Folder, record: Record) -> bool:
    theirs, ours = (history.config_of(one).splits.cut for one in (run, record))
    if theirs and ours and theirs <= ours:
        return False
    return bool(_people(out, record, held_out=True) & _people(other, run, held_out=False))


def _held_out_seen(other: Folder, run: Record, out: Folder, record: Record) -> int | None:
    with suppress(DamagedOutputError):  # a copy for a GPU may lack the token rows
        if _has_seen_held_out(other, run, out, record):
            raise UsageError(
                f"training.pretrained_from: the model in {other.root} learnt from subjects who "
                "are held out here, so the metrics would be too good. Give both runs the same "
                "`splits`."
            )
        # Whom a still earlier model learnt from is not known.
        return None if history.config_of(run).training.pretrained_from else 0
    return None


def _network_of(path: Path) -> tuple[Folder, Record]:
    """The current model of an output folder or, if it has none, its pretraining."""
    if (path / MARKER).is_file() and not history.tasks_in_use(other := Folder.open(path)):
        run = records.latest(other, lambda run: run.passed and run.has("pretrain"))
        if run and not run.has("train"):
            return other, run
    return history.model_at(path)


@contextmanager
def found_start(pretrained_from: str | None, out: Folder, record: Record) -> Iterator[Start]:
    """A zip lists no subjects, so only the folder that made a model can say whom it has seen."""
    if pretrained_from is None:
        yield Start()
        return
    path, scratch = Path(pretrained_from), out.workspace()
    try:
        folder, seen = path, None
        if path.is_file():
            folder, address = scratch, take_model(path, None, scratch).address
            if run := records.latest(out, lambda r: r.has_model and r.model_address == address):
                seen = _held_out_seen(out, run, out, record)
        elif not (path / WEIGHTS).is_file():
            other, run = _network_of(path)
            stage = next(filter(run.has, ("train", "pretrain")), None)
            folder = run.entry(other, stage).verified() if stage else scratch
            seen = _held_out_seen(other, run, out, record)
        found = [name for name in (PRETRAINED_WEIGHTS, WEIGHTS) if (folder / name).is_file()]
        if not found:
            raise UsageError(
                f"training.pretrained_from: the model in {path} has no BEHRT to start from. "
                "Name one that was trained with model.kind=blend or model.kind=behrt."
            )
        digest = digest_of([file_digest(folder / name) for name in (found[0], FILE_NAME)])
        yield Start(Digested(digest, folder), seen)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
