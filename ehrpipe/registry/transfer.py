"""Another model as the starting point of a training, and what it may give away."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.model.stored_files import WEIGHTS
from ehrpipe.registry import history
from ehrpipe.store.arrow import read_table
from ehrpipe.store.entries import file_digest
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.labels import read_labels


@dataclass(frozen=True)
class Start:
    folder: str | None = None  # the other model's own
    digest: str = ""  # of its weights
    held_out_seen: int | None = 0  # None where it may have learnt from our held-out subjects


def _people(out: Folder, record: Record, *, held_out: bool) -> set[tuple[str, datetime]]:
    """By ID and birth, since two sites may use the same IDs."""
    later: set[str] = set()
    if held_out and history.config_of(record).splits.cut:  # a date holds out landmarks
        for entry in record.entries(out, "labels"):
            rows = read_labels(entry.path("labels.parquet"), ["subject_id", "split"]).to_pylist()
            later.update(row["subject_id"] for row in rows if row["split"] == "held_out")
    return {
        (row["subject_id"], row["birth"])
        for entry in record.entries(out, "tokens")
        for row in read_table(entry.path("subjects.arrow")).to_pylist()
        if (row["split"] == "held_out") == held_out or row["subject_id"] in later
    }


def _has_seen_held_out(other: Folder, run: Record, out: Folder, record: Record) -> bool:
    theirs, ours = (history.config_of(one).splits.cut for one in (run, record))
    if theirs and ours and theirs <= ours:
        return False
    return bool(_people(out, record, held_out=True) & _people(other, run, held_out=False))


def find_start(pretrained_from: str | None, out: Folder, record: Record) -> Start:
    """A bundle lists no subjects, so only an output folder can say whom its model has seen."""
    if pretrained_from is None:
        return Start()
    path, seen = Path(pretrained_from), None
    if not (path / WEIGHTS).is_file():
        other, run = history.model_at(path)
        if not run.has("train"):
            raise UsageError(
                f"training.pretrained_from: the model in {path} has no BEHRT to start from. "
                "Name one that was trained with model.kind=blend or model.kind=behrt."
            )
        path = run.entry(other, "train").verified()
        with suppress(DamagedOutputError):  # a copy for a GPU may lack the token rows
            if _has_seen_held_out(other, run, out, record):
                raise UsageError(
                    f"training.pretrained_from: the model in {other.root} learnt from subjects who "
                    "are held out here, so the metrics would be too good. Give both runs the same "
                    "`splits`."
                )
            # Whom a still earlier model learnt from is not known.
            seen = None if (history.summary_of(run).model or {})["from_another_model"] else 0
    return Start(str(path), file_digest(path / WEIGHTS), seen)
