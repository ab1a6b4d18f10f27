"""The careful reader, for a block in which not every line is one sound row.

Every line that is not blank ends up in exactly one row, which may be marked as malformed.
"""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

import polars as pl

from ehrpipe.errors import DataError
from ehrpipe.sources.parts import LINE, MALFORMED, Header, resembles

MAX_LINES_IN_A_ROW = 10_000
MAX_FUTILE_SEARCHES = 10  # how often a block's text may be searched for closing quotes in vain
_FUTILE_FLOOR_CHARACTERS = 2**22
_UNQUOTED_DELIMITERS = "\t|"  # many programs write these files with no quoting at all


def loose_cells(line: str, delimiter: str) -> list[str]:
    text = line.replace("\r", "")
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])


def ends_inside_quotes(line: str, delimiter: str) -> bool:
    return '"' in line and loose_cells(line, delimiter)[-1].endswith("\n")


@dataclass
class _Lines:
    """Each ends in a line feed."""

    lines: list[str]
    delimiter: str
    width: int
    mapped: Iterable[int]
    is_last: bool
    futile: int = 0  # characters searched for a closing quote that made no row

    def plain(self, index: int) -> list[str]:
        return self.lines[index][:-1].split(self.delimiter)

    def record(self, index: int) -> tuple[list[str], int, bool] | None:
        """The cells that start on this line, their lines, and whether they are a sound row.

        None if that depends on lines that have not been read yet.
        """
        line = self.lines[index]
        if '"' not in line:
            cells = self.plain(index)
            return cells, 1, len(cells) == self.width
        cells = loose_cells(line, self.delimiter)
        is_open = cells[-1].endswith("\n")
        if not is_open and len(cells) == self.width:
            return cells, 1, True
        # MySQL and Spark write \" for "".
        for escape in compress(("\\", ""), ('\\"' in line, is_open)):
            quoted, used = self._quoted(index, escape)
            if quoted is None and index + used == len(self.lines) and not self.is_last:
                return None
            if quoted and len(quoted) == self.width and not self._hides_rows(index, used):
                return quoted, used, True
            self.futile += sum(map(len, self.lines[index : index + used]))
        plain = self.plain(index)
        is_unquoted = self.delimiter in _UNQUOTED_DELIMITERS and len(plain) == self.width
        if is_unquoted and is_open and not any('"' in plain[position] for position in self.mapped):
            return plain, 1, True
        return cells, 1, False  # a stray quote costs its own line, and not the rows that follow

    def _quoted(self, index: int, escape: str) -> tuple[list[str] | None, int]:
        """The record that starts here, and how many lines were looked at."""
        end = min(len(self.lines), index + MAX_LINES_IN_A_ROW)
        reader = csv.reader(
            (self.lines[number] for number in range(index, end)),
            delimiter=self.delimiter,
            escapechar=escape or None,
            skipinitialspace=True,
            strict=True,
        )
        try:
            return next(reader), reader.line_num
        except csv.Error:
            return None, reader.line_num

    def _hides_rows(self, index: int, used: int) -> bool:
        """Two stray quotes in one column, as in `"dry cough` and `2"`, enclose whole rows."""
        first = self.plain(index)
        later = [self.plain(n) for n in range(index + 1, index + used) if self.lines[n].strip()]
        whole = [cells for cells in later if len(cells) == self.width]
        # The text in quotes says nothing, so rows are compared by the cells before it.
        opening = next(position for position, cell in enumerate(first) if '"' in cell)
        if any(resembles(cells, [first[:opening]]) for cells in whole):
            return True
        if self._ends_like(first, later[-1][opening + 1 - self.width :] if later else []):
            return True
        # Prose has a space after its commas, and hardly holds tabs or pipes.
        is_prose = any(cell.startswith(" ") for cells in whole for cell in cells[1:])
        return len(first) == self.width and len(whole) > len(later) / 2 and not is_prose

    def _ends_like(self, first: list[str], ending: list[str]) -> bool:
        """Whether the line on which quotes open already ends in the cells that follow them."""
        own = first[-len(ending) :]
        is_plain = not any('"' in cell or cell.startswith(" ") for cell in (*own, *ending))
        has_digits = any(character.isdigit() for cell in own for character in cell)
        is_whole = len(ending) > 1 and len(first) >= self.width
        return is_whole and is_plain and has_digits and resembles(own, [ending])

    def split_at_returns(self, index: int) -> bool:
        """A file whose lines end in a return alone may have been appended to another."""
        pieces = self.lines[index][:-1].split("\r")
        if sum(len(loose_cells(piece, self.delimiter)) == self.width for piece in pieces) < 2:
            return False
        self.lines[index : index + 1] = [f"{piece}\n" for piece in pieces]
        return True


def parse_records(
    name: str,
    block: bytes,
    first_line: int,
    header: Header,
    positions: dict[str, int],
    *,
    is_last: bool = False,
) -> tuple[pl.DataFrame, int, bytes]:
    """The block's rows, the next line's number, and the lines that wait for a closing quote."""
    text = block.decode().replace("\r\n", "\n")
    lines, width = [f"{line}\n" for line in text.split("\n")[:-1]], len(header.names)
    reader = _Lines(lines, header.delimiter, width, positions.values(), is_last)
    records: list[list[str]] = []
    starts: list[int] = []
    malformed: list[bool] = []
    index = 0
    while index < len(lines) and (record := reader.record(index)):
        cells, used, is_sound = record
        if not is_sound and "\r" in lines[index] and reader.split_at_returns(index):
            continue
        if reader.futile > _FUTILE_FLOOR_CHARACTERS + MAX_FUTILE_SEARCHES * len(text):
            raise DataError(
                f"{name}, line {first_line + index}: quotes open and never close on so many lines "
                "that the search for their ends is past its limit. Export the table again, with "
                "quotes around each cell that holds one."
            )
        if cells[0].strip() or "".join(cells).strip() or (not is_sound and '"' in lines[index]):
            malformed.append(not is_sound)
            records.append(cells if len(cells) >= width else cells + [""] * (width - len(cells)))
            starts.append(first_line + index)
        index += used
    columns = [
        pl.Series(LINE, starts, pl.UInt32),
        *(pl.Series(key, [row[at] for row in records], pl.String) for key, at in positions.items()),
        pl.Series(MALFORMED, malformed, pl.Boolean),
    ]
    return pl.DataFrame(columns), first_line + index, "".join(lines[index:]).encode()
