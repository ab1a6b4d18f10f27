"""`forget`: removes subjects from all that ehrpipe wrote in a folder, and says what is left.

Nothing that it logs, raises, stores or returns holds an ID.
"""

import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.errors import UsageError
from ehrpipe.registry.erasure import Erasure
from ehrpipe.registry.forgotten import Forgotten, Search
from ehrpipe.sources.cells.text import without_float_ending
from ehrpipe.store import records
from ehrpipe.store.documents import replacing, to_json, write_document, write_text
from ehrpipe.store.entries import file_digest
from ehrpipe.store.folder import (
    FAULTY_ROWS,
    ISSUED,
    MARKER,
    PREDICTIONS,
    PUBLISHED,
    REJECTS,
    TASKS,
    UNFINISHED,
    WAIT_SECONDS,
    WORK_FOLDERS,
    Folder,
    hidden_folder,
    is_work_folder,
    remove_abandoned,
)
from ehrpipe.store.issue_rows import of_subjects, stored_rows
from ehrpipe.store.issues import Issues
from ehrpipe.store.publish import published
from ehrpipe.store.subject_rows import UNREADABLE, held, holds_no_other, write_without
from ehrpipe.store.upgrade.old_records import exported_files, holds_scores

_MEDS_IDS, _MEDS_FILES = "metadata/subject_ids.parquet", "metadata/ehrpipe_files.json"
_SUMMARY = ".summary.json"  # how the name of a file of scores ends in that of its summary
_SECTIONS = ("source", "task", "splits", "validation")  # of the settings, those that can name IDs

Listed = dict[str, list[str] | None]  # our files with their digests; with None, any digest


# An output folder


def _output_folder(search: Search, out: Folder) -> None:
    """Under its lock. The runs come last, since they tell that the rest is to be done."""
    records.repair_index(out)
    erasure, found = Erasure(out, search.ids), search.found
    search.met |= erasure.met
    place = "" if out.root == search.top.root else f"{search.name(out.root)}: "
    for run in erasure.runs:
        keys = (key for name in _SECTIONS for key in search.keys_with_id(run.config[name], name))
        search.note(found.settings, *(place + key for key in keys))
        if any(map(search.an_id.search, run.summary.get("files") or ())):
            search.note(found.settings, f"{place}the names of the delivery's files, in summaries")
    for run, is_certain in erasure.learners():
        models = found.learnt_by if is_certain else found.maybe_learnt_by
        search.note(models, f"{place}run {run.id} ({run.task})")
    search.note(found.removed_from, *(f"{place}run {run.id}" for run in erasure.affected))
    for issues in Issues.of_all_tasks(out):
        with issues.locked():
            _issued(search, issues)
            _remove_leftovers(issues.root.glob("*/.*"))
    _copies(search, out, with_rejects=bool(erasure.affected))
    erasure.carry_out()


def _issued(search: Search, issues: Issues) -> None:
    for note in map(_json_object, issues.notes()):  # they outlast their runs
        search.note(search.found.settings, *search.keys_with_id(note.get("task"), "task"))
    changes = []
    for issue, chain in of_subjects(issues, search.ids):
        search.met.update(chain[-1]["subject_id"])
        changes += [issue] if len(chain[-1]) else []
        if issue.to and not Path(issue.to).is_relative_to(search.top.root):
            search.note(search.found.copies_elsewhere, search.masked(issue.to))
    for issue in changes:
        search.note(search.found.removed_from, search.name(issues.root))
        rows = stored_rows(issues, issue.id).filter(~pl.col("subject_id").is_in(search.ids))
        # One subject's scores may have gone to a file that is named for that subject.
        to = search.masked(issue.to) if issue.to and rows.is_empty() else issue.to
        issues.write(replace(issue, to=to), rows.to_arrow())


def _copies(search: Search, out: Folder, *, with_rejects: bool) -> None:
    """The lists of rows that were set aside have no IDs, so they go whole."""
    listed: Listed = dict(published(out) or {})
    if not listed:  # the list is lost, and a run would take these for its own too
        paths = [out.root / PREDICTIONS, *out.root.glob(f"{TASKS}/*/{PREDICTIONS}")]
        ours = [path.relative_to(out.root).as_posix() for path in paths]
        _tables(search, out.root, dict.fromkeys(ours), search.ids, lambda: None)
        return

    def save() -> None:
        write_document(out.root / PUBLISHED, {"files": listed}, out.file_mode)

    _tables(search, out.root, listed, search.ids, save)
    for name in listed.keys() & {REJECTS, FAULTY_ROWS} if with_rejects else ():
        if _is_ours(out.root / name, listed[name]):
            (out.root / name).unlink()
        del listed[name]
        save()


# Files among the user's own


def _tables(
    search: Search, folder: Path, listed: Listed, ids: Collection[str], save: Callable[[], None]
) -> None:
    """`save` stores the list, which at every moment has the digest of what is there."""
    for name, digests in listed.items():
        if not _is_ours(path := folder / name, digests):
            continue
        if met := held(path, ids):
            search.met |= met
            search.note(search.found.removed_from, search.name(path))
            with replacing(path, stat.S_IMODE(path.stat().st_mode)) as aside:
                write_without(path, ids, aside)
                listed[name] = digests = [file_digest(path), file_digest(aside)]
                save()
        if digests and len(digests) > 1:
            listed[name] = [file_digest(path)]
            save()


def _scores(search: Search, path: Path) -> None:
    """`path` may be the summary that `predict` left beside them."""
    with ExitStack() as locks:
        for name in _scores_beside(path)[1]:  # or a `predict` might replace them meanwhile
            locks.enter_context(_work_folder(search, path.with_name(name)))
        summary, listed = _scores_beside(path)
        if not summary:
            return
        stem, mode = path.name.removesuffix(_SUMMARY), stat.S_IMODE(path.stat().st_mode)
        files = [file for name in listed if (file := path.with_name(name)).exists()]
        ours = [file for file in files if _is_ours(file, listed[file.name])]
        if search.found.removed_from or any(held(file, search.ids) for file in ours):
            path.with_name(f"{stem}.{FAULTY_ROWS}").unlink(missing_ok=True)
        is_theirs = all(file in ours and holds_no_other(file, search.ids) for file in files)
        if is_theirs and search.an_id.search(stem):  # even its name tells of the subject
            search.note(search.found.removed_from, *map(search.name, ours))
            search.met.update(*(held(file, search.ids) for file in ours))
            for file in (*ours, path.with_name(f"{stem}.report.html"), path):
                file.unlink(missing_ok=True)
            return

        def save() -> None:
            if summary.get("written"):
                write_text(path, to_json(summary), mode)

        _tables(search, path.parent, listed, search.ids, save)


def _work_folder(search: Search, beside: Path) -> AbstractContextManager[Folder]:
    """It waits for a command that is using that folder, and removes the folder at the end."""
    return hidden_folder(beside, "forget", shared=search.top.shared, wait_seconds=WAIT_SECONDS)


def _meds_export(search: Search, folder: Path) -> None:
    listed: Listed = _json_object(folder / _MEDS_FILES) or dict.fromkeys(exported_files(folder))
    if _MEDS_IDS not in listed:
        return
    known = pl.read_parquet(folder / _MEDS_IDS, glob=False, hive_partitioning=False)
    ids = known.filter(pl.col("source_id").is_in(search.ids))["subject_id"].cast(pl.String)
    listed[_MEDS_IDS] = listed.pop(_MEDS_IDS)  # last, since it leads to the others' rows

    def save() -> None:
        if (folder / _MEDS_FILES).exists():
            write_text(folder / _MEDS_FILES, json.dumps(listed, indent=1), search.top.file_mode)

    _tables(search, folder, listed, ids.to_list(), save)


def _remove_leftovers(paths: Iterator[Path]) -> None:
    for path in [path for path in paths if UNFINISHED.fullmatch(path.name)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _folder(search: Search, folder: Path) -> None:
    """With all the folders in it. Links are not followed."""
    if not (folder / MARKER).is_file():
        _contents(search, folder)
        return
    out = Folder.open(folder)
    with out.locked("forget", WAIT_SECONDS):
        _output_folder(search, out)
        _contents(search, folder)


def _contents(search: Search, folder: Path) -> None:
    for path in sorted(folder.glob(f"*{_SUMMARY}")):
        _scores(search, path)
    if (folder / _MEDS_IDS).is_file():
        _meds_export(search, folder)
    _remove_leftovers(folder.glob(".*"))
    for path in sorted(folder.iterdir()):
        if path.is_symlink() or not os.access(path, os.R_OK):
            search.note(search.found.not_searched, search.name(path))
        elif path.is_dir() and path.name != ISSUED:
            _folder(search, path)
        elif path.is_file():
            with suppress(*UNREADABLE):
                if held(path, search.ids):
                    search.note(search.found.files_of_others, search.name(path))


def _scores_beside(path: Path) -> tuple[dict[str, Any], Listed]:
    """The summary, if it is one of `predict`, and its list of files. Format 1 had no list."""
    summary = _json_object(path)
    if summary.get("command") != "predict" or "format_version" not in summary:
        return {}, {}
    names = (path.name.removesuffix(_SUMMARY) + ending for ending in (".parquet", ".csv"))
    unlisted = dict.fromkeys(name for name in names if holds_scores(path.with_name(name)))
    return summary, summary.get("written") or unlisted


def _is_ours(path: Path, digests: list[str] | None) -> bool:
    return path.is_file() and (not digests or file_digest(path) in digests)


def _json_object(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def as_read(subjects: Sequence[str]) -> set[str]:
    """As the readers spell them, and as they were typed, which an older release may have kept."""
    typed = pl.Series(subjects, dtype=pl.String).str.strip_chars()
    if typed.is_empty() or "" in typed:
        raise UsageError("--subject: give an ID, spelled as in the source.")
    return {*typed, *without_float_ending(typed)}


def forget(root: Path, subjects: Sequence[str]) -> Forgotten:
    out, ids = Folder.open(root), as_read(subjects)
    with out.locked("forget", WAIT_SECONDS), out.fitting():
        search = Search(out, ids)
        # First, since a scoring that is under way may still add the subject's rows.
        out.await_scorings(WAIT_SECONDS)
        for work in filter(is_work_folder, list(out.root.rglob(WORK_FOLDERS))):
            with _work_folder(search, work.with_name(work.stem[1:])):
                pass
        _output_folder(search, out)
        _contents(search, out.root)
        remove_abandoned(Path(tempfile.gettempdir()).glob(".ehrpipe-*.work"))
        return search.finish([as_read([one]) for one in subjects])
