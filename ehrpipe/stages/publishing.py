"""Commits a run, then refreshes the copies at the top of the output folder."""

from contextlib import suppress
from pathlib import Path

from ehrpipe.errors import DamagedOutputError
from ehrpipe.report.page import render_report
from ehrpipe.store import records
from ehrpipe.store.documents import copy_file, read_document, to_json, write_document, write_text
from ehrpipe.store.entries import file_digest
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.upkeep import PUBLISHED

REPORT, SUMMARY, PREDICTIONS = "report.html", "summary.json", "predictions.parquet"


def _copies(out: Folder, record: Record) -> dict[str, Path]:
    """Reports are the latest run's. Predictions are those of the latest run that passed."""
    copies: dict[str, Path] = {}
    for label, prefix in (("rejects", ""), ("validate", ""), ("data-docs", "data-docs/")):
        if record.has(label):
            entry = record.entry(out, label)
            copies |= {prefix + name: entry.verified(name) / name for name in entry.files}
    good = records.latest(out, lambda record: record.passed, skip_damaged=True)
    if good and good.has("predict"):
        with suppress(DamagedOutputError):  # `verify` reports it, and `train` repairs it
            copies[PREDICTIONS] = good.entry(out, "predict").path(PREDICTIONS)
    return copies


def commit(out: Folder, record: Record) -> None:
    report = render_report(record.summary)
    records.write_record(out, record)
    copies = _copies(out, record)
    before: list[str] = []
    with suppress(DamagedOutputError):
        before = list(read_document(out.root / PUBLISHED)["files"])
    for name in set(before) - {*copies, REPORT, SUMMARY}:
        (out.root / name).unlink(missing_ok=True)
    write_text(out.root / SUMMARY, to_json(record.summary), out.file_mode)
    write_text(out.root / REPORT, report, out.file_mode)
    for name, source in copies.items():
        *folders, file = name.split("/")
        copy_file(source, out.subfolder(*folders) / file, out.file_mode)
    files = {name: file_digest(out.root / name) for name in (SUMMARY, REPORT, *copies)}
    write_document(out.root / PUBLISHED, {"files": files}, out.file_mode)
