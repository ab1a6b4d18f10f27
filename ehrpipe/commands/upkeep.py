"""`verify` and `clean`: hashing an output folder again, and removing what nothing needs."""

import contextlib
import errno
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ehrpipe.errors import DamagedOutputError, EhrpipeError, explain
from ehrpipe.registry.history import kept_runs
from ehrpipe.registry.promotions import Standings, read_log
from ehrpipe.store import records
from ehrpipe.store.documents import read_document
from ehrpipe.store.entries import Entry, file_digest
from ehrpipe.store.folder import (
    PROMOTIONS,
    PUBLISHED,
    WORK_FOLDERS,
    Folder,
    remove_abandoned,
)
from ehrpipe.store.issues import Issues
from ehrpipe.store.publish import published

logger = logging.getLogger(__name__)

_FITTED_AHEAD = ("earlier", "fit")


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
    readers: dict[str, Callable[[], object]] = {
        f"pins/{path.name} (delete it)": partial(read_document, path)
        for path in out.root.glob("pins/*.json")
    }
    if (out.root / PROMOTIONS).exists():
        remedy = "delete it, and then check `ehrpipe models`"
        readers[f"{PROMOTIONS} ({remedy})"] = partial(read_log, out)
    for name, read in readers.items():
        files += 1
        try:
            read()
        except DamagedOutputError:
            damaged.append(name)
    for issues in Issues.of_all_tasks(out):
        count, paths = issues.verify()
        files += count
        damaged += [f"{path.relative_to(out.root)} (restore it from a backup)" for path in paths]
    copies = published(out)
    if copies is None and (out.root / PUBLISHED).exists():
        damaged.append(PUBLISHED)
    for name, digests in (copies or {}).items():
        files += 1
        if not (out.root / name).is_file() or [file_digest(out.root / name)] != digests:
            damaged.append(name)
    return files, damaged


@dataclass(frozen=True)
class Cleaned:
    runs: int
    entries: int
    bytes: int


def clean(out: Folder, keep: int = 1) -> Cleaned:
    remove_abandoned(out.root.rglob(WORK_FOLDERS))
    with out.locked("clean"):
        records.repair_index(out)
        return _remove_unused(out, keep)


@contextlib.contextmanager
def keeping_only(out: Folder, runs: int | None, task: str) -> Iterator[None]:
    """Cleans the task's runs after a command, under its lock, whether it passed or failed."""

    def remove(*, passed: bool) -> None:
        try:
            if runs and (done := _remove_unused(out, runs, task)).runs:
                logger.info("Older runs removed: %d (%.1f MB)", done.runs, done.bytes / 1e6)
            if passed and (damaged := _given_up(out)):
                records.write_run_ids(out, sorted(set(records.run_ids(out)) - set(damaged)))
        except (EhrpipeError, OSError) as error:  # the command's own result stands
            logger.warning("warning: older runs were not removed. %s", explain(error))

    try:
        yield
    except Exception:
        remove(passed=False)
        raise
    remove(passed=True)


def _given_up(out: Folder) -> list[str]:
    """The runs with damaged records. It raises while one of them holds a current model."""
    if damaged := records.damaged_ids(out):
        standings = Standings.read(out)
        for task in standings.tasks_in_use:
            standings.current(task)
        logger.warning("warning: runs with a damaged record are removed: %s", ", ".join(damaged))
    return damaged


def _being_fitted(out: Folder) -> set[str]:
    """A pinned run may await its training. What a CPU pool fits meanwhile is in no record yet."""
    if not records.pinned_runs(out):
        return set()
    recorded = _addresses(list(records.newest_first(out, skip_damaged=True)))
    folders = (path for stage in _FITTED_AHEAD for path in out.keyed_folders(f"store/{stage}/*"))
    return {f"{path.parent.name}/{path.name}" for path in folders} - recorded


def _remove_unused(out: Folder, keep: int, task: str | None = None) -> Cleaned:
    _given_up(out)
    before, kept = records.run_ids(out), kept_runs(out, keep, task)
    ids, needed = sorted(run.id for run in kept), _addresses(kept) | _being_fitted(out)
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
    records.remove_records(out, ids)
    for path in unused:
        out.discard(path)
    if records.run_ids(out) != ids:  # the disk was full, and now has room for the list
        records.write_run_ids(out, ids)
    return Cleaned(len(before) - len(kept), len(unused), size)
