"""A text file as blocks of whole lines, in UTF-8 as far as its encoding is known.

Bytes of an encoding that nobody stated are passed on as they are. They matter only if they stand in
a mapped column, and `decoded` deals with those.
"""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import IO

import polars as pl

from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.connectors.packing import PackedFile, refuse_expansion
from ehrpipe.sources.connectors.parts import tidied

FIRST_BLOCK_BYTES = 2**18
BLOCK_BYTES = 2**22  # a block is gone through several times, so it should fit the CPU's cache
MAX_LINE_BYTES = 2**23

_NO_BREAK_SPACE = "\u00a0".encode()
_HOLE = bytes(512)  # what a failed disk or download leaves where rows were


def is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False


def wrong_encoding(name: str, stated: str) -> UsageError:
    return UsageError(f"{name}: its encoding is not {stated}. Correct source.encoding.")


def _chunks(file: PackedFile, stream: IO[bytes], stated: str | None) -> Iterator[bytes]:
    chunk = stream.read(FIRST_BLOCK_BYTES)
    # The standard library knows byte-order marks, and UTF-16 and UTF-32 by their zero bytes.
    encoding: str = json.detect_encoding(chunk)
    # A source's other files may be UTF-8 all the same. Text in a code page is next to never that.
    lines = chunk[: chunk.rfind(b"\n") + 1]
    if stated and encoding == "utf-8" and (lines.isascii() or not is_utf8(lines)):
        encoding = stated
    is_ours = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    decoder = codecs.getincrementaldecoder(encoding)()
    total = 0
    try:
        while chunk:
            total += len(chunk)
            refuse_expansion(file.name, total, file.size)
            yield chunk if is_ours else decoder.decode(chunk).encode()
            chunk = stream.read(BLOCK_BYTES)
        decoder.decode(b"", final=True)
    except UnicodeError:
        if encoding == stated:
            raise wrong_encoding(file.name, encoding) from None
        raise DataError(
            f"{file.name}: not a text table, or its encoding ({encoding}) is damaged. "
            "Export it as UTF-8."
        ) from None


def _plain(file: PackedFile, block: bytes) -> bytes:
    if b"\0" in block and _HOLE in block:
        raise DataError(
            f"{file.name}: not a text table, or a stretch of it is lost and filled with zero "
            "bytes. Export or copy it again, as CSV or Parquet."
        )
    if block.isascii():
        return block
    return block.replace(codecs.BOM_UTF8, b"").replace(_NO_BREAK_SPACE, b" ")


def line_blocks(file: PackedFile, encoding: str | None = None) -> Iterator[bytes]:
    """Every block ends in a line feed."""
    with file.open() as stream:
        rest = b""
        carriage_returns_only = None
        for chunk in _chunks(file, stream, encoding):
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


def decoded(
    cells: pl.DataFrame, file: str, missing_values: Sequence[str], errors: str = "strict"
) -> pl.DataFrame:
    """Columns that a text file gave as bytes, since they are not UTF-8, read as Windows-1252."""

    def decode(cell: bytes) -> str:
        try:
            return cell.decode()  # a table may have been joined from two exports
        except UnicodeDecodeError:
            return cell.decode("cp1252", errors).replace("\u00a0", " ")

    for key in (key for key, dtype in cells.schema.items() if dtype == pl.Binary):
        try:
            texts = {cell: decode(cell) for cell in cells[key].drop_nulls().unique()}
        except UnicodeDecodeError:
            raise UsageError(
                f'{file}, column "{key}": its encoding is neither UTF-8 nor Windows-1252. Set '
                "source.encoding, for example to cp1250, cp1251 or shift_jis, or export as UTF-8."
            ) from None
        column = cells[key].replace_strict(texts, return_dtype=pl.String)
        cells = cells.with_columns(tidied(column.to_frame(), missing_values))
    return cells
