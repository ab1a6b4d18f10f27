"""`verify` and `clean`: hashing an output folder again, and removing what nothing needs."""

import contextlib
import errno
from dataclasses import dataclass

from ehrpipe.commands.publishing import PUBLISHED
from ehrpipe.errors import DamagedOutputError
from ehrpipe.results.history import kept_runs
from ehrpipe.store import records
from ehrpipe.store.documents import read_document
from ehrpipe.store.entries import Entry, file_digest
from ehrpipe.store.folder import Folder


def _addresses(runs: list[records.Record]) -> set[str]:
    return {address for run in runs for address in (*run.outputs.values(), run.baseline) if address}


def verify(out: Folder) -> tuple[int, list[str]]:
    """How many files were hashed, and which of them are damaged."""
    runs, damaged = [], []
    for run_id in records.run_ids(out):
        try:
            runs.append(records.read_record(out, run_id))
        except DamagedOutputError:
            damaged.append(f"runs/{run_id}.json")
    files = len(runs) + len(damaged)
    for address in sorted(_addresses(runs)):
        try:
            entry = Entry.open(out.root / "store" / address)
            names, files = entry.damaged_files(), files + len(entry.files) + 1
        except DamagedOutputError:
            names, files = ["manifest.json"], files + 1
        damaged += [f"store/{address}/{name}" for name in names]
    for path in out.root.glob("pins/*.json"):
        files += 1
        try:
            read_document(path)
        except DamagedOutputError:
            damaged.append(f"pins/{path.name} (delete it)")
    if (out.root / PUBLISHED).exists():
        for name, digest in read_document(out.root / PUBLISHED)["files"].items():
            files += 1
            if not (out.root / name).is_file() or file_digest(out.root / name) != digest:
                damaged.append(name)
    return files, damaged


@dataclass(frozen=True)
class Cleaned:
    runs: int
    entries: int
    bytes: int


def clean(out: Folder, keep: int = 1) -> Cleaned:
    with out.locked("clean"):
        records.repair_index(out)
        before, kept = records.run_ids(out), kept_runs(out, keep)
        ids, needed = sorted(run.id for run in kept), _addresses(kept)
        unused = [
            path
            for path in out.keyed_folders("store/*/*")
            if f"{path.parent.name}/{path.name}" not in needed
        ]
        # A checkpoint is of use for as long as the data that it trains on is kept.
        for path in out.keyed_folders("checkpoints/*"):
            with contextlib.suppress(DamagedOutputError):
                if needed.issuperset(read_document(path / "owner.json")["data"]):
                    continue
            unused.append(path)
        size = sum(file.stat().st_size for path in unused for file in path.rglob("*"))
        try:
            records.write_run_ids(out, ids)  # first, so that no listed run ever lacks an entry
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
        for path in unused:
            out.discard(path)
        if records.run_ids(out) != ids:  # the disk was full, and now has room for the list
            records.write_run_ids(out, ids)
        for run_id in set(before) - set(ids):
            (out.root / "runs" / f"{run_id}.json").unlink(missing_ok=True)
        return Cleaned(len(before) - len(kept), len(unused), size)
