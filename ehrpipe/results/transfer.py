"""Another model as the starting point of a training, and what it may give away."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.model.file_names import WEIGHTS
from ehrpipe.results import history
from ehrpipe.store.arrow import read_table
from ehrpipe.store.entries import file_digest
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.labels import read_labels


@dataclass(frozen=True)
class Start:
    folder: str | None = None  # the other model's own
    digest: str = ""  # of its weights
    held_out_seen: int | None = 0  # our held-out subjects that it learnt from; None if unknown


def _subjects(out: Folder, record: Record, *, held_out: bool) -> set[str]:
    found: set[str] = set()
    for entry in record.entries(out, "tokens"):
        table = read_table(entry.path("subjects.arrow"))
        pairs = zip(table["subject_id"].to_pylist(), table["split"].to_pylist(), strict=True)
        found.update(subject for subject, split in pairs if (split == "held_out") == held_out)
    if held_out and history.config_of(record).splits.cut:  # a date holds out landmarks
        for entry in record.entries(out, "labels"):
            rows = read_labels(entry.path("labels.parquet"), ["subject_id", "split"]).to_pylist()
            found.update(row["subject_id"] for row in rows if row["split"] == "held_out")
    return found


def find_start(pretrained_from: str | None, out: Folder, record: Record) -> Start:
    """A bundle lists no subjects, so only an output folder can say whom its model has seen."""
    if pretrained_from is None:
        return Start()
    path, seen = Path(pretrained_from), None
    if not (path / WEIGHTS).is_file():
        other = Folder.open(path)
        run = history.latest_passed(other, "train")
        if not run.has("train"):
            raise UsageError(
                f"training.pretrained_from: the model in {path} has no BEHRT to start from. "
                "Name one that was trained with model.kind=blend or model.kind=behrt."
            )
        path = run.entry(other, "train").verified()
        with suppress(DamagedOutputError):  # a copy for a GPU may lack the token rows
            ours = _subjects(out, record, held_out=True)
            seen = len(ours & _subjects(other, run, held_out=False))
        if not seen and (history.summary_of(run).model or {})["from_another_model"]:
            seen = None  # that earlier model's subjects are not known
    return Start(str(path), file_digest(path / WEIGHTS), seen)
