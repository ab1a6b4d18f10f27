"""Where a file's header is, and what separates its cells."""

import csv
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.errors import DataError
from ehrpipe.sources.decoding import MAX_LINE_BYTES, line_blocks
from ehrpipe.sources.files import SourceFile

MAX_COLUMNS = 10_000
MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    rows: int = 0  # a rough estimate, from the size of a text file and of its first lines
    delimiter: str = ""
    line: int = 0


def column_key(name: str) -> str:
    """Column names match without regard to case or stray spaces."""
    return " ".join(name.removesuffix("?").split()).casefold()


def damaged_parquet(file: SourceFile) -> DataError:
    return DataError(f"{file.name}: the Parquet file is truncated or damaged. Copy it again.")


def read_header(file: SourceFile, wanted: Collection[str] = ()) -> Header:
    """The line that names most of the wanted columns, or else the first of the fullest."""
    if file.is_parquet:
        with file.open() as stream:
            try:
                parquet = pq.ParquetFile(stream)
                header = Header(tuple(parquet.schema_arrow.names), parquet.metadata.num_rows)
            except (pa.ArrowException, OSError):
                raise damaged_parquet(file) from None
    else:
        header = _text_header(file, {column_key(name) for name in wanted})
    if len(header.names) > MAX_COLUMNS:
        raise DataError(
            f"{file.name}: more than the limit of {MAX_COLUMNS:,} columns. Export fewer."
        )
    return header


def _text_header(file: SourceFile, wanted: set[str]) -> Header:
    block = next(line_blocks(file), b"")
    if b"\0" in block[:1000]:
        raise DataError(f"{file.name}: not a text table. Export it as CSV or Parquet.")
    lines = block.decode().split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]
    patterns = [name for name in wanted if "*" in name]
    rows = file.unpacked_size() * block.count(b"\n") // max(len(block), 1)
    best, best_score = Header(()), (0, 0)
    for number, line in enumerate(lines, start=1):
        for delimiter in _DELIMITERS:
            cells = csv.reader([line.replace("\r", "")], delimiter=delimiter, skipinitialspace=True)
            names = tuple(name.strip() for name in next(cells, []))
            keys = {column_key(name) for name in names[: MAX_COLUMNS + 1]} - {""}
            found = len(keys & wanted) + sum(fnmatchcase(k, p) for k in keys for p in patterns)
            score = (found, len(keys))
            if score > best_score:
                best, best_score = Header(names, rows, delimiter, number), score
    if not best.names:
        raise DataError(f"{file.name}: the file is empty. Export the table again.")
    return best
