"""SAS data sets (.sas7bdat) and transport files (.xpt), through ReadStat."""

import codecs
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count, pairwise
from typing import IO, Any

import polars as pl

from ehrpipe.errors import DataError, needs_extra
from ehrpipe.sources.cells.typed_columns import typed_cells
from ehrpipe.sources.files.folders import SourceFile
from ehrpipe.sources.parts import Header

_ROWS_PER_READ = 1_000_000  # each read skips over the rows before it, so they are large
_RECORD_BYTES = 80  # of a transport file
_TRANSPORT = b"HEADER RECORD"
_DATA_SET = re.compile(rb"HEADER RECORD\*{7}MEMB(ER|V8)  HEADER RECORD!{7}")
_ENDING = re.compile(r"\.(sas7bdat|xpt)(\.\w+)?$", re.IGNORECASE)

# A format says what a number counts since 1960, however little of that it shows.
_EPOCH = datetime(1960, 1, 1)
_WIDTH = r"\d*\.?\d*"
_DATETIME = re.compile(
    "(DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC|WEEKV)|NLDATM[A-Z]*|[A-Z]{3}DFDT"
    f"|(E|B|IS)8601(D[NTXZ]|LX)){_WIDTH}"
)
_DATE = re.compile(
    "(DATE|DAY|DOWNAME|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYMON|MON(YY|TH|NAME)|YEAR"
    "|QTRR?|JUL(IAN|DAY)|PDJUL[GI]|WEEKDAY|(YY)?WEEK[UVW]|(WEEK|WORD)DAT[EX]|NLDATE[A-Z]*|NENGO"
    f"|MINGUO|H(EB)?DATE|[A-Z]{{3}}DF(D[DEN]|DWN|M[NY]|W[DK]X)|(E|B|IS)8601DA){_WIDTH}"
)
_CLOCK = re.compile(f"(TIME|TIMEAMPM|HHMM|TOD|NLTIME|NLTIMAP|(E|B|IS)8601TM){_WIDTH}")
_ZERO_PADDED = re.compile(r"Z(\d+\.[12])")


def is_sas(name: str) -> bool:
    return bool(_ENDING.search(name.strip()))


@dataclass(frozen=True)
class SasFile(SourceFile):
    span: tuple[int, int] | None = None  # the bytes of one data set among several

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with super().open() as stream:
            if self.span:
                library_header = stream.read(3 * _RECORD_BYTES)
                stream.seek(self.span[0])
                stream = io.BytesIO(library_header + stream.read(self.span[1] - self.span[0]))
            yield stream

    def _own_header(self, wanted: Collection[str], encoding: str | None) -> Header:
        _, about = self._read(encoding, metadataonly=True)
        rows = about.number_rows or self.size // (8 * max(len(about.column_names), 1))
        return Header(tuple(about.column_names), rows, encoding=encoding)

    def _own_cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        return typed_cells(self.name, self._blocks(header, keys), missing_values)

    def _blocks(self, header: Header, keys: Sequence[str]) -> Iterator[pl.DataFrame]:
        for offset in count(0, _ROWS_PER_READ):
            columns, about = self._read(
                header.encoding,
                usecols=header.names_of(keys),
                row_offset=offset,
                row_limit=_ROWS_PER_READ,
            )
            block = pl.DataFrame([_column(name, cells, about) for name, cells in columns.items()])
            if len(block):
                yield block
            if len(block) < _ROWS_PER_READ:
                return

    def _read(self, encoding: str | None, **options: Any) -> tuple[dict[str, list[Any]], Any]:
        with needs_extra("sas", f"{self.name}: reading a SAS file"):
            import pyreadstat
        # `read_xport` calls this too, but cannot be asked for special missing values.
        read = pyreadstat.pyreadstat.parser_entry_point
        options |= {"output_format": "dict", "user_missing": True}
        faults = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError)
        # As in a text file, UTF-8 outranks the stated encoding. iconv knows few of Python's names.
        names = ["utf-8", codecs.lookup(encoding).name.replace("_", "-")] if encoding else [None]
        with self.open() as stream:
            kind = "xport" if stream.read(len(_TRANSPORT)) == _TRANSPORT else "sas7bdat"
            # A transport file does not state its number of rows, so only this shows a cut.
            is_cut = kind == "xport" and stream.seek(0, 2) % _RECORD_BYTES
            for name in () if is_cut else names:
                stream.seek(0)
                with suppress(*faults):
                    columns, about = read(
                        stream, kind, encoding=name, disable_datetime_conversion=True, **options
                    )
                    return columns, about
        raise DataError(
            f"{self.name}: the SAS file is truncated or damaged, or its text is in another "
            "encoding. Copy it again, or set source.encoding."
        )


def _column(name: str, cells: list[Any], about: Any) -> pl.Series:
    if about.readstat_variable_types[name] == "string":
        return pl.Series(name, cells, pl.String)
    numbers = pl.Series(name, cells, pl.Float64, strict=False)
    shown_as = (about.original_variable_types[name] or "").upper()
    if padded := _ZERO_PADDED.fullmatch(shown_as):  # a code such as 038.9, which is never rounded
        texts = {n: f"{n:0{padded[1]}f}" for n in numbers.drop_nulls().unique()}
        texts = {n: text if float(text) == n else str(n) for n, text in texts.items()}
        return numbers.replace_strict(texts, return_dtype=pl.String)
    is_date, is_clock = _DATE.fullmatch(shown_as), _CLOCK.fullmatch(shown_as)
    if not (is_date or is_clock or _DATETIME.fullmatch(shown_as)):
        return numbers
    microseconds = (numbers * (86_400e6 if is_date else 1e6)).round().cast(pl.Int64, strict=False)
    times = (microseconds.cast(pl.Duration("us")) + _EPOCH).alias(name)
    times = times.dt.date() if is_date else times.dt.time() if is_clock else times
    if not about.missing_user_values.get(name):
        return times
    # A date of death `.U` may well mean "died, day unknown", so it is unreadable and not empty.
    marks = pl.Series([f".{cell}" if isinstance(cell, str) else None for cell in cells])
    return times.cast(pl.String).fill_null(marks)


def data_sets(file: SourceFile) -> list[SasFile]:
    """The file, or else each data set of a transport library, as if that were a folder."""
    whole = SasFile(file.name, file.blob, file.members, file.size)
    starts, size = [], 0
    with suppress(DataError), file.open() as stream:
        is_transport = stream.read(len(_TRANSPORT)) == _TRANSPORT
        stream.seek(0)
        while is_transport and (chunk := stream.read(2**16 * _RECORD_BYTES)):
            starts += [size + found.start() for found in _DATA_SET.finditer(chunk)]
            size += len(chunk)
        parts = []
        for start, end in pairwise([*starts, size]) if starts[1:] else ():
            stream.seek(start)
            records = stream.read(5 * _RECORD_BYTES)
            name = records[2 * _RECORD_BYTES + 8 :][: 32 if b"MEMBV8" in records else 8]
            name_in_library = f"{file.name}/{name.decode(errors='replace').strip()}"
            parts.append(replace(whole, name=name_in_library, size=end - start, span=(start, end)))
        return parts or [whole]
    return [whole]
