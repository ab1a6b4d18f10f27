"""Where a text file's header is, and what separates its cells."""

import csv
from collections.abc import Collection
from fnmatch import fnmatchcase

from ehrpipe.errors import DataError
from ehrpipe.sources.connectors.decoding import MAX_LINE_BYTES, line_blocks
from ehrpipe.sources.connectors.packing import PackedFile
from ehrpipe.sources.connectors.parts import MAX_COLUMNS, Header, column_key

MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


def read_header(file: PackedFile, columns: Collection[str]) -> Header:
    """The line that names most of the wanted columns, or else the first of the fullest."""
    wanted = {column_key(name) for name in columns}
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
                best, best_score = Header(names, rows, number, delimiter), score
    if not best.names:
        raise DataError(f"{file.name}: the file is empty. Export the table again.")
    return best
