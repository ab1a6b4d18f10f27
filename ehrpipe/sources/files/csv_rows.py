"""A text file's cells, in blocks, each row with the line on which it starts.

Blocks with one sound row a line go through Arrow's parser. Any other block is read record by
record (`csv_records.py`), since Arrow and Polars lose or mend broken rows without saying where.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv as arrow_csv

from ehrpipe.indices import spans
from ehrpipe.sources.files.compression import PackedFile
from ehrpipe.sources.files.csv_records import ends_inside_quotes, parse_records
from ehrpipe.sources.files.decoding import line_blocks
from ehrpipe.sources.parts import LINE, ROWS_PER_BLOCK, Header, numbered, tidied
from ehrpipe.threads import map_ahead

SMALL_FILE_BYTES = 2**18
_PARSERS = 2  # more would wait for the threads that unpack the file and type its cells
_MOST_BYTES_TOGETHER = 2**25
_LONE_RETURN = re.compile(rb"\r[^\r\n]")


def read_cells(
    file: PackedFile, header: Header, keys: Sequence[str], missing_values: Sequence[str]
) -> Iterator[pl.DataFrame]:
    positions, absent = header.positions(keys), ["", *missing_values]
    line, unfinished = header.line + 1, b""
    sound: list[pa.Table] = []  # the lines just before `line`, kept until they are worth a frame

    def waiting() -> Iterator[pl.DataFrame]:
        if sound:
            rows = pl.DataFrame(pa.concat_tables(sound).combine_chunks())
            sound.clear()
            yield numbered(rows, line - len(rows))

    def parse(block: bytes) -> tuple[bytes, pa.Table | None]:
        return block, _parse_sound(block, header, positions, absent)

    blocks, is_small = _below_header(file, header), file.size <= SMALL_FILE_BYTES
    for block, table in map(parse, blocks) if is_small else map_ahead(parse, blocks, _PARSERS):
        if unfinished:  # the block starts inside a quoted cell, which its parser could not know
            block, table = parse(unfinished + block)
        if table is None or (sound and table.schema != sound[0].schema):
            yield from waiting()
        if table is None:
            rows, line, unfinished = parse_records(file.name, block, line, header, positions)
            yield tidied(rows, absent)
        else:
            sound.append(table)
            line, unfinished = line + len(table), b""
            if sum(map(len, sound)) >= ROWS_PER_BLOCK:
                yield from waiting()
    yield from waiting()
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
    table = _parse_sound(b"".join(bodies), header, header.positions(keys), absent) if size else None
    if table is None:
        return None
    counts = [body.count(b"\n") for body in bodies]
    lines = spans(np.full(len(counts), header.line + 1), np.array(counts))
    rows = numbered(pl.DataFrame(table), 0).with_columns(pl.Series(LINE, lines, pl.UInt32))
    return rows, counts


def _parse_sound(
    block: bytes, header: Header, positions: dict[str, int], absent: list[str]
) -> pa.Table | None:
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
    if b' "' in block and any(column.str.starts_with(' "').any() for column in rows):
        return None  # quoted after a space, which Arrow takes for text
    table = tidied(rows, absent).to_arrow()
    return None if _has_empty_row(table) else table


def _has_empty_row(table: pa.Table) -> bool:
    """It may be a blank line, which is no row."""
    if not all(column.null_count for column in table.columns):
        return False
    return bool(pl.DataFrame(table).select(pl.all_horizontal(pl.all().is_null()).any()).item())
