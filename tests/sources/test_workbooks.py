"""A sheet is read as it is shown, or refused where the workbook does not hold what it shows."""

import io
import re
import zipfile
from datetime import date

import openpyxl
import pytest

from ehrpipe.errors import DataError
from ehrpipe.sources.listing import list_parts
from tests.sources.saving import zipped


@pytest.fixture
def read(tmp_path):
    """Columns of a workbook with these rows, after any changes to its sheet and to its XML."""

    def read(rows, keys, change=lambda sheet: None, xml=()):
        book, saved = openpyxl.Workbook(), io.BytesIO()
        for row in rows:
            book.active.append(row)
        change(book.active)
        book.save(saved)
        archive = zipfile.ZipFile(saved)
        members = {name: archive.read(name).decode() for name in archive.namelist()}
        for old, new in xml:
            members = {name: re.sub(old, new, text) for name, text in members.items()}
        (tmp_path / "book.xlsx").write_bytes(zipped(**members))
        (part,) = list_parts(tmp_path)
        blocks = part.cells(part.header(keys), keys, ())
        return [row for block in blocks for row in block.select(keys).rows()]

    return read


@pytest.mark.parametrize(
    ("number", "number_format", "cell"),
    [
        (38.9, "000.0", "038.9"),
        (250.1, "0.00", "250.10"),
        (250, "000.00_);@", "250.00"),
        (38.9, "000.0#", "038.9"),
        (25010, r"000\.00", "250.10"),
        (3890, '000"."00', "038.90"),
        (10.5, '"V"00.00', "V10.50"),
        (2751001, "00000-0000-00", "00002-7510-01"),
        (1234, "000", "1234"),
        (1.25, "0.000", "1.25"),
        (1.2345, "0.0", "1.2345"),
        (1234.5, "#,##0.00", "1234.50"),
        (7.5, '0.0 "g/dL"', "7.5"),
        (-1.5, "0.00", "-1.5"),
        (0.45, "0.000%", "0.45"),
        (1200, "0.00E+00", "1200"),
        (38.9, "@", "38.9"),
    ],
)
def test_a_number_gains_the_zeros_of_its_format_and_loses_no_digit(
    read, number, number_format, cell
):
    def change(sheet):
        sheet["A2"].number_format = number_format

    assert read([["code"], [number]], ["code"], change) == [(cell,)]


FORMULA = [["id", "died"], ["a", "=DATE(2020,1,2)"]]
NO_VALUE = r"<v ?/>|<v></v>"


@pytest.mark.parametrize("xml", [[], [(NO_VALUE, "<v>0</v>")]])
def test_a_formula_that_was_never_calculated_is_refused_where_it_is_mapped(read, xml):
    assert read(FORMULA, ["id"], xml=xml) == [("a",)]
    with pytest.raises(DataError, match=r'row 2, column "died": .* formula'):
        read(FORMULA, ["id", "died"], xml=xml)


@pytest.mark.parametrize(
    ("xml", "cell"),
    [
        ([(NO_VALUE, "<v>5</v>")], "5"),
        ([(NO_VALUE, "<v>0</v>"), ('fullCalcOnLoad="1"', "")], "0"),
        ([('r="B2"', 'r="B2" t="str"')], None),
    ],
)
def test_a_calculated_formula_gives_its_value(read, xml, cell):
    assert read(FORMULA, ["id", "died"], xml=xml) == [("a", cell)]


def test_a_merged_cell_stands_in_each_row_that_holds_anything(read):
    def change(sheet):
        for cells in ("A1:B1", "A2:A3", "B2:B3", "A4:A6"):
            sheet.merge_cells(cells)

    rows = [["Export"], ["id", "test"], [], ["a", "K"], [None, "Na"], [], [None, "Cl"]]
    assert read(rows, ["id", "test"], change) == [("a", "K"), ("a", "Na"), (None, "Cl")]


def test_a_strict_workbook_is_read(read):
    names = r"schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006/"
    strict = [(names, r"purl.oclc.org/ooxml/\1/")]
    rows = [["id", "day"], ["a", date(2020, 1, 2)]]
    assert read(rows, ["id", "day"], xml=strict) == [("a", "2020-01-02")]


def test_a_workbook_whose_sheets_cannot_be_found_is_refused(read):
    with pytest.raises(DataError, match="the workbook is damaged"):
        read([["id"], ["a"]], ["id"], xml=[("/worksheets/sheet1", "/worksheets/lost")])


def test_formatted_cells_far_from_the_table_are_no_part_of_it(read):
    far = "".join(f'<row r="{n}"><c r="XFD{n}" s="0"/></row>' for n in range(9, 9_000))
    assert read([["id"], ["a"]], ["id"], xml=[("</sheetData>", f"{far}</sheetData>")]) == [("a",)]


@pytest.mark.parametrize("text", ["19/02/2021", "2/19/21 08:00", "19.02.2021"])
def test_date_cells_up_to_the_12th_beside_later_dates_as_text_are_refused(read, text):
    with pytest.raises(DataError, match="swapped day and month"):
        read([["day"], [date(2021, 3, 2)], [text]], ["day"])


@pytest.mark.parametrize(
    "cells",
    [
        [date(2021, 3, 2), date(2021, 3, 20), "19/02/2021"],
        [date(2021, 3, 2), "03/02/2021", "19/02/2021"],
        [date(2021, 3, 2), "2021-02-19"],
        [date(2021, 3, 2), date(2021, 4, 1)],
    ],
)
def test_other_mixtures_of_date_cells_and_text_are_read(read, cells):
    assert len(read([["day"], *([cell] for cell in cells)], ["day"])) == len(cells)
