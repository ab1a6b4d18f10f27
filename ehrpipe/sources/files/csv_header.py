"""Where a text file's header is, and what separates its cells."""

import csv
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from ehrpipe.errors import DataError
from ehrpipe.sources.files.compression import PackedFile
from ehrpipe.sources.files.decoding import FIRST_BLOCK_BYTES, MAX_LINE_BYTES, line_blocks
from ehrpipe.sources.files.title_rows import refuse_rows_above_header
from ehrpipe.sources.parts import MAX_COLUMNS, Header, column_key

MAX_TITLE_LINES = 50
_LINES_BELOW = 20  # of data, with which the lines above the header are compared
_DELIMITERS = ",;\t|"

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


def _cells(line: str, delimiter: str) -> tuple[str, ...]:
    cells = csv.reader([line.replace("\r", "")], delimiter=delimiter, skipinitialspace=True)
    return tuple(cell.strip() for cell in next(cells, []))


def read_header(file: PackedFile, columns: Collection[str], encoding: str | None) -> Header:
    """The line that names most of the wanted columns, or else the first of the fullest."""
    blocks = line_blocks(file, encoding)
    block = next(blocks, b"")
    if b"\0" in block[:1000] and re.search(rb"[\x01-\x08]", block[:1000]):
        raise DataError(f"{file.name}: not a text table. Export it as CSV or Parquet.")
    if not block.strip() and not any(later.strip() for later in blocks):
        return Header(())
    lines = block.decode().split("\n", MAX_TITLE_LINES + _LINES_BELOW)[:-1]
    (number, delimiter), is_named = _best_line(lines, {column_key(name) for name in columns})
    if not delimiter:
        raise DataError(
            f"{file.name}: no header within the limit of {MAX_TITLE_LINES} lines. "
            "Remove the empty rows at its top."
        )
    names = _cells(lines[number - 1], delimiter)
    if is_named and number > 1:
        refuse_rows_above_header(file.name, [_cells(line, delimiter) for line in lines], number)
    is_whole = len(block) < FIRST_BLOCK_BYTES // 2 and next(blocks, None) is None
    rows = (len(block) if is_whole else file.unpacked_size()) * block.count(b"\n") // len(block)
    return Header(names, rows, number, delimiter, encoding)


def _best_line(lines: Sequence[str], wanted: set[str]) -> tuple[tuple[int, str], bool]:
    """Its number and delimiter, and whether it names a wanted column."""
    patterns = [name for name in wanted if "*" in name]
    # A line in which no wanted name occurs cannot beat one that has some, and is not parsed.
    words = [word for name in wanted for word in re.findall(r"\w+", name)[:1] or [""]]
    best, best_score = (0, ""), (0, 0)
    for number, line in enumerate(lines[:MAX_TITLE_LINES], start=1):
        folded = line.casefold()
        if best_score[0] and not any(word in folded for word in words):
            continue
        for delimiter in _DELIMITERS:
            keys = {column_key(name) for name in _cells(line, delimiter)[: MAX_COLUMNS + 1]} - {""}
            found = len(keys & wanted) + sum(fnmatchcase(k, p) for k in keys for p in patterns)
            if (found, len(keys)) > best_score:
                best, best_score = (number, delimiter), (found, len(keys))
    return best, bool(best_score[0])
