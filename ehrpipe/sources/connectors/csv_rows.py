"""A file's cells, in blocks, each row with the line on which it starts.

Blocks with one sound row a line go through Arrow's parser. Any other block is read record by
record, since both Arrow and Polars lose or mend broken rows without saying where.
"""

import csv
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv as arrow_csv

from ehrpipe.sources.connectors.decoding import line_blocks
from ehrpipe.sources.connectors.packing import PackedFile
from ehrpipe.sources.connectors.parts import (
    LINE,
    MALFORMED,
    ROWS_PER_BLOCK,
    Header,
    numbered,
    tidied,
)
from ehrpipe.threads import one_ahead

MAX_LINES_IN_A_ROW = 10_000


def read_cells(
    file: PackedFile, header: Header, keys: Sequence[str], missing_values: Sequence[str]
) -> Iterator[pl.DataFrame]:
    positions, absent = header.positions(keys), ["", *missing_values]
    line, unfinished = 1, b""
    sound: list[pa.Table] = []  # the lines just before `line`, kept until they are worth a frame

    def waiting() -> Iterator[pl.DataFrame]:
        if sound:
            rows = pl.DataFrame(pa.concat_tables(sound).combine_chunks())
            sound.clear()
            yield numbered(rows, line - len(rows))

    for block in one_ahead(line_blocks(file)):
        while line <= header.line and block:
            block = block[block.index(b"\n") + 1 :]
            line += 1
        block = unfinished + block
        lines = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        table = _parse_sound(block, lines, header, positions, absent)
        if table is None:
            yield from waiting()
            rows, unfinished = _parse_carefully(block, line, header, positions, is_last=False)
            yield tidied(rows, absent)
            line += lines - unfinished.count(b"\n")
        else:
            sound.append(table)
            line, unfinished = line + lines, b""
            if sum(map(len, sound)) >= ROWS_PER_BLOCK:
                yield from waiting()
    yield from waiting()
    if unfinished:
        rows, _ = _parse_carefully(unfinished, line, header, positions, is_last=True)
        yield tidied(rows, absent)


def _parse_sound(
    block: bytes, lines: int, header: Header, positions: dict[str, int], absent: list[str]
) -> pa.Table | None:
    last_line = block[block.rfind(b"\n", 0, -1) + 1 :]
    if not block or _ends_inside_quotes(last_line.decode(), header.delimiter):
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
    if table.num_rows != lines:
        return None
    if any(_may_be_padded(chunk) for column in table.columns for chunk in column.chunks):
        rows = pl.DataFrame(table)
        if any(column.str.starts_with(' "').any() for column in rows):
            return None  # quoted after a space, which Arrow takes for text
        table = tidied(rows, absent).to_arrow()
    return None if _has_empty_row(table) else table


def _has_empty_row(table: pa.Table) -> bool:
    """It may be a blank line, which is no row."""
    if not all(column.null_count for column in table.columns):
        return False
    return bool(pl.DataFrame(table).select(pl.all_horizontal(pl.all().is_null()).any()).item())


def _may_be_padded(cells: pa.LargeStringArray) -> bool:
    """Whether a cell starts or ends with anything but a visible ASCII character."""
    _, offset_buffer, text_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(cells) + 1)
    if not offsets[-1]:
        return False
    text = np.frombuffer(text_buffer, np.int8, offsets[-1])  # beyond ASCII is negative
    return bool(min(text.take(offsets - side, mode="clip").min() for side in (0, 1)) <= ord(" "))


def _loose_cells(line: str, delimiter: str) -> list[str]:
    text = line.replace("\r", "")
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])


def _ends_inside_quotes(line: str, delimiter: str) -> bool:
    return '"' in line and _loose_cells(line, delimiter)[-1].endswith("\n")


def _quoted_record(lines: list[str], start: int, delimiter: str) -> tuple[list[str] | None, int]:
    """The record that opens a quote on this line, and how many lines were looked at."""
    span = (lines[i] for i in range(start, min(len(lines), start + MAX_LINES_IN_A_ROW)))
    reader = csv.reader(span, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return None, reader.line_num


def _parse_carefully(
    block: bytes, first_line: int, header: Header, positions: dict[str, int], *, is_last: bool
) -> tuple[pl.DataFrame, bytes]:
    """The block's rows, and any lines at its end that wait for a closing quote."""
    lines = [f"{line}\n" for line in block.decode().replace("\r\n", "\n").split("\n")[:-1]]
    delimiter, width = header.delimiter, len(header.names)
    records: list[list[str]] = []
    starts: list[int] = []
    malformed: list[bool] = []
    index = 0
    while index < len(lines):
        line, used, unclosed = lines[index], 1, False
        quoted = '"' in line
        cells = _loose_cells(line, delimiter) if quoted else line[:-1].split(delimiter)
        if quoted and cells[-1].endswith("\n"):
            record, seen = _quoted_record(lines, index, delimiter)
            if record is None and index + seen == len(lines) and not is_last:
                break
            if record is not None and len(record) == width:
                cells, used = record, seen
            else:
                unclosed = True  # it costs its own line, and not the rows that follow
        if cells[0].strip() or "".join(cells).strip() or unclosed:
            malformed.append(unclosed or len(cells) != width)
            records.append(cells if len(cells) >= width else cells + [""] * (width - len(cells)))
            starts.append(first_line + index)
        index += used
    columns = [
        pl.Series(key, [record[position] for record in records], pl.String)
        for key, position in positions.items()
    ]
    columns = [pl.Series(LINE, starts, pl.UInt32), *columns]
    columns.append(pl.Series(MALFORMED, malformed, pl.Boolean))
    return pl.DataFrame(columns), "".join(lines[index:]).encode()
