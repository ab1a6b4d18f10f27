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
import pyarrow.parquet as pq

from ehrpipe.errors import DataError
from ehrpipe.sources.decoding import line_blocks
from ehrpipe.sources.files import SourceFile
from ehrpipe.sources.header import Header, column_key, damaged_parquet
from ehrpipe.threads import one_ahead

# Column keys are lower case, so these two cannot collide with a file's own.
LINE = "LINE"
MALFORMED = "MALFORMED"

MAX_LINES_IN_A_ROW = 10_000
_ROWS_AT_ONCE = 250_000


def read_cells(
    file: SourceFile, header: Header, keys: Sequence[str], missing_values: Sequence[str]
) -> Iterator[pl.DataFrame]:
    """Cells are text without surrounding spaces, or null. Parquet keeps its times and floats.

    A malformed row's cells are what stood at each position: a hint, never data.
    """
    positions = {key: [column_key(name) for name in header.names].index(key) for key in keys}
    absent = ["", *missing_values]
    if file.is_parquet:
        return (_tidied(block, absent) for block in _parquet_blocks(file, header, positions))
    return _text_blocks(file, header, positions, absent)


def _tidied(block: pl.DataFrame, absent: list[str]) -> pl.DataFrame:
    texts = [pl.col(name) for name, kind in block.schema.items() if kind == pl.String]
    return block.with_columns(cell.str.strip_chars() for cell in texts).with_columns(
        pl.when(~cell.is_in(absent)).then(cell) for cell in texts
    )


def _numbered(block: pl.DataFrame, first_line: int) -> pl.DataFrame:
    return block.with_row_index(LINE, first_line).with_columns(pl.lit(False).alias(MALFORMED))


def _parquet_blocks(
    file: SourceFile, header: Header, positions: dict[str, int]
) -> Iterator[pl.DataFrame]:
    names = {header.names[position]: key for key, position in positions.items()}
    row = 1
    with file.open() as stream:
        try:
            # Spark's INT96 times would overflow as nanoseconds.
            parquet = pq.ParquetFile(stream, coerce_int96_timestamp_unit="us")
            for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=list(names)):
                block = pl.DataFrame(batch).rename(names)
                yield _numbered(pl.DataFrame([_plain(file, column) for column in block]), row)
                row += len(block)
        except (pa.ArrowException, OSError):
            raise damaged_parquet(file) from None


def _plain(file: SourceFile, column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        raise DataError(f'{file.name}: column "{column.name}" is nested. Flatten it first.')
    if column.dtype.is_decimal():
        # Databases export whole numbers as DECIMAL(38, 10).
        return column.cast(pl.String).str.replace(r"(\.\d*?)0*$", "$1").str.strip_suffix(".")
    if column.dtype == pl.Binary:
        try:
            return column.cast(pl.String)
        except pl.exceptions.PolarsError:
            return column.bin.encode("hex")
    keeps_type = column.dtype.is_float() or column.dtype in (pl.Date, pl.Datetime)
    return column if keeps_type else column.cast(pl.String)


def _text_blocks(
    file: SourceFile, header: Header, positions: dict[str, int], absent: list[str]
) -> Iterator[pl.DataFrame]:
    line, unfinished = 1, b""
    sound: list[pa.Table] = []  # the lines just before `line`, kept until they are worth a frame

    def waiting() -> Iterator[pl.DataFrame]:
        if sound:
            rows = pl.DataFrame(pa.concat_tables(sound).combine_chunks())
            sound.clear()
            yield _numbered(rows, line - len(rows))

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
            yield _tidied(rows, absent)
            line += lines - unfinished.count(b"\n")
        else:
            sound.append(table)
            line, unfinished = line + lines, b""
            if sum(map(len, sound)) >= _ROWS_AT_ONCE:
                yield from waiting()
    yield from waiting()
    if unfinished:
        rows, _ = _parse_carefully(unfinished, line, header, positions, is_last=True)
        yield _tidied(rows, absent)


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
        table = _tidied(rows, absent).to_arrow()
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
