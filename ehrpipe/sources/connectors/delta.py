"""Table formats that keep their old files. Reading every file would bring deleted rows back."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.errors import DataError
from ehrpipe.sources.connectors.packing import PackedFile

_LOG = re.compile(r"(?P<table>|.*/)_delta_log/(?P<version>\d{20})\.(?P<kind>json|checkpoint\..*)")
_CHECKPOINT_PART = re.compile(r".*\.checkpoint\.\d{10}\.(?P<parts>\d{10})\.parquet")
_OTHER_FORMATS = {
    "Iceberg": re.compile(r"(|.*/)metadata/[^/]*\.metadata\.json(\.gz)?"),
    "Hudi": re.compile(r"(|.*/)\.hoodie/.*"),
}
_REMEDY = "Export its current rows as plain Parquet or CSV."

_Log = list[tuple[int, bool, PackedFile]]  # each file's version, and whether it is a checkpoint


def current_files(files: Sequence[PackedFile]) -> dict[str, set[str] | str]:
    """For the folder of each such table, the names of its current files or why they are unknown."""
    tables: dict[str, set[str] | str] = {}
    logs: dict[str, _Log] = defaultdict(list)
    for file in files:
        if entry := _LOG.fullmatch(file.name):
            logs[entry["table"]].append((int(entry["version"]), entry["kind"] != "json", file))
        for kind, mark in _OTHER_FORMATS.items():
            if found := mark.fullmatch(file.name):
                tables[found[1]] = f"ehrpipe does not read the log of {kind} tables. {_REMEDY}"
    names = {file.name for file in files}
    for table, log in logs.items():
        try:
            current = {table + path for path in _replayed(log)}
        except (ValueError, LookupError, TypeError, OSError, pa.ArrowException, DataError):
            tables[table] = f"the log of this Delta table is incomplete or damaged. {_REMEDY}"
        except NotImplementedError as feature:
            tables[table] = f"this Delta table uses {feature}, which are not read. {_REMEDY}"
        else:
            lacking = "a file that the log of this Delta table lists is missing. Copy it again."
            tables[table] = current if current <= names else lacking
    return tables


def _last_checkpoint(log: _Log) -> tuple[int, list[PackedFile]]:
    """Its version and files. One that lacks a part would hide the files which that part lists."""
    checkpoints: dict[tuple[int, int], list[PackedFile]] = defaultdict(list)
    for version, is_checkpoint, file in log:
        if is_checkpoint:
            part = _CHECKPOINT_PART.fullmatch(file.name)
            checkpoints[version, int(part["parts"]) if part else 1].append(file)
    for (version, parts), files in sorted(checkpoints.items(), reverse=True):
        if len(files) >= parts:
            return version, files
    return -1, []


def _replayed(log: _Log) -> set[str]:
    """The last complete checkpoint, and every commit after it."""
    start, checkpoint = _last_checkpoint(log)
    last = max(version for version, _, _ in log)
    commits = {version: file for version, is_checkpoint, file in log if not is_checkpoint}
    paths: set[str] = set()
    for file in (*checkpoint, *(commits[version] for version in range(start + 1, last + 1))):
        actions = [{kind: a for kind, a in action.items() if a} for action in _actions(file)]
        paths -= {unquote(action["remove"]["path"]) for action in actions if "remove" in action}
        paths |= {unquote(action["add"]["path"]) for action in actions if "add" in action}
        for action in actions:
            settings = dict(action.get("metaData", {}).get("configuration") or {})
            if settings.get("delta.columnMapping.mode", "none") != "none":
                raise NotImplementedError("column mappings")
            if action.get("add", {}).get("deletionVector"):
                raise NotImplementedError("deletion vectors")
            if "sidecar" in action:
                raise NotImplementedError("sidecar checkpoints")
    return paths


def _actions(file: PackedFile) -> Iterator[dict[str, Any]]:
    with file.open() as stream:
        if file.name.endswith(".parquet"):
            yield from pq.ParquetFile(stream).read().to_pylist()
        else:
            yield from (dict(json.loads(line)) for line in stream if line.strip())
