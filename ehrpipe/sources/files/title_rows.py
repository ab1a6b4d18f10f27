"""Telling a row of data from a title, a header or a line of prose."""

import re
from collections.abc import Sequence

from ehrpipe.errors import DataError


def is_row_of_data(names: Sequence[str]) -> bool:
    """Of a first line. Its cells must not be repeated in a message or a draft."""
    return not all(re.fullmatch(r"|[^\W\d][^\d]*\d{0,3}[^\d]*\d{0,3}", name) for name in names)


def resembles(cells: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Whether most filled cells look like those of the rows, in having digits and spaces."""

    def look(cell: str) -> tuple[bool, bool]:
        return any(map(str.isdigit, cell)), " " in cell.strip()

    votes = []
    for position, cell in enumerate(cells):
        others = {look(row[position]) for row in rows if position < len(row) and row[position]}
        if cell and others:
            votes.append(look(cell) in others)
    return sum(votes) > len(votes) / 2


def refuse_rows_above_header(name: str, lines: Sequence[Sequence[str]], header_line: int) -> None:
    """What stands above the header is skipped as a title, so it must not be data."""
    width = len(lines[header_line - 1])
    above = lines[: header_line - 1]
    below = [cells for cells in lines[header_line:] if len(cells) == width and any(cells)]
    for number, cells in enumerate(above, start=1):
        is_full = len(cells) == width and sum(map(bool, cells)) > 1
        has_digits = any(character.isdigit() for cell in cells for character in cell)
        is_data = resembles(cells, below) if below else has_digits
        if is_full and is_data:
            raise DataError(
                f"{name}, line {number}: this looks like a row of data, but stands above the "
                f"header on line {header_line}. Move the header to the top, or remove the title."
            )
