"""A text file as blocks of whole lines in UTF-8. A file has one encoding.

Bytes that do not fit it become `UNDECODABLE`, which is refused wherever a mapping reads it.
"""

import codecs
import json
import re
from collections.abc import Iterator
from functools import lru_cache

import polars as pl

from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.files.compression import PackedFile, refuse_expansion
from ehrpipe.sources.parts import Header, Part

FIRST_BLOCK_BYTES = 2**18
BLOCK_BYTES = 2**22  # a block is gone through several times, so it should fit the CPU's cache
MAX_LINE_BYTES = 2**23

UNDECODABLE = "\uffff"  # not a character, whereas an export may well hold U+FFFD
codecs.register_error("undecodable", lambda error: (UNDECODABLE, getattr(error, "end", 0)))

_ASCII = bytes(range(128))
_MOST_CHAOS = 0.5  # by the library's own limit, French and Finnish words would not be text
_NO_BREAK_SPACE = "\u00a0".encode()
_HOLE = bytes(512)  # what a failed disk or download leaves where rows were
_NUL_PADDING = re.compile(rb'\0+(?=[,;\t|" \r\n])')


def _is_utf8(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() == text


def _encoding(lines: bytes, stated: str | None) -> str:
    """By a file's first lines that are not ASCII, wherever they stand.

    Whatever is stated, some of a source's files may be UTF-8. A code page is next to never that.
    """
    sample = {line.translate(None, _ASCII): line for line in lines.splitlines()}
    sample.pop(b"", None)
    if sum(map(_is_utf8, sample.values())) >= len(sample) * (1 if stated else 0.5):
        return "utf-8"
    if stated:
        return stated
    import charset_normalizer

    found = charset_normalizer.from_bytes(
        b"\n".join(sample.values()), threshold=_MOST_CHAOS, cp_isolation=["cp1252"]
    ).best()
    return found.encoding if found else "utf-8"


def _chunks(file: PackedFile, stated: str | None) -> Iterator[tuple[bytes, str | None]]:
    """Each in UTF-8, with the file's encoding from the chunk on that shows it."""
    with file.open() as stream:
        chunk, total = stream.read(FIRST_BLOCK_BYTES), 0
        # The standard library knows byte-order marks, and UTF-16 and UTF-32 by their zero bytes.
        marked = json.detect_encoding(chunk)
        encoding: str | None = None if marked == "utf-8" else marked
        errors = "undecodable" if marked.startswith("utf-8") else "strict"
        decoder = codecs.getincrementaldecoder(encoding or stated or marked)(errors)
        try:
            while chunk:
                if not encoding and not chunk.isascii():
                    chunk += stream.readline(MAX_LINE_BYTES)
                    encoding = _encoding(chunk, stated)
                    decoder = codecs.getincrementaldecoder(encoding)(errors)
                total += len(chunk)
                refuse_expansion(file.name, total, file.size)
                yield decoder.decode(chunk).encode() if encoding or stated else chunk, encoding
                chunk = stream.read(BLOCK_BYTES)
            yield decoder.decode(b"", final=True).encode(), encoding
        except UnicodeError:
            raise DataError(
                f"{file.name}: not a text table in the encoding {encoding or stated}, or a damaged "
                "one. Export it as UTF-8, or correct source.encoding."
            ) from None


@lru_cache(maxsize=64)
def _encoding_of(file: PackedFile, stated: str | None, stamp: str) -> str:
    return next((encoding for _, encoding in _chunks(file, stated) if encoding), "utf-8")


def _was_utf8(text: str, encoding: str) -> bool:
    """Of Latin letters only, since a word in another script can be valid UTF-8 by chance."""
    meant = text.encode(encoding, "replace").decode(errors="replace")
    return len(meant) < len(text) and max(meant) < "\u0180"


def check_encoding(cells: pl.DataFrame, file: Part, header: Header) -> list[str]:
    """Refuses cells in another encoding than their file's. Gives the columns that assume one."""
    assumed: list[str] = []
    if not (header.delimiter and isinstance(file, PackedFile)):
        return assumed
    for column in cells.select(pl.col(pl.String)):
        texts = column.filter(column.str.len_bytes() > column.str.len_chars())
        if texts.is_empty():
            continue
        encoding = _encoding_of(file, header.encoding, file.stamp())
        is_wrong = texts.str.contains(UNDECODABLE, literal=True).any()
        if not codecs.lookup(encoding).name.startswith("utf"):
            is_wrong |= any(_was_utf8(text, encoding) for text in texts.unique())
            if not header.encoding:
                assumed.append(column.name)
        if is_wrong and header.encoding:
            raise UsageError(
                f"{file.name}: its encoding is not {header.encoding} throughout. Correct "
                "source.encoding, or export the whole file as UTF-8."
            )
        if is_wrong:
            raise UsageError(
                f'{file.name}, column "{column.name}": its encoding is neither UTF-8 nor '
                "Windows-1252 throughout. Set source.encoding, for example to cp1250, cp1251 or "
                "shift_jis, or export the whole file as UTF-8."
            )
    return assumed


def _plain(file: PackedFile, block: bytes) -> bytes:
    if b"\0" in block:
        if _HOLE in block:
            raise DataError(
                f"{file.name}: not a text table, or a stretch of it is lost and filled with zero "
                "bytes. Export or copy it again, as CSV or Parquet."
            )
        block = _NUL_PADDING.sub(b"", block)
    if block.isascii():
        return block
    return block.replace(codecs.BOM_UTF8, b"").replace(_NO_BREAK_SPACE, b" ")


def line_blocks(file: PackedFile, encoding: str | None = None) -> Iterator[bytes]:
    """Every block ends in a line feed."""
    rest = b""
    carriage_returns_only = None
    for chunk, _ in _chunks(file, encoding):
        if carriage_returns_only is None:
            # By the majority, since a quoted cell may hold a line feed all the same.
            carriage_returns_only = b"\r" in chunk and (
                chunk.count(b"\r") - chunk.count(b"\r\n") > chunk.count(b"\n")
            )
        if carriage_returns_only:
            chunk = chunk.replace(b"\r", b"\n")
        end = chunk.rfind(b"\n") + 1
        if len(rest) + (chunk.find(b"\n") if end else len(chunk)) > MAX_LINE_BYTES:
            raise DataError(
                f"{file.name}: a line is longer than the limit of {MAX_LINE_BYTES:,} bytes. "
                "Check that this is a table, and export it without its long text columns."
            )
        if end:
            yield _plain(file, b"".join((rest, memoryview(chunk)[:end])))
            rest = b""
        rest += chunk[end:]
    if rest := rest.rstrip(b"\x1a"):  # the end-of-file mark of old Windows programs
        yield _plain(file, rest + b"\n")
