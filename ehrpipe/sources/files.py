"""Finding a table's files in a folder or a zip, and opening them."""

import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from isal import igzip
from isal.igzip_lib import IsalError

from ehrpipe.errors import DataError, UsageError
from ehrpipe.store.folder import MARKER

MAX_EXPANSION = 300  # real tables inflate 5 to 40 times
EXPANSION_FLOOR_BYTES = 64 * 2**20

_GZIP_MARK = b"\x1f\x8b"
_SAMPLE_BYTES = 2**16
_SUFFIXES = re.compile(r"(\s*\.(csv|tsv|tab|txt|psv|parquet|pq|gz|zip))+$")
_DAMAGE: tuple[Any, ...] = (EOFError, zlib.error, IsalError, gzip.BadGzipFile, zipfile.BadZipFile)


@dataclass(frozen=True)
class SourceFile:
    name: str  # relative to the data folder, with zips as folders
    path: Path
    members: tuple[str, ...]  # the way down through zips
    size: int

    @property
    def is_parquet(self) -> bool:
        return self.name.strip().lower().endswith((".parquet", ".pq"))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, unpacked."""
        with self._outside_zips() as stream:
            is_gzip = stream.read(2) == _GZIP_MARK
            stream.seek(0)
            if is_gzip:
                with igzip.IGzipFile(fileobj=stream) as unpacked:  # type: ignore[no-untyped-call]
                    yield cast(IO[bytes], unpacked)
            else:
                yield stream

    def unpacked_size(self) -> int:
        """Of a gzip, judged by its start: the size in its trailer wraps at 4 GiB."""
        with self._outside_zips() as stream:
            start = stream.read(_SAMPLE_BYTES)
            if not start.startswith(_GZIP_MARK):
                return self.size
            inflater = zlib.decompressobj(wbits=31)
            text = inflater.decompress(start, MAX_EXPANSION * _SAMPLE_BYTES)
        return self.size * len(text) // (len(start) - len(inflater.unused_data))

    @contextmanager
    def _outside_zips(self) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as stack:
                stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
                for member in self.members:
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    stream = stack.enter_context(self._open_member(archive, member))
                if not self.members and self.name.lower().endswith(".zip"):
                    raise zipfile.BadZipFile  # a sound zip is listed by its members
                yield stream
        except _DAMAGE:
            raise DataError(
                f"{self.name}: the compressed file is truncated or damaged. Copy it again."
            ) from None

    def _open_member(self, archive: zipfile.ZipFile, member: str) -> IO[bytes]:
        entry = archive.getinfo(member)
        refuse_expansion(self.name, entry.file_size, entry.compress_size)
        try:
            return archive.open(entry)
        except (RuntimeError, NotImplementedError):
            raise DataError(
                f"{self.name}: the zip is encrypted or packed by an unsupported method. "
                "Unpack it first."
            ) from None


def refuse_expansion(name: str, unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > max(EXPANSION_FLOOR_BYTES, MAX_EXPANSION * packed_bytes):
        raise DataError(
            f"{name}: expands past the limit of {MAX_EXPANSION} times its size. "
            "If it is a real table, unpack it first."
        )


def stamp(path: Path) -> tuple[int, ...]:
    """Differs once the file has been written to or replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _is_table(name: str) -> bool:
    hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in name.split("/"))
    return not hidden and bool(_SUFFIXES.search(name.strip().lower()))


def list_files(data: Path) -> list[SourceFile]:
    if data.is_file() and zipfile.is_zipfile(data):
        return list(_zip_members(SourceFile("", data, (), data.stat().st_size)))
    if not data.is_dir():
        problem = "is not a folder or a readable zip" if data.exists() else "does not exist"
        raise UsageError(f"{data} {problem}. Give the folder or zip that holds the tables.")
    files: list[SourceFile] = []
    seen: set[str] = set()
    for folder, subfolders, names in os.walk(data, followlinks=True):
        is_output = MARKER in names and Path(folder) != data
        if is_output or os.path.realpath(folder) in seen:
            subfolders.clear()
            continue
        seen.add(os.path.realpath(folder))
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names) if _is_table(name)):
            size = path.stat().st_size if path.exists() else 0
            file = SourceFile(path.relative_to(data).as_posix(), path, (), size)
            is_zip = path.suffix.lower() == ".zip" and zipfile.is_zipfile(path)
            files.extend(_zip_members(file) if is_zip else [file])
    return files


def _zip_members(file: SourceFile) -> Iterator[SourceFile]:
    with ExitStack() as stack:
        stream = stack.enter_context(file.open() if file.members else file.path.open("rb"))
        try:
            entries = zipfile.ZipFile(stream).infolist()
        except zipfile.BadZipFile:
            raise DataError(f"{file.name or file.path}: a damaged zip. Copy it again.") from None
    for entry in sorted(entries, key=lambda entry: entry.filename):
        name = f"{file.name}/{entry.filename}".lstrip("/").replace("\\", "/")
        if entry.is_dir() or not _is_table(name):
            continue
        members = (*file.members, entry.filename)
        member = SourceFile(name, file.path, members, entry.file_size)
        nested = name.lower().endswith(".zip") and len(members) == 1
        yield from _zip_members(member) if nested else [member]


def table_key(name: str) -> str:
    """A path without case, stray spaces, or the endings that say how it was saved."""
    parts = name.lower().replace("\\", "/").split("/")
    return "/".join(_SUFFIXES.sub("", part.strip()).strip() for part in parts if part != ".")


def match_files(
    files: Sequence[SourceFile], pattern: str, place: str, *, strict: bool = True
) -> list[SourceFile]:
    """The files that a name, a folder of parts or a glob stands for, as near the top as found."""
    wanted = re.escape(table_key(pattern))
    wanted = wanted.replace(r"\*\*/", "(?:[^/]+/)*").replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
    is_glob = "*" in pattern or "?" in pattern
    if is_glob and pattern.lower().endswith(".parquet"):
        files = [file for file in files if file.is_parquet]
    for tail in ("", "/.+"):
        expression = re.compile(f"((?:[^/]+/)*?){wanted}{tail}")
        hits = [(hit[1], f) for f in files if (hit := expression.fullmatch(table_key(f.name)))]
        if hits:
            break
    top = min((root.count("/") for root, _ in hits), default=0)
    hits = [(root, file) for root, file in hits if root.count("/") == top]
    found = [file for _, file in hits]
    copies = len({table_key(file.name) for file in found}) < len(found)
    if strict and (copies or (not is_glob and len({root for root, _ in hits}) > 1)):
        exact = [file for file in found if file.name.lower() == pattern.lower()]
        if len(exact) == 1:
            return exact
        raise UsageError(
            f'{place}: "{pattern}" could mean {" or ".join(file.name for file in found[:4])}. '
            "Remove the copy, or name one file in full."
        )
    return found
