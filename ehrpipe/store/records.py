"""Run records, the index that lists them, and pins that keep one for another process."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.store.documents import read_document, versioned, write_document, write_text
from ehrpipe.store.entries import FORGOTTEN, Entry, digest_of, read_sealed, sealed
from ehrpipe.store.folder import MARKER, Folder
from ehrpipe.store.upgrade import old_records

# A fold's entries have labels such as `fold-data/2/labels/000`. So `clean` and `verify` know them,
# and nothing that looks for the run's own stages finds them.
FOLD_DATA, FOLD_MODELS = "fold-data", "fold-models"
ERASED = ""  # in place of the address of an entry that `forget` has removed


@dataclass
class Record:
    id: str
    config: dict[str, Any]
    summary: dict[str, Any]
    outputs: dict[str, str] = field(default_factory=dict)  # job label -> address in the store
    baseline: str | None = None  # the profile that drift was measured against

    @property
    def passed(self) -> bool:
        return bool(self.summary["status"] == "passed")

    @property
    def command(self) -> str:
        return str(self.summary["command"])

    @property
    def task(self) -> str:
        """Its name."""
        return str(self.summary["task"]["name"])

    @property
    def is_erased(self) -> bool:
        return ERASED in self.outputs.values()

    @property
    def model_label(self) -> str | None:
        """Of the entry that holds its model, if it has one."""
        return next(filter(self.has, ("freeze", old_records.UNFROZEN_MODEL)), None)

    @property
    def has_model(self) -> bool:
        return self.passed and self.model_label is not None

    @property
    def model_address(self) -> str:
        return self.outputs[self.model_label or ""]

    @property
    def trained_in(self) -> str:
        """The ID by which its model is known."""
        return str(self.summary["model"]["run"])

    def weights_digest(self, out: Folder) -> str | None:
        """Unlike the address, it outlasts a new release, and a setting that changes no weight."""
        try:
            files = self.entry(out, "blend" if self.has("blend") else "train").files
        except DamagedOutputError:
            return None
        return digest_of([digest for name, digest in files.items() if not name.endswith(".json")])

    def has(self, stage: str) -> bool:
        return bool(self.of(stage))

    def of(self, *stages: str) -> dict[str, str]:
        return {label: at for label, at in self.outputs.items() if label.split("/")[0] in stages}

    def fold(self, number: int) -> "Record":
        """With that fold's entries in the place of the run's own."""
        own = {
            label.removeprefix(prefix): at
            for prefix in (f"{FOLD_DATA}/{number}/", f"{FOLD_MODELS}/{number}/")
            for label, at in self.outputs.items()
            if label.startswith(prefix)
        }
        return replace(self, outputs=self.outputs | own)

    def entry(self, out: Folder, label: str) -> Entry[dict[str, Any]]:
        if self.outputs[label] == ERASED:
            raise DamagedOutputError(f"Run {self.id} in {out.root}: {FORGOTTEN}")
        return replace(Entry.open(out.root / "store" / self.outputs[label]), label=label)

    def entries(self, out: Folder, stage: str) -> list[Entry[dict[str, Any]]]:
        return [self.entry(out, label) for label in self.outputs if label.startswith(f"{stage}/")]


def _index(out: Folder) -> dict[str, Any]:
    index = read_sealed(out.root / MARKER, optional=True)
    if not isinstance(index.get("runs"), list):
        raise DamagedOutputError(f"{out.root / MARKER}: is damaged. Run the last command again.")
    return index


def run_ids(out: Folder) -> list[str]:
    """Oldest first."""
    return list(_index(out)["runs"])


def write_run_ids(out: Folder, ids: list[str]) -> None:
    """The log of models and the pins outlive a run, so its ID is never given to another."""
    index = {"runs": ids, "last": max([_last_run_id(out), *ids])}
    write_document(out.root / MARKER, sealed(index), out.file_mode)


def _last_run_id(out: Folder) -> str:
    index = _index(out)
    return str(max([index.get("last", full_run_id(0)), *index["runs"]]))


def repair_index(out: Folder) -> None:
    """Under the lock."""
    try:
        run_ids(out)
    except DamagedOutputError:
        out.list_records_anew()


def damaged_ids(out: Folder) -> list[str]:
    """Of the listed runs whose record is damaged or missing."""
    return [run_id for run_id in run_ids(out) if not intact_record(out, run_id)]


def remove_records(out: Folder, kept: list[str]) -> None:
    """Also those that are no longer listed, which a killed `clean` leaves."""
    last = _last_run_id(out)
    for path in out.record_files():
        if path.stem not in kept and path.stem <= last:
            path.unlink()


def full_run_id(run: str | int) -> str:
    """A user may write `7` for the run `000007`."""
    return str(run).zfill(6)


def next_run_id(out: Folder) -> str:
    return full_run_id(int(_last_run_id(out)) + 1)


def read_record(out: Folder, run_id: str) -> Record:
    return Record(**old_records.upgraded_record(read_sealed(out.root / "runs" / f"{run_id}.json")))


def intact_record(out: Folder, run_id: str) -> Record | None:
    try:
        return read_record(out, run_id)
    except DamagedOutputError:
        return None


def named_record(out: Folder, run_id: str) -> Record:
    known = run_ids(out)
    if full_run_id(run_id) not in known:
        raise UsageError(f"{out.root} has no run {run_id}. Its last runs: {', '.join(known[-5:])}.")
    return read_record(out, full_run_id(run_id))


def write_record(out: Folder, record: Record) -> None:
    """The index is written last: a run exists once it is listed."""
    path = out.subfolder("runs") / f"{record.id}.json"
    write_text(path, versioned(sealed(vars(record)), indent=None), out.file_mode)
    write_run_ids(out, sorted({*run_ids(out), record.id}))


def newest_first(out: Folder, *, skip_damaged: bool = False) -> Iterator[Record]:
    read = intact_record if skip_damaged else read_record
    return filter(None, (read(out, run_id) for run_id in reversed(run_ids(out))))


def latest(
    out: Folder, wanted: Callable[[Record], bool] = lambda _: True, *, skip_damaged: bool = False
) -> Record | None:
    return next(filter(wanted, newest_first(out, skip_damaged=skip_damaged)), None)


def pin(out: Folder, name: str, run_id: str, seconds: float | None = None) -> None:
    """With `seconds` the pin lapses, so that a holder that dies keeps nothing for ever."""
    document = {"run": run_id, "until": None if seconds is None else time.time() + seconds}
    write_document(out.subfolder("pins") / f"{name}.json", document, out.file_mode)


def unpin(out: Folder, name: str) -> None:
    (out.root / "pins" / f"{name}.json").unlink(missing_ok=True)


def pinned_runs(out: Folder) -> set[str]:
    pins = []
    for path in out.root.glob("pins/*.json"):
        try:
            pins.append(read_document(path))
        except DamagedOutputError:
            raise DamagedOutputError(
                f"{path}: is damaged. Delete it once no training or scoring depends on it."
            ) from None
    return {pin["run"] for pin in pins if pin.get("until") is None or pin["until"] > time.time()}


def damage(out: Folder, record: Record, stage: str) -> tuple[int, int]:
    """How many files of a stage's entries are damaged, and how many there are."""
    damaged = total = 0
    for label in (label for label in record.outputs if label.startswith(f"{stage}/")):
        try:
            entry = record.entry(out, label)
            damaged, total = damaged + len(entry.damaged_files()), total + len(entry.files)
        except DamagedOutputError:
            damaged, total = damaged + 1, total + 1
    return damaged, total
