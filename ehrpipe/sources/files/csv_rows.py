"""A text file's header, and its cells in blocks, each row with the line on which it starts.

Blocks with one sound row a line go through Arrow's parser. Any other block is read record by
record (`csv_records.py`), since Arrow and Polars lose or mend broken rows without saying where.
"""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from ehrpipe.errors import DataError
from ehrpipe.indices import spans
from ehrpipe.sources.files.compression import PackedFile
from ehrpipe.sources.files.csv_records import ends_inside_quotes, loose_cells, parse_records
from ehrpipe.sources.files.decoding import FIRST_BLOCK_BYTES, MAX_LINE_BYTES, line_blocks
from ehrpipe.sources.parts import (
    LINE,
    MAX_COLUMNS,
    Header,
    column_key,
    numbered,
    refuse_rows_above_header,
    tidied,
)
from ehrpipe.threads import one_ahead

_MOST_BYTES_TOGETHER = 2**25
_LONE_RETURN = re.compile(rb"\r[^\r\n]")
MAX_TITLE_LINES = 50
_LINES_BELOW = 20  # of data, with which the lines above the header are compared
_DELIMITERS = ",;\t|"

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


def read_cells(
    file: PackedFile, header: Header, keys: Sequence[str], missing_values: Sequence[str]
) -> Iterator[pl.DataFrame]:
    positions, absent = header.positions(keys), ["", *missing_values]
    line, unfinished = header.line + 1, b""
    for more in one_ahead(_below_header(file, header)):
        block = unfinished + more  # a quoted cell may have begun in the last block
        rows = _parse_sound(block, header, positions, absent)
        if rows is None:
            rows, line, unfinished = parse_records(file.name, block, line, header, positions)
            yield tidied(rows, absent)
        else:
            yield numbered(rows, line)
            line, unfinished = line + len(rows), b""
    if unfinished:
        rows, _, _ = parse_records(file.name, unfinished, line, header, positions, is_last=True)
        yield tidied(rows, absent)


def _below_header(file: PackedFile, header: Header) -> Iterator[bytes]:
    above = header.line
    for block in line_blocks(file, header.encoding):
        while above and block:
            block, above = block[block.index(b"\n") + 1 :], above - 1
        if block:
            yield block


def read_together(
    files: Sequence[PackedFile], header: Header, keys: Sequence[str], missing_values: Sequence[str]
) -> tuple[pl.DataFrame, list[int]] | None:
    """Small files with one header as one block, and the number of rows that each gave.

    None unless every line is one sound row. The files must then be read one by one.
    """
    bodies, size = [], 0
    for file in files:
        *above, body = b"".join(line_blocks(file, header.encoding)).split(b"\n", header.line)
        bodies.append(body)
        size += len(body)
        if size > _MOST_BYTES_TOGETHER or len(above) < header.line:
            return None
    absent = ["", *missing_values]
    rows = _parse_sound(b"".join(bodies), header, header.positions(keys), absent) if size else None
    if rows is None:
        return None
    counts = [body.count(b"\n") for body in bodies]
    lines = spans(np.full(len(counts), header.line + 1), np.array(counts))
    return numbered(rows, 0).with_columns(pl.Series(LINE, lines, pl.UInt32)), counts


def _parse_sound(
    block: bytes, header: Header, positions: dict[str, int], absent: list[str]
) -> pl.DataFrame | None:
    if b'"' in block:
        last_line = block[block.rfind(b"\n", 0, -1) + 1 :].decode()
        # Arrow ends a row at a lone return, which could make up for rows that quotes merged.
        has_lone_return = b"\r" in block and _LONE_RETURN.search(block)
        if has_lone_return or ends_inside_quotes(last_line, header.delimiter):
            return None
    names = [str(position) for position in range(len(header.names))]
    wanted = [str(position) for position in positions.values()]
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(block),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block)),
            arrow_csv.ParseOptions(delimiter=header.delimiter),
            arrow_csv.ConvertOptions(
                include_columns=wanted,
                column_types=dict.fromkeys(wanted, pa.large_string()),
                check_utf8=False,
                strings_can_be_null=True,
                null_values=absent,
            ),
        ).rename_columns(list(positions))
    except pa.ArrowInvalid:
        return None
    if table.num_rows != np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")):
        return None
    rows = pl.DataFrame(table)
    if not all(pc.utf8_trim_whitespace(column).equals(column) for column in table.columns):
        if any(column.str.starts_with(' "').any() for column in rows):
            return None  # quoted after a space, which Arrow takes for text
        rows = tidied(rows, absent)
    return None if _has_empty_row(rows) else rows


def _has_empty_row(rows: pl.DataFrame) -> bool:
    """It may be a blank line, which is no row."""
    return bool(rows.select(pl.all_horizontal(pl.all().is_null()).any()).item())


def _cells(line: str, delimiter: str) -> tuple[str, ...]:
    return tuple(cell.strip() for cell in loose_cells(line, delimiter))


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
