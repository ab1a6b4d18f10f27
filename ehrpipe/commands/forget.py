"""`forget`: removes subjects from all that ehrpipe wrote in a folder, and says what is left.

Nothing that it logs, raises, stores or returns holds an ID.
"""

import json
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.registry.erasure import Erasure
from ehrpipe.sources.cells.text import without_float_ending
from ehrpipe.store import records
from ehrpipe.store.documents import read_document, replacing, to_json, write_document, write_text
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
from ehrpipe.store.issue_rows import stored_rows
from ehrpipe.store.issues import Issues
from ehrpipe.store.publish import published
from ehrpipe.store.subject_rows import UNREADABLE, holds, holds_no_other, write_without
from ehrpipe.store.upgrade.old_records import exported_files, holds_scores

_UNDER_WAY = ".ehrpipe-forget.json"  # what was found so far, for the command that completes it
_MEDS_IDS, _MEDS_FILES = "metadata/subject_ids.parquet", "metadata/ehrpipe_files.json"
_SUMMARY = ".summary.json"  # how the name of a file of scores ends in that of its summary
_SECTIONS = ("source", "task", "splits", "validation")  # of the settings, those that can name IDs

Listed = dict[str, list[str] | None]  # our files with their digests; with None, any digest


@dataclass
class Forgotten:
    """A path has [ID] in the place of an ID."""

    removed_from: list[str] = field(default_factory=list)  # runs, files and tasks' issued scores
    learnt_by: list[str] = field(default_factory=list)  # the models, which are kept
    maybe_learnt_by: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # that still name the ID
    copies_elsewhere: list[str] = field(default_factory=list)  # where its scores were delivered
    files_of_others: list[str] = field(default_factory=list)  # in the folder, with its rows
    not_searched: list[str] = field(default_factory=list)
    was_interrupted: bool = False  # an earlier `forget`, whose findings are among these

    def lines(self) -> list[str]:
        opening = (
            f"The subject was removed from {len(self.removed_from):,} runs, files and records."
            if self.removed_from
            else "No stored row has this ID. Check that it is spelled as in the source."
        )
        lists = {
            "These models are kept, and learnt from the subject. Train again to replace them": (
                self.learnt_by
            ),
            "These may have, since they began as another model or lack their labels": (
                self.maybe_learnt_by
            ),
            "These settings of stored runs and their models still name the ID": self.settings,
            "Its scores were also delivered here, out of this folder's reach": (
                self.copies_elsewhere
            ),
            "These files have its rows, and were left, as they are not as ehrpipe wrote them": (
                self.files_of_others
            ),
            "These are links, or cannot be read, and were not searched": self.not_searched,
        }
        lines = [opening]
        if self.removed_from and not self.learnt_by + self.maybe_learnt_by:
            lines.append("No stored model learnt from the subject.")
        for heading, items in lists.items():
            lines += [f"{heading}:", *(f"  {item}" for item in items)] if items else []
        if self.was_interrupted:
            lines.append(
                "An earlier `forget` was cut short. If it was of another ID, run it again."
            )
        return [
            *lines,
            "Exports, zips, evaluations and backups outside this folder were not changed.",
            "The source must drop the subject too, or the next run stores its rows again.",
        ]


class _Sweep:
    """One `forget`. A finding is stored before its evidence is removed."""

    def __init__(self, top: Folder, ids: Collection[str]) -> None:
        self.top, self.ids, self.found = top, ids, Forgotten()
        self._an_id = re.compile(rf"(?<![^\W_])({'|'.join(map(re.escape, ids))})(?![^\W_])")
        with suppress(DamagedOutputError):
            self.found = Forgotten(**read_document(top.root / _UNDER_WAY))
            self.found.was_interrupted = True

    def note(self, findings: list[str], *items: str) -> None:
        if new := [item for item in dict.fromkeys(items) if item not in findings]:
            findings += new
            write_document(self.top.root / _UNDER_WAY, asdict(self.found), self.top.file_mode)

    def masked(self, text: str) -> str:
        return self._an_id.sub("[ID]", text)

    def name(self, path: Path) -> str:
        return self.masked(path.relative_to(self.top.root).as_posix())

    def keys_with_id(self, tree: Any, key: str) -> Iterator[str]:
        if isinstance(tree, dict):
            for name, part in tree.items():
                yield from self.keys_with_id(part, f"{key}.{self.masked(name)}")
        elif isinstance(tree, list):
            for part in tree:
                yield from self.keys_with_id(part, key)
        elif isinstance(tree, str) and self._an_id.search(tree):
            yield key

    # An output folder

    def output_folder(self, out: Folder) -> None:
        """Under its lock. The runs come last, since they tell that the rest is to be done."""
        records.repair_index(out)
        erasure, found = Erasure(out, self.ids), self.found
        place = "" if out.root == self.top.root else f"{self.name(out.root)}: "
        for run in erasure.runs:
            keys = (key for name in _SECTIONS for key in self.keys_with_id(run.config[name], name))
            self.note(found.settings, *(place + key for key in keys))
            if any(map(self._an_id.search, run.summary.get("files") or ())):
                self.note(found.settings, f"{place}the names of the delivery's files, in summaries")
        for run, is_certain in erasure.learners():
            models = found.learnt_by if is_certain else found.maybe_learnt_by
            self.note(models, f"{place}run {run.id} ({run.task})")
        self.note(found.removed_from, *(f"{place}run {run.id}" for run in erasure.affected))
        for issues in Issues.of_all_tasks(out):
            with issues.locked():
                self.issued(issues)
                self.leftovers(issues.root.glob("*/.*"))
        self.copies(out, with_rejects=bool(erasure.affected))
        erasure.carry_out()

    def issued(self, issues: Issues) -> None:
        inherits = set[str | None]()
        changes = []
        for issue in map(issues.describe, list(issues.ids())):
            is_stored = stored_rows(issues, issue.id)["subject_id"].is_in(self.ids).any()
            if is_stored or issue.base in inherits:
                inherits.add(issue.id)
                changes += [issue] if is_stored else []
                if issue.to and not Path(issue.to).is_relative_to(self.top.root):
                    self.note(self.found.copies_elsewhere, self.masked(issue.to))
        for issue in changes:
            self.note(self.found.removed_from, self.name(issues.root))
            rows = stored_rows(issues, issue.id).filter(~pl.col("subject_id").is_in(self.ids))
            issues.write(replace(issue, to=issue.to and self.masked(issue.to)), rows.to_arrow())

    def copies(self, out: Folder, *, with_rejects: bool) -> None:
        """The lists of rows that were set aside have no IDs, so they go whole."""
        listed: Listed = dict(published(out) or {})
        if not listed:  # the list is lost, and a run would take these for its own too
            paths = [out.root / PREDICTIONS, *out.root.glob(f"{TASKS}/*/{PREDICTIONS}")]
            ours = [path.relative_to(out.root).as_posix() for path in paths]
            self.tables(out.root, dict.fromkeys(ours), self.ids, lambda: None)
            return

        def save() -> None:
            write_document(out.root / PUBLISHED, {"files": listed}, out.file_mode)

        self.tables(out.root, listed, self.ids, save)
        for name in listed.keys() & {REJECTS, FAULTY_ROWS} if with_rejects else ():
            if _is_ours(out.root / name, listed[name]):
                (out.root / name).unlink()
            del listed[name]
            save()

    # Files among the user's own

    def tables(
        self, folder: Path, listed: Listed, ids: Collection[str], save: Callable[[], None]
    ) -> None:
        """`save` stores the list, which at every moment has the digest of what is there."""
        for name, digests in listed.items():
            if not _is_ours(path := folder / name, digests):
                continue
            if holds(path, ids):
                self.note(self.found.removed_from, self.name(path))
                with replacing(path, stat.S_IMODE(path.stat().st_mode)) as aside:
                    write_without(path, ids, aside)
                    listed[name] = digests = [file_digest(path), file_digest(aside)]
                    save()
            if digests and len(digests) > 1:
                listed[name] = [file_digest(path)]
                save()

    def scores(self, path: Path) -> None:
        """`path` may be the summary that `predict` left beside them."""
        with ExitStack() as locks:
            for name in _scores_beside(path)[1]:  # or a `predict` might replace them meanwhile
                locks.enter_context(self.work_folder(path.with_name(name)))
            summary, listed = _scores_beside(path)
            if not summary:
                return
            stem, mode = path.name.removesuffix(_SUMMARY), stat.S_IMODE(path.stat().st_mode)
            files = [file for name in listed if (file := path.with_name(name)).exists()]
            ours = [file for file in files if _is_ours(file, listed[file.name])]
            if self.found.removed_from or any(holds(file, self.ids) for file in ours):
                path.with_name(f"{stem}.{FAULTY_ROWS}").unlink(missing_ok=True)
            is_theirs = all(file in ours and holds_no_other(file, self.ids) for file in files)
            if is_theirs and self._an_id.search(stem):  # even its name tells of the subject
                self.note(self.found.removed_from, *map(self.name, ours))
                for file in (*ours, path.with_name(f"{stem}.report.html"), path):
                    file.unlink(missing_ok=True)
                return

            def save() -> None:
                if summary.get("written"):
                    write_text(path, to_json(summary), mode)

            self.tables(path.parent, listed, self.ids, save)

    def work_folder(self, beside: Path) -> AbstractContextManager[Folder]:
        """It waits for a command that is using that folder, and removes the folder at the end."""
        return hidden_folder(beside, "forget", shared=self.top.shared, wait_seconds=WAIT_SECONDS)

    def meds_export(self, folder: Path) -> None:
        listed: Listed = _json_object(folder / _MEDS_FILES) or dict.fromkeys(exported_files(folder))
        if _MEDS_IDS not in listed:
            return
        known = pl.read_parquet(folder / _MEDS_IDS, glob=False, hive_partitioning=False)
        ids = known.filter(pl.col("source_id").is_in(self.ids))["subject_id"].cast(pl.String)
        listed[_MEDS_IDS] = listed.pop(_MEDS_IDS)  # last, since it leads to the others' rows

        def save() -> None:
            if (folder / _MEDS_FILES).exists():
                write_text(folder / _MEDS_FILES, json.dumps(listed, indent=1), self.top.file_mode)

        self.tables(folder, listed, ids.to_list(), save)

    def leftovers(self, paths: Iterator[Path]) -> None:
        for path in [path for path in paths if UNFINISHED.fullmatch(path.name)]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def folder(self, folder: Path) -> None:
        """With all the folders in it. Links are not followed."""
        if not (folder / MARKER).is_file():
            self.contents(folder)
            return
        out = Folder.open(folder)
        with out.locked("forget", WAIT_SECONDS):
            self.output_folder(out)
            self.contents(folder)

    def contents(self, folder: Path) -> None:
        for work in filter(is_work_folder, list(folder.glob(WORK_FOLDERS))):
            with self.work_folder(folder / work.stem[1:]):
                pass
        for path in sorted(folder.glob(f"*{_SUMMARY}")):
            self.scores(path)
        if (folder / _MEDS_IDS).is_file():
            self.meds_export(folder)
        self.leftovers(folder.glob(".*"))
        for path in sorted(folder.iterdir()):
            if path.is_symlink() or not os.access(path, os.R_OK):
                self.note(self.found.not_searched, self.name(path))
            elif path.is_dir() and path.name != ISSUED:
                self.folder(path)
            elif path.is_file():
                with suppress(*UNREADABLE):
                    if holds(path, self.ids):
                        self.note(self.found.files_of_others, self.name(path))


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
        sweep = _Sweep(out, ids)
        sweep.output_folder(out)
        sweep.contents(out.root)
        remove_abandoned(Path(tempfile.gettempdir()).glob(".ehrpipe-*.work"))
        (out.root / _UNDER_WAY).unlink(missing_ok=True)
    return sweep.found
