"""Excel workbooks. Each sheet is a part, and is read as the CSV file that it would be saved as.

So a title above the header, empty rows and dates typed as text follow the same rules as there.
"""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from functools import lru_cache
from typing import IO, Any

from ehrpipe.errors import DataError, EhrpipeError
from ehrpipe.sources.connectors.drivers import needs_extra
from ehrpipe.sources.connectors.files import SourceFile
from ehrpipe.sources.connectors.packing import PackedFile, refuse_expansion
from ehrpipe.sources.connectors.parts import Header, Part, column_key
from ehrpipe.sources.connectors.sql import as_text

MAX_CELLS = 100_000_000  # of one sheet, the empty ones among them included


@dataclass(frozen=True)
class Sheet(SourceFile):
    title: str | None = None  # None stands for a workbook that cannot be opened

    def header(self, wanted: Collection[str] = (), encoding: str | None = None) -> Header:
        return super().header(wanted, "utf-8")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        yield io.BytesIO(self._text())

    def unpacked_size(self) -> int:
        return len(self._text())

    def _text(self) -> bytes:
        workbook = PackedFile(self.name, self.blob, self.members, self.size)
        return _as_csv(workbook, self.title, self.stamp())


def sheets(file: SourceFile) -> list[Sheet]:
    """Those that hold anything. A fault waits until a mapping needs the workbook."""
    try:
        with _opened(file) as workbook:
            titles = [sheet.title for sheet in workbook.worksheets if any(map(any, _rows(sheet)))]
    except EhrpipeError:
        return [Sheet(file.name, file.blob, file.members, file.size)]
    return [Sheet(f"{file.name}/{t}", file.blob, file.members, file.size, t) for t in titles]


def without_notes(parts: Sequence[Part], wanted: Collection[str]) -> list[Part]:
    """Leaves out a sheet that is narrower than the table's, and has none of its columns.

    One of full width may be rows that overflowed, so it stays, and is refused for lack of a header.
    """
    keys = set(map(column_key, wanted))
    names = {part: part.header(wanted).names for part in parts if isinstance(part, Sheet)}
    tables = [part for part in names if keys & set(map(column_key, names[part]))]
    width = min((sum(map(bool, names[part])) for part in tables), default=0)
    notes = {part for part in names.keys() - tables if sum(map(bool, names[part])) < width}
    return [part for part in parts if part not in notes]


@contextmanager
def _opened(file: PackedFile) -> Iterator[Any]:
    with needs_extra("xlsx", f"{file.name}: reading a workbook"):
        import openpyxl
    with file.open() as stream, warnings.catch_warnings(action="ignore"):  # they quote cells
        try:
            unpacked = sum(entry.file_size for entry in zipfile.ZipFile(stream).infolist())
            refuse_expansion(file.name, unpacked, file.size)
            with closing(openpyxl.load_workbook(stream, read_only=True, data_only=True)) as book:
                yield book
        except (zipfile.BadZipFile, LookupError, ValueError, TypeError, SyntaxError, OSError):
            raise DataError(
                f"{file.name}: the workbook is damaged or has a password. Save it again as .xlsx."
            ) from None


def _rows(sheet: Any) -> Iterator[list[str]]:
    """Each without the empty cells at its end."""
    sheet.reset_dimensions()  # some programs state too few rows, which would hide the rest
    for row in sheet.iter_rows():
        cells = [_shown(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        if "h" not in re.sub(r'\[.*?\]|".*?"', "", cell.number_format.lower()):
            value = value.date()
    elif type(value) is int and re.fullmatch("00+", cell.number_format):
        value = f"{value:0{len(cell.number_format)}}"  # the ID 007 is 7 with the format 000
    elif type(value) is int and abs(value) >= 10**15:
        value = f"{value:e}"  # a number has lost its digits after the 15th
    # With no line break in a cell, a line's number is its row's.
    return re.sub(r"[\r\n]+", " ", as_text(value) or "")


@lru_cache(maxsize=4)  # a table is opened several times in a row, and parsing is slow
def _as_csv(file: PackedFile, title: str | None, stamp: str) -> bytes:
    rows, width = [], 0
    with _opened(file) as workbook:
        for cells in _rows(workbook[title]):
            rows.append(cells)
            width = max(width, len(cells))
            if width * len(rows) > MAX_CELLS:
                raise DataError(
                    f"{file.name}: more than the limit of {MAX_CELLS:,} cells. Delete any stray "
                    "cell far from the table, or save it as CSV."
                )
    text = io.StringIO()
    csv.writer(text).writerows(cells + [""] * (width - len(cells)) for cells in rows)
    return text.getvalue().encode()
