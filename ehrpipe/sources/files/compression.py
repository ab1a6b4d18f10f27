"""A file's bytes, wherever it is stored and however it is packed."""

import bz2
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import pyarrow as pa
from isal import igzip
from isal.igzip_lib import IsalError

from ehrpipe.errors import DataError
from ehrpipe.store.entries import file_digest

MAX_EXPANSION = 300  # real tables inflate 5 to 40 times
EXPANSION_FLOOR_BYTES = 64 * 2**20

_GZIP_MARK = b"\x1f\x8b"
# By a file's first bytes, since its ending may be anything.
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    _GZIP_MARK: igzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": lambda stream: io.BufferedReader(
        pa.CompressedInputStream(stream, "zstd")
    ),
}
_USUAL_EXPANSION = 6
_SAMPLE_BYTES = 2**16
_DAMAGE: tuple[Any, ...] = (EOFError, zlib.error, IsalError, lzma.LZMAError, zipfile.BadZipFile)


class Blob(Protocol):
    """Bytes on a disk or in an object store. `fingerprint` and `stamp` are those of a `Part`."""

    def open(self) -> AbstractContextManager[IO[bytes]]:
        """A stream that can seek."""

    def fingerprint(self) -> str: ...

    def stamp(self) -> str: ...


@dataclass(frozen=True)
class LocalBlob:
    path: Path

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    def fingerprint(self) -> str:
        """Of the bytes, and on every run: a date of change proves nothing."""
        return file_digest(self.path)

    def stamp(self) -> str:
        if not self.path.exists():
            return f"{self.path} is gone"
        now = self.path.stat()
        return f"{self.path} {now.st_size} {now.st_mtime_ns} {now.st_ctime_ns} {now.st_ino}"


@dataclass(frozen=True)
class PackedFile:
    name: str  # relative to the data folder, with zips as folders
    blob: Blob
    members: tuple[str, ...]  # the way down through zips
    size: int

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, unpacked."""
        with self._outside_zips() as stream:
            if (unpack := _unpacker(stream)) is None:
                yield stream
                return
            try:
                with unpack(stream) as unpacked:
                    yield unpacked
            except OSError as error:
                if error.errno:  # the disk's fault, and not the file's
                    raise
                raise EOFError from None

    def is_compressed(self) -> bool:
        with self._outside_zips() as stream:
            return _unpacker(stream) is not None

    def unpacked_size(self) -> int:
        """Roughly. A gzip is judged by its start: the size in its trailer wraps at 4 GiB."""
        with self._outside_zips() as stream:
            if _unpacker(stream) is None:
                return self.size
            start = stream.read(_SAMPLE_BYTES)
            if not start.startswith(_GZIP_MARK):
                return self.size * _USUAL_EXPANSION
            inflater = zlib.decompressobj(wbits=31)
            text = inflater.decompress(start, MAX_EXPANSION * _SAMPLE_BYTES)
        return self.size * len(text) // (len(start) - len(inflater.unused_data))

    @contextmanager
    def _outside_zips(self) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as stack:
                stream: IO[bytes] = stack.enter_context(self.blob.open())
                for member in self.members:
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    stream = stack.enter_context(self._open_member(archive, member))
                yield stream
        except (FileNotFoundError, PermissionError) as error:
            raise DataError(f"{self.name}: {error.strerror}. Deliver a readable file.") from None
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
        except (OSError, UnicodeError):  # its directory points outside the file, or at noise
            raise zipfile.BadZipFile from None


def _unpacker(stream: IO[bytes]) -> Callable[[IO[bytes]], Any] | None:
    start = stream.read(8)
    stream.seek(0)
    return next((unpack for mark, unpack in _UNPACKERS.items() if re.match(mark, start)), None)


def refuse_expansion(name: str, unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > max(EXPANSION_FLOOR_BYTES, MAX_EXPANSION * packed_bytes):
        raise DataError(
            f"{name}: expands past the limit of {MAX_EXPANSION} times its size. "
            "If it is a real table, unpack it first."
        )
