"""Table formats that keep their old files. Reading every file would bring deleted rows back."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

import pyarrow as pa

from ehrpipe.errors import DataError, UsageError, needs_extra
from ehrpipe.sources.cells.typed_columns import as_text
from ehrpipe.sources.files.compression import LocalBlob, PackedFile

Partition = tuple[tuple[str, str | None], ...]  # columns that a file lacks, each with its one cell

_LOG = re.compile(r"(?P<table>|.*/)(?P<entry>_delta_log/(\d{20}\.[\w.-]+|_sidecars/\w[\w.-]*))")
_OTHER_FORMATS = {
    "Iceberg": re.compile(r"(|.*/)metadata/[^/]*\.metadata\.json(\.gz)?"),
    "Hudi": re.compile(r"(|.*/)\.hoodie/.*"),
}
# With these, a table's rows are still those of its current files. The first two must be unused.
_HARMLESS_FEATURE = re.compile(
    "columnMapping|deletionVectors|timestampNtz|v2Checkpoint|vacuumProtocolCheck"
    "|(typeWidening|variantType|variantShredding)(-preview)?"
)
_REMEDY = "Export its current rows as plain Parquet or CSV."


def current_files(files: Sequence[PackedFile]) -> dict[str, dict[str, Partition] | str]:
    """For the folder of each such table, its current files by name, or why they are unknown."""
    tables: dict[str, dict[str, Partition] | str] = {}
    logs: dict[str, dict[str, PackedFile]] = defaultdict(dict)
    for file in files:
        if found := _LOG.fullmatch(file.name):
            logs[found["table"]][found["entry"]] = file
        for kind, mark in _OTHER_FORMATS.items():
            if found := mark.fullmatch(file.name):
                tables[found[1]] = f"ehrpipe does not read the log of {kind} tables. {_REMEDY}"
    names = {file.name for file in files}
    for table, log in logs.items():
        try:
            current = {table + path: cells for path, cells in _listed(log).items()}
        except (DataError, UsageError) as refusal:
            tables[table] = str(refusal)
        else:
            lacking = "a file that the log of this Delta table lists is missing. Copy it again."
            tables[table] = current if current.keys() <= names else lacking
    return tables


def _listed(log: Mapping[str, PackedFile]) -> dict[str, Partition]:
    with needs_extra("delta", "reading a Delta table"):
        from deltalake import DeltaTable
    unreadable = DataError(
        "the log of this Delta table is incomplete or damaged, or needs a catalog or another "
        f"feature that ehrpipe lacks. {_REMEDY}"
    )
    with _on_disk(log) as folder:
        try:
            table = DeltaTable(folder)
            about, features = table.metadata(), table.protocol().reader_features or ()
            added = pa.table(table.get_add_actions(flatten=True)).to_pylist()
            unread = [name for name in features if not _HARMLESS_FEATURE.fullmatch(name)]
            if about.configuration.get("delta.columnMapping.mode", "none") != "none":
                unread.append("column mappings")
            if "deletionVectors" in features and pa.table(table.deletion_vectors()).num_rows:
                unread.append("deletion vectors")
        except Exception:  # the library has no one class of errors, and they may quote cells
            raise unreadable from None
    if unread:
        raise DataError(f"this Delta table uses {unread[0]}, which is not read. {_REMEDY}")
    # The library takes a log that lacks its start, or stops at a gap in it.
    versions = [int(version) for version in re.findall(r"log/(\d{20})", " ".join(log))]
    has_start = 0 in versions or any(".checkpoint." in name for name in log)
    if not has_start or max(versions) > table.version():
        raise unreadable
    return {
        unquote(add["path"]): tuple(
            (name, as_text(add[f"partition.{name}"])) for name in about.partition_columns
        )
        for add in added
    }


@contextmanager
def _on_disk(log: Mapping[str, PackedFile]) -> Iterator[Path]:
    """A folder that holds the log. The library sees neither a zip nor a store's keys."""
    first = log[min(log)]
    if isinstance(first.blob, LocalBlob) and not first.members:
        yield first.blob.path.absolute().parent.parent
        return
    with TemporaryDirectory() as folder:
        Path(folder, "_delta_log", "_sidecars").mkdir(parents=True)
        for name, file in log.items():
            with file.open() as stream, Path(folder, name).open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        yield Path(folder)
