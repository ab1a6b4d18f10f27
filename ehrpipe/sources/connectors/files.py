"""The connector for files: those in a folder or a zip, each read by its format."""

import os
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.connectors import csv_header, csv_rows, parquet
from ehrpipe.sources.connectors.packing import LocalBlob, PackedFile
from ehrpipe.sources.connectors.parts import MAX_COLUMNS, Header
from ehrpipe.store.folder import MARKER

ENDINGS = re.compile(r"(\s*\.(csv|tsv|tab|txt|psv|parquet|pq|ndjson|xlsx|sas7bdat|xpt|gz|zip))+$")


def is_parquet(name: str) -> bool:
    return name.strip().lower().endswith((".parquet", ".pq"))


@dataclass(frozen=True)
class SourceFile(PackedFile):
    """A file as a `Part`."""

    def header(self, wanted: Collection[str] = (), encoding: str | None = None) -> Header:
        with self.open() as stream:
            start = stream.read(4)
        if start == b"PAR1" or is_parquet(self.name):
            header = parquet.read_header(self)
        else:
            header = csv_header.read_header(self, wanted)
        if len(header.names) > MAX_COLUMNS:
            raise DataError(
                f"{self.name}: more than the limit of {MAX_COLUMNS:,} columns. Export fewer."
            )
        return header

    def cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        if not header.delimiter:
            return parquet.read_cells(self, header, keys, missing_values)
        return csv_rows.read_cells(self, header, keys, missing_values)

    def fingerprint(self) -> str:
        return self.blob.fingerprint()

    def stamp(self) -> str:
        return self.blob.stamp()


def loose_file(path: Path) -> SourceFile:
    """A file that is named by its path, and need not lie in the data."""
    return SourceFile(path.name, LocalBlob(path.resolve()), (), path.stat().st_size)


def list_files(data: Path) -> list[SourceFile]:
    if data.is_file() and zipfile.is_zipfile(data):
        return list(zip_members(SourceFile("", LocalBlob(data), (), data.stat().st_size)))
    if not data.is_dir():
        problem = "is not a folder or a readable zip" if data.exists() else "does not exist"
        raise UsageError(f"{data} {problem}. Give the folder or zip that holds the tables.")
    return as_parts(_walk(data))


def as_parts(stored: Iterable[SourceFile]) -> list[SourceFile]:
    """The parts that these files hold, wherever they are stored: zips give their members."""
    files: list[SourceFile] = []
    for file in stored:
        if _is_table(file.name):
            files.extend(zip_members(file) if _is_zip(file) else [file])
    return files


def _walk(data: Path) -> Iterator[SourceFile]:
    seen: set[str] = set()
    for folder, subfolders, names in os.walk(data, followlinks=True):
        is_output = MARKER in names and Path(folder) != data
        if is_output or os.path.realpath(folder) in seen:
            subfolders.clear()
            continue
        seen.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names)):
            size = path.stat().st_size if path.exists() else 0
            yield SourceFile(path.relative_to(data).as_posix(), LocalBlob(path), (), size)


def _is_table(name: str) -> bool:
    hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in name.split("/"))
    return not hidden and bool(ENDINGS.search(name.strip().lower()))


def _is_zip(file: SourceFile) -> bool:
    if not (file.name.lower().endswith(".zip") and file.size):
        return False
    with file.blob.open() as stream:
        return zipfile.is_zipfile(stream)


def zip_members(file: SourceFile) -> Iterator[SourceFile]:
    with file.open() if file.members else file.blob.open() as stream:
        try:
            entries = zipfile.ZipFile(stream).infolist()
        except zipfile.BadZipFile:
            raise DataError(f"{file.name or 'The data'}: a damaged zip. Copy it again.") from None
    for entry in sorted(entries, key=lambda entry: entry.filename):
        name = f"{file.name}/{entry.filename}".lstrip("/").replace("\\", "/")
        if entry.is_dir() or not _is_table(name):
            continue
        members = (*file.members, entry.filename)
        member = SourceFile(name, file.blob, members, entry.file_size)
        nested = name.lower().endswith(".zip") and len(members) == 1
        yield from zip_members(member) if nested else [member]
