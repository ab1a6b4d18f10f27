"""The connector for files: those in a folder or a zip, each read by its format."""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.files import csv_rows, delta, parquet
from ehrpipe.sources.files.compression import LocalBlob, PackedFile
from ehrpipe.sources.parts import MAX_COLUMNS, Header, Part, column_key, tidied
from ehrpipe.store.folder import MARKER, OWN_NAMES, Folder

ENDINGS = re.compile(
    r"(\s*\.(csv|tsv|tab|txt|psv|dat|parquet|pq|ndjson|xlsx|sas7bdat|xpt"
    r"|gz|gzip|bz2|xz|zst|zstd|snappy|zip))+$"
)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_parquet(name: str) -> bool:
    endings = ENDINGS.search(name.strip().lower())
    return bool(endings and re.search(r"\.(parquet|pq)\b", endings[0]))


@dataclass(frozen=True)
class SourceFile(PackedFile):
    """A file as a `Part`."""

    superseded: bool = field(default=False, kw_only=True)  # by the log of its Delta table
    partition: delta.Partition | None = field(default=None, kw_only=True)  # by that log
    refusal: str = field(default="", kw_only=True)  # why its table cannot be read

    def header(self, wanted: Collection[str] = (), encoding: str | None = None) -> Header:
        if self.refusal:
            raise DataError(f"{self.name}: {self.refusal}")
        header = self._own_header(wanted, encoding)
        if len(header.names) > MAX_COLUMNS:
            raise DataError(
                f"{self.name}: more than the limit of {MAX_COLUMNS:,} columns. Export fewer."
            )
        own = set(map(column_key, header.names))
        outside = self._from_folders() if self.partition is None else self.partition
        more = {name: cell for name, cell in outside if own and column_key(name) not in own}
        return replace(header, names=(*header.names, *more), from_folders=tuple(more.values()))

    def _from_folders(self) -> Iterator[tuple[str, str | None]]:
        for name, equals, cell in (folder.partition("=") for folder in self.name.split("/")[:-1]):
            if name and equals:
                yield unquote(name), None if cell == _HIVE_NULL else unquote(cell)

    def cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        width = len(header.names) - len(header.from_folders)
        more = dict(zip(map(column_key, header.names[width:]), header.from_folders, strict=True))
        more = {key: cell for key, cell in more.items() if key in keys}
        own = [key for key in keys if key not in more] or [column_key(header.names[0])]
        header = replace(header, names=header.names[:width], from_folders=())
        for block in self._own_cells(header, own, missing_values):
            if more:
                cells = (pl.lit(cell, pl.String).alias(key) for key, cell in more.items())
                block = tidied(block.with_columns(cells), missing_values)
            yield block

    def _own_header(self, wanted: Collection[str], encoding: str | None) -> Header:
        with self.open() as stream:
            start = stream.read(4)
        if not start:
            return Header(())
        if start == b"PAR1" or is_parquet(self.name):
            return parquet.read_header(self)
        return csv_rows.read_header(self, wanted, encoding)

    def _own_cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        if header.delimiter:
            return csv_rows.read_cells(self, header, keys, missing_values)
        return parquet.read_cells(self, header, keys, missing_values)

    def fingerprint(self) -> str:
        return self.blob.fingerprint()

    def stamp(self) -> str:
        return self.blob.stamp()


def is_superseded(part: Part) -> bool:
    return isinstance(part, SourceFile) and part.superseded


def loose_file(path: Path) -> SourceFile:
    """A file that is named by its path, and need not lie in the data."""
    return SourceFile(path.name, LocalBlob(path.resolve()), (), path.stat().st_size)


def list_files(data: Path) -> list[SourceFile]:
    if data.is_file() and zipfile.is_zipfile(data):
        return as_parts(zip_members(SourceFile("", LocalBlob(data), (), data.stat().st_size)))
    if not data.is_dir():
        problem = "is not a folder or a readable zip" if data.exists() else "does not exist"
        raise UsageError(f"{data} {problem}. Give the folder or zip that holds the tables.")
    return as_parts(_walk(data))


def as_parts(stored: Iterable[SourceFile]) -> list[SourceFile]:
    """The parts that these files hold, wherever they are stored: zips give their members."""
    files = [member for file in stored for member in _unzipped(file)]
    for folder, current in delta.current_files(files).items():
        for index, file in enumerate(files):
            if not file.name.startswith(folder):
                continue
            if isinstance(current, str):
                files[index] = replace(file, refusal=current)
            else:
                partition = current.get(file.name)
                files[index] = replace(file, superseded=partition is None, partition=partition)
    return files


def _walk(data: Path) -> Iterator[SourceFile]:
    def refuse(error: OSError) -> None:
        # Some of a table's parts may lie there. A disk's lost+found holds none.
        if Path(error.filename).name != "lost+found":
            raise DataError(f"{error.filename}: {error.strerror}. Deliver a readable folder.")

    seen: set[str] = set()
    for folder, subfolders, names in os.walk(data, onerror=refuse, followlinks=True):
        # An output folder, or a task's folder in it. Tables may lie there too.
        if MARKER in names or Folder.around_task(Path(folder)):
            for found in (subfolders, names):
                found[:] = [name for name in found if name not in OWN_NAMES and name[0] != "."]
        if os.path.realpath(folder) in seen:
            subfolders.clear()
            continue
        seen.add(os.path.realpath(folder))
        # A hidden folder, such as .git, is listed as one thing that was not read.
        hidden = [f"{name}/" for name in subfolders if name.startswith(".")]
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        above = "".join(f"{name}/" for name in Path(folder).relative_to(data).parts)
        for name in sorted([*names, *hidden]):
            path = Path(folder, name)
            if path.is_file():
                yield SourceFile(above + name, LocalBlob(path), (), path.stat().st_size)
            else:  # opening a pipe would wait for ever
                refusal = "not a file, or a link that leads nowhere. Deliver the file."
                yield SourceFile(above + name, LocalBlob(path), (), 0, refusal=refusal)


def _unzipped(file: SourceFile) -> list[SourceFile]:
    """A zip that is damaged or nested too deep stays one part, which fails if it is mapped."""
    if not file.name.strip().lower().endswith(".zip") or not file.size:
        return [file]
    if len(file.members) > 1:
        return [replace(file, refusal="zips are nested past the limit of two. Unpack it first.")]
    try:
        return [part for member in zip_members(file) for part in _unzipped(member)] or [file]
    except DataError as error:
        return [replace(file, refusal=str(error).removeprefix(f"{file.name}: "))]


def zip_members(file: SourceFile) -> list[SourceFile]:
    with file.open() as stream:
        try:
            entries = zipfile.ZipFile(stream).infolist()
        except (NotImplementedError, UnicodeError):
            raise zipfile.BadZipFile from None  # which `open` reports as damage
    entries = [entry for entry in entries if not entry.is_dir()]
    repeats = Counter(entry.filename for entry in entries)
    twice = "the zip holds two files of this name. Pack it again."
    return [
        SourceFile(
            f"{file.name}/{entry.filename}".lstrip("/").replace("\\", "/").removeprefix("./"),
            file.blob,
            (*file.members, entry.filename),
            entry.file_size,
            refusal=twice if repeats[entry.filename] > 1 else "",
        )
        for entry in sorted(entries, key=lambda entry: entry.filename)
    ]
