"""Excel workbooks. Each sheet is a part, and is read as the CSV file that it would be saved as.

So a title above the header, empty rows and dates typed as text follow the same rules as there.
"""

import csv
import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time
from functools import lru_cache
from typing import IO, Any

import polars as pl

from ehrpipe.errors import DataError, UsageError, needs_extra
from ehrpipe.sources.cells.typed_columns import as_text
from ehrpipe.sources.files.compression import PackedFile, refuse_expansion
from ehrpipe.sources.files.folders import SourceFile
from ehrpipe.sources.parts import Header, Part, column_key

MAX_CELLS = 100_000_000  # of one sheet, the empty ones among them included

_STRICT_NAME = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/")
_USUAL_NAME = rb"http://schemas.openxmlformats.org/\1/2006/"
_NOT_CALCULATED = re.compile(rb'fullCalcOnLoad="(1|true)"')  # the library assumes it
_TEXT_DATE = re.compile(r" *(\d\d?)[-/.](\d\d?)[-/.](\d\d){1,2}\b")
_NO_VALUE = (
    "the workbook stores no value for this formula. Open it in a spreadsheet program and save it, "
    "or export values."
)
_SWAPPED = (
    "the column mixes date cells up to the 12th with later dates as text, so a spreadsheet has "
    "swapped day and month in the date cells. Deliver the original export, or import it as text."
)


@dataclass(frozen=True)
class Sheet(SourceFile):
    title: str | None = None  # None stands for a workbook that cannot be opened

    def header(self, wanted: Collection[str] = (), encoding: str | None = None) -> Header:
        return super().header(wanted, "utf-8")

    def _own_cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        faults = self._saved().faults
        for key, position in header.positions(keys).items():
            if position in faults and faults[position][0] > header.line:
                row, problem = faults[position]
                raise DataError(f'{self.name}, row {row}, column "{key}": {problem}')
        return super()._own_cells(header, keys, missing_values)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        yield io.BytesIO(self._saved().text)

    def unpacked_size(self) -> int:
        return len(self._saved().text)

    def _saved(self) -> "_Saved":
        workbook = PackedFile(self.name, self.blob, self.members, self.size)
        return _as_csv(workbook, self.title, self.stamp())


@dataclass(frozen=True)
class _Saved:
    text: bytes
    faults: dict[int, tuple[int, str]]  # for each column that cannot be read, a row and the cause


def sheets(file: SourceFile) -> list[Sheet]:
    """Those that hold anything. A fault waits until a mapping needs the workbook."""
    try:
        with _opened(file) as book:
            titles = [s.title for s in book.worksheets if next(_filled(_parser(s)), None)]
    except (UsageError, DataError):
        return [Sheet(file.name, file.blob, file.members, file.size)]
    return [
        Sheet(f"{file.name}/{title}", file.blob, file.members, file.size, title) for title in titles
    ] or [Sheet(file.name, file.blob, file.members, file.size, book.worksheets[0].title)]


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
        import openpyxl.reader.excel
    with file.open() as stream, warnings.catch_warnings(action="ignore"):  # they quote cells
        try:
            archive = zipfile.ZipFile(stream)
            refuse_expansion(file.name, sum(e.file_size for e in archive.infolist()), file.size)
            links = (archive.read(name) for name in archive.namelist() if name.endswith(".rels"))
            is_strict = any(map(_STRICT_NAME.search, links))
            usual = _from_strict(archive) if is_strict else stream
            reader = openpyxl.reader.excel.ExcelReader(usual, read_only=True)
            reader.read()
            with closing(reader.wb) as book:
                if not book.worksheets or len(book.sheetnames) < len(reader.parser.sheets):
                    raise LookupError  # the library passes over a sheet that it cannot find
                settings = reader.archive.read(reader.parser.workbook_part_name)
                book.calculation.fullCalcOnLoad = bool(_NOT_CALCULATED.search(settings))
                yield book
        except (zipfile.BadZipFile, LookupError, ValueError, TypeError, SyntaxError, OSError):
            raise DataError(
                f"{file.name}: the workbook is damaged or has a password. Save it again as .xlsx."
            ) from None


def _from_strict(archive: zipfile.ZipFile) -> IO[bytes]:
    """Strict Open XML is the usual format under other names, in which the library sees nothing."""
    usual = io.BytesIO()
    with zipfile.ZipFile(usual, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as copy:
        for name in archive.namelist():
            copy.writestr(name, _STRICT_NAME.sub(_USUAL_NAME, archive.read(name)))
    return usual


def _parser(sheet: Any) -> Any:
    """The library's rows are padded to the last formatted cell, and tell nothing of formulas."""
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    book = sheet.parent
    parser = WorkSheetParser(
        sheet._get_source(),
        sheet._shared_strings,
        data_only=True,
        epoch=book.epoch,
        date_formats=book._date_formats,
        timedelta_formats=book._timedelta_formats,
    )
    parse_cell = parser.parse_cell

    def with_formula(element: Any) -> Any:
        cell = parse_cell(element)
        if element.find(FORMULA_TAG) is not None:
            # Scripts store no value, or a 0, and leave the work to whoever opens the workbook.
            is_absent = cell["value"] is None and element.get("t") != "str"
            if is_absent or (book.calculation.fullCalcOnLoad and element.findtext("{*}v") == "0"):
                cell["data_type"], cell["value"] = "f", "="
        return cell

    parser.parse_cell = with_formula
    return parser


def _filled(parser: Any) -> Iterator[dict[str, Any]]:
    return (cell for _, row in parser.parse() for cell in row if cell["value"] not in (None, ""))


def _shown(value: Any, number_format: str) -> str:
    if isinstance(value, datetime) and value.time() == time():
        if "h" not in re.sub(r'\[.*?\]|".*?"', "", number_format.lower()):
            value = value.date()
    elif type(value) is int and abs(value) >= 10**15:
        value = f"{value:e}"  # a number has lost its digits after the 15th
    elif type(value) in (int, float) and number_format != "General":
        value = _padded(value, number_format)
    # With no line break in a cell, a line's number is its row's.
    return re.sub(r"[\r\n]+", " ", as_text(value) or "")


def _padded(number: float, number_format: str) -> str | float:
    """With the zeros and marks of its format, which make 38.9 the code 038.9. It is not rounded."""
    layout = re.sub(
        r'\\\.|"\."', ":", number_format.partition(";")[0]
    )  # a point that is only a mark
    layout = re.sub(r'\[.*?\]|[_*].|["\\#?,]', "", layout).strip()
    places = re.match(r"([A-Z]*0(?:[-:/ ]?0)*)?(?:\.(0*))?", layout)
    digits = re.fullmatch(r"(\d+)\.?(\d*)", f"{number:.15g}")
    if not (places and places[0] and digits) or re.search("%|[Ee][-+]", layout):
        return number
    before, *marks = (places[1] or "0").replace(":", ".").split("0")
    whole, fraction = digits[1].zfill(len(marks)), digits[2].ljust(len(places[2] or ""), "0")
    surplus = len(whole) - len(marks)
    marked = "".join(digit + mark for digit, mark in zip(whole[surplus:], marks, strict=True))
    text = before + whole[:surplus] + marked + (f".{fraction}" if fraction else "")
    # 1.250 would be taken for 1250 beside a file with decimal commas.
    return number if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text) else text


def _is_swapped(dates: Sequence[date], texts: Sequence[tuple[int, int]]) -> bool:
    """A spreadsheet that expects the other order takes 03/02 for a date, and leaves 19/02 text."""
    stayed_text = sum(max(numbers) > 12 for numbers in texts) > 0.9 * len(texts)
    is_early = sum(day.day <= 12 for day in dates) > 0.9 * len(dates)
    return stayed_text and is_early and any(day.day != day.month for day in dates)


@lru_cache(maxsize=4)  # a table is opened several times in a row, and parsing is slow
def _as_csv(file: PackedFile, title: str | None, stamp: str) -> _Saved:
    rows: dict[int, dict[int, str]] = defaultdict(dict)  # rows count from 1, and columns from 0
    dates: dict[int, list[date]] = defaultdict(list)
    text_dates: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
    faults = {}
    with _opened(file) as book:
        from openpyxl.cell.read_only import ReadOnlyCell

        sheet = book[title]
        parser = _parser(sheet)
        for found in _filled(parser):
            cell = ReadOnlyCell(sheet, **found)
            row, column, value = cell.row, cell.column - 1, cell.value
            rows[row][column] = _shown(value, cell.number_format)
            if cell.data_type == "f":
                faults[column] = row, _NO_VALUE
            elif isinstance(value, date):
                dates[column].append(value)
            elif numbers := _TEXT_DATE.match(rows[row][column]):
                text_dates[column][row] = int(numbers[1]), int(numbers[2])
    for column, texts in text_dates.items():
        if _is_swapped(dates[column], list(texts.values())):
            faults[column] = max(texts), _SWAPPED
    width, height = 1 + max(map(max, rows.values()), default=0), max(rows, default=0)
    merges = parser.merged_cells.mergeCell if parser.merged_cells else ()
    spans = [(m.min_col - 1, range(m.min_row, min(m.max_row, height) + 1)) for m in merges]
    if max(width * height, sum(len(span) for _, span in spans)) > MAX_CELLS:
        raise DataError(
            f"{file.name}: more than the limit of {MAX_CELLS:,} cells. Delete any stray "
            "cell far from the table, or save it as CSV."
        )
    for column, span in spans:  # a merged cell stands in each of its rows that holds anything
        if merged := rows.get(span.start, {}).get(column):
            for row in filter(rows.__contains__, span):
                rows[row][column] = merged
    text = io.StringIO()
    lines = (map(rows.get(row, {}).get, range(width)) for row in range(1, height + 1))
    csv.writer(text).writerows(lines)
    return _Saved(text.getvalue().encode(), faults)
