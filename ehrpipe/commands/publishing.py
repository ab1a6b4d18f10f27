"""Commits a run, then refreshes the copies at the top of the output folder."""

from contextlib import suppress
from pathlib import Path

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.registry import history
from ehrpipe.report.page import render_report
from ehrpipe.store import records
from ehrpipe.store.documents import copy_file, read_document, to_json, write_document, write_text
from ehrpipe.store.entries import file_digest
from ehrpipe.store.folder import FAULTY_ROWS, PREDICTIONS, REJECTS, REPORT, SUMMARY, Folder
from ehrpipe.store.records import Record

PUBLISHED = ".published"  # the copies at the folder's top, with their digests


def published(out: Folder) -> dict[str, str | None] | None:
    """None where the list is missing or damaged. A copy that is being written has no digest."""
    try:
        files: dict[str, str | None] = read_document(out.root / PUBLISHED)["files"]
    except (DamagedOutputError, KeyError):
        return None
    return files


def refuse_files_of_others(out: Folder) -> None:
    """A user's file can have the name of a copy that no run has made yet."""
    ours = published(out)
    if ours is None:
        return  # `Folder.create` has looked, or earlier runs have written them all
    for name in (PREDICTIONS, REJECTS, FAULTY_ROWS):
        if (out.root / name).exists() and name not in ours:
            raise UsageError(
                f"{out.root / name}: ehrpipe did not write this file, and will not replace it. "
                "Move it, or give --out another folder."
            )


def _copies(out: Folder, record: Record) -> dict[str, Path]:
    """Reports are the latest run's. Predictions are those of the latest sound data."""
    copies: dict[str, Path] = {}
    for label, prefix in (("rejects", ""), ("validate", ""), ("data-docs", "data-docs/")):
        if record.has(label):
            with suppress(DamagedOutputError):  # `train` may have been given a part of a folder
                entry = record.entry(out, label)
                copies |= {prefix + name: entry.path(name) for name in entry.files}
    sound = history.latest_sound(out)
    if sound and sound.has("predict"):
        with suppress(DamagedOutputError):  # `verify` reports it, and `train` repairs it
            copies[PREDICTIONS] = sound.entry(out, "predict").path(PREDICTIONS)
    return copies


def commit(out: Folder, record: Record) -> None:
    report = render_report(history.summary_of(record))
    records.write_record(out, record)
    copies, before = _copies(out, record), published(out) or {}
    names = (SUMMARY, REPORT, *copies)
    # Listed before they are written, so that after a crash they are still known to be ours.
    write_document(out.root / PUBLISHED, {"files": dict.fromkeys(names) | before}, out.file_mode)
    for name in before.keys() - set(names):
        (out.root / name).unlink(missing_ok=True)
    write_text(out.root / SUMMARY, to_json(record.summary), out.file_mode)
    write_text(out.root / REPORT, report, out.file_mode)
    for name, source in copies.items():
        *folders, file = name.split("/")
        copy_file(source, out.subfolder(*folders) / file, out.file_mode)
    files = {name: file_digest(out.root / name) for name in names}
    write_document(out.root / PUBLISHED, {"files": files}, out.file_mode)
