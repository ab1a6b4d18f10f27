"""Re-hashing an output folder, and removing what nothing needs."""

import contextlib
from dataclasses import dataclass

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store import records
from ehrpipe.store.documents import read_document
from ehrpipe.store.entries import Entry, file_digest
from ehrpipe.store.folder import Folder

PUBLISHED = ".published"  # the digests of the copies at the folder's top


def kept_runs(out: Folder, keep: int) -> list[records.Record]:
    """The newest runs, the pinned, and the latest that passed, was prepared and has a model."""
    runs = list(records.newest_first(out, skip_damaged=True))
    passed = [run for run in runs if run.passed]
    ids = records.pinned_runs(out) | {run.id for run in runs[:keep] + passed[:1]}
    ids.update([run.id for run in passed if run.has("train")][:1])
    deliveries = (records.last_delivery(out, stage) for stage in ("profile", "shards"))
    ids.update(run.id for run in deliveries if run)
    for run in [run for run in runs if run.id in ids]:
        if model := run.config["scoring"]["model"]:
            ids.add(model.zfill(6))
    return [run for run in runs if run.id in ids]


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
        records.write_run_ids(out, ids)  # first, so that no listed run ever lacks an entry
        for path in out.root.glob("runs/*.json"):
            if path.stem not in ids:
                path.unlink()
        unused = [
            path
            for path in out.root.glob("store/*/*")
            if f"{path.parent.name}/{path.name}" not in needed
        ]
        # A checkpoint is of use for as long as the data that it trains on is kept.
        for path in out.root.glob("checkpoints/*"):
            with contextlib.suppress(DamagedOutputError):
                if needed.issuperset(read_document(path / "owner.json")["data"]):
                    continue
            unused.append(path)
        size = sum(file.stat().st_size for path in unused for file in path.rglob("*"))
        for path in unused:
            out.discard(path)
        return Cleaned(len(before) - len(kept), len(unused), size)
