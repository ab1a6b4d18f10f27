"""Takes subjects out of an output folder's runs, and leaves its models whole.

Most entries of a run that had such a subject are erased, since the next run builds them again.
Those that say whom a model learnt from, and what it predicted, are copied without the subject.
A copy gets an address that no job has, so it is never taken for a stage's own result.
"""

import secrets
import shutil
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ehrpipe.config.mapping import CROSSWALK
from ehrpipe.errors import DamagedOutputError
from ehrpipe.store import records
from ehrpipe.store.documents import read_document
from ehrpipe.store.entries import Entry, build_entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import ERASED, Record
from ehrpipe.store.stage_frames import read_frame
from ehrpipe.store.subject_rows import UNREADABLE, held, write_without

# These stages store weights, codes and totals. Any other, also a new one, is taken to store rows.
_WITHOUT_ROWS = (
    *("vocabulary", "describe", "links", "profile", "validate", "data-docs"),
    *("pretrain", "train", "fit", "blend", "freeze", "model", "recalibrate"),
    *("evaluate", "decisions", "periods", "compare"),
)
# By stage, how the names of the files end that are copied.
_COPIED = {
    "read": (CROSSWALK,),
    "ingest": ("subjects.arrow", "units.arrow"),
    "tokens": ("subjects.arrow",),
    "tuning": (".arrow",),
    **dict.fromkeys(("labels", "unseen", "futures", "predict"), (".parquet",)),
}


def _stage(address: str) -> str:
    return address.partition("/")[0]


def _with_rows(run: Record) -> set[str]:
    return {at for at in run.outputs.values() if at != ERASED and _stage(at) not in _WITHOUT_ROWS}


class Erasure:
    """Under the folder's lock. Whatever step a kill interrupts, a second erasure completes it."""

    def __init__(self, out: Folder, ids: Collection[str]) -> None:
        self.out, self.ids = out, ids
        self.met: set[str] = set()  # the IDs that some run has
        self.runs = list(records.newest_first(out, skip_damaged=True))
        addresses = {at for run in self.runs for at in _with_rows(run)}
        suspect = {at for at in addresses if _stage(at) in _COPIED and self._may_hold(at)}
        self.affected = [run for run in self.runs if _with_rows(run) & suspect]

    def _entry(self, address: str) -> Entry[dict[str, Any]]:
        return Entry.open(self.out.root / "store" / address)

    def _may_hold(self, address: str) -> bool:
        try:
            entry = self._entry(address)
            met = {one for name in entry.files for one in held(entry.path(name), self.ids)}
        except (DamagedOutputError, *UNREADABLE):
            return True
        self.met |= met
        return bool(met)

    def learners(self) -> Iterator[tuple[Record, bool]]:
        """The runs that trained on these subjects, and with False, those that may have."""
        for run in reversed(self.runs):
            is_trainer = run.has_model and run.trained_in == run.id
            if is_trainer or (run.passed and run.command == "pretrain"):
                learnt = run in self.affected and self._learnt(run)
                is_borrowed = bool(run.config["training"].get("pretrained_from"))
                if learnt is not False or is_borrowed:
                    yield run, bool(learnt)

    def _learnt(self, run: Record) -> bool | None:
        try:
            labels = [] if run.command == "pretrain" else run.entries(self.out, "labels")
            for entry in labels:
                rows = read_frame(entry, "labels", "subject_id", "split")
                if rows.filter(rows["split"] != "held_out")["subject_id"].is_in(self.ids).any():
                    return True
            if not (run.has("pretrain") and run.has("futures")):
                return False
            futures = run.entry(self.out, "futures")  # it has no subject of `held_out`
            return any(held(futures.path(name), self.ids) for name in futures.files)
        except (DamagedOutputError, *UNREADABLE):
            return None

    def carry_out(self) -> None:
        """No record ever names a missing entry, and the old entries go last."""
        whole = {at for run in self.runs if run not in self.affected for at in _with_rows(run)}
        going = {at for run in self.affected for at in _with_rows(run)} - whole
        copies = {address: self._copy(address) for address in sorted(going)}
        for run in self.affected:
            outputs = {label: copies.get(at, at) for label, at in run.outputs.items()}
            records.write_record(self.out, replace(run, outputs=outputs))
        kept = whole | set(copies.values())
        for folder in self.out.keyed_folders("checkpoints/*"):
            if not _data_of(folder) <= kept:
                self.out.discard(folder)
        for folder in self.out.keyed_folders("store/*/*"):
            stage = folder.parent.name
            if stage not in _WITHOUT_ROWS and f"{stage}/{folder.name}" not in kept:
                self.out.discard(folder)

    def _copy(self, address: str) -> str:
        if (stage := _stage(address)) not in _COPIED:
            return ERASED

        def fill(folder: Path) -> dict[str, Any]:
            for name in (name for name in entry.files if name.endswith(_COPIED[stage])):
                if held(entry.path(name), self.ids):
                    write_without(entry.file(name), self.ids, folder / name)
                else:
                    shutil.copyfile(entry.file(name), folder / name)
            # A source may have a file for each subject, named by the ID.
            return entry.facts | {"files": []} if stage == "read" else entry.facts

        try:
            entry = self._entry(address)
            location = self.out.root / "store" / stage / secrets.token_hex(12)
            return build_entry(self.out, location, entry.inputs, fill).address
        except DamagedOutputError:
            return ERASED


def _data_of(checkpoint: Path) -> set[str]:
    try:
        return set(read_document(checkpoint / "owner.json")["data"])
    except DamagedOutputError:
        return {"unknown"}
