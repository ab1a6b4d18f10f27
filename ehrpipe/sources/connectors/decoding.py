"""A text file as UTF-8 blocks of whole lines, however it was encoded."""

import codecs
from collections.abc import Iterator
from typing import IO

from ehrpipe.errors import DataError
from ehrpipe.sources.connectors.packing import PackedFile, refuse_expansion

FIRST_BLOCK_BYTES = 2**18
BLOCK_BYTES = 2**22
MAX_LINE_BYTES = 2**23


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("ehrpipe.cp1252", _as_windows_1252)


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[:4].count(0) == 2:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return None


def _chunks(file: PackedFile, stream: IO[bytes]) -> Iterator[bytes]:
    chunk = stream.read(FIRST_BLOCK_BYTES)
    encoding = _wide_encoding(chunk)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
    total = 0
    while chunk:
        total += len(chunk)
        refuse_expansion(file.name, total, file.size)
        yield decoder.decode(chunk).encode() if decoder else chunk
        chunk = stream.read(BLOCK_BYTES)


def _as_utf8(block: bytes) -> bytes:
    if block.isascii():
        return block
    text = block.decode("utf-8", "ehrpipe.cp1252")
    return text.replace("\ufeff", "").replace("\u00a0", " ").encode()


def line_blocks(file: PackedFile) -> Iterator[bytes]:
    """Every block ends in a line feed."""
    with file.open() as stream:
        rest = b""
        carriage_returns_only = None
        for chunk in _chunks(file, stream):
            if carriage_returns_only is None:
                # By the majority, since a quoted cell may hold a line feed all the same.
                lone_returns = chunk.count(b"\r") - chunk.count(b"\r\n")
                carriage_returns_only = lone_returns > chunk.count(b"\n")
            if carriage_returns_only:
                chunk = chunk.replace(b"\r", b"\n")
            end = chunk.rfind(b"\n") + 1
            if len(rest) + (chunk.find(b"\n") if end else len(chunk)) > MAX_LINE_BYTES:
                raise DataError(
                    f"{file.name}: a line is longer than the limit of {MAX_LINE_BYTES:,} bytes. "
                    "Check that this is a table, and export it without its long text columns."
                )
            if end:
                yield _as_utf8(b"".join((rest, memoryview(chunk)[:end])))
                rest = b""
            rest += chunk[end:]
        if rest := rest.rstrip(b"\x1a"):  # the end-of-file mark of old Windows programs
            yield _as_utf8(rest + b"\n")
