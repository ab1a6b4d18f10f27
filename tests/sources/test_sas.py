import struct
from datetime import date, datetime, time

import polars as pl
import pyreadstat
import pytest

from ehrpipe.sources.files import sas
from ehrpipe.sources.listing import list_parts
from tests.sources.connected import cells_of, table

DAYS = (date(2020, 3, 5) - date(1960, 1, 1)).days


def transport(path, columns, **options):
    pyreadstat.write_xport(pl.DataFrame(columns), path, **options)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("formats", "number", "cell"),
    [
        ("DATE9. YYMMDDN8. WORDDATE18. MONYY7. EURDFDD10. NLDATE20.", DAYS, date(2020, 3, 5)),
        (
            "DATETIME22.3 E8601DN10. DTDATE9. E8601DZ25. NLDATM30.",
            DAYS * 86_400 + 3_600,
            datetime(2020, 3, 5, 1),
        ),
        ("TIME8.", 3_600, str(time(1))),
        ("Z6.2", 38.9, "038.90"),
        ("BEST12. DTH1. 8.2", 1, 1),
    ],
)
def test_a_format_says_what_a_number_is(tmp_path, formats, number, cell):
    shown = {f"C{n}": text for n, text in enumerate(formats.split())}
    transport(tmp_path / "t.xpt", {name: [float(number)] for name in shown}, variable_format=shown)
    assert cells_of(table(tmp_path, "t")).row(0) == (cell,) * len(shown)


def test_a_special_missing_value_makes_a_date_unreadable_and_a_number_empty(tmp_path):
    path = tmp_path / "t.xpt"
    columns = {"ID": ["a", "b"], "DIED": [float(DAYS), None], "VALUE": [1.5, None]}
    saved = transport(path, columns, variable_format={"DIED": "DATE9."})
    path.write_bytes(saved.replace(b"." + bytes(7), b"U" + bytes(7)))
    assert cells_of(table(tmp_path, "t")).rows() == [("a", "2020-03-05", 1.5), ("b", ".U", None)]


@pytest.mark.parametrize(
    ("stated", "saved_as"),
    [("latin-1", "latin-1"), ("windows_1252", "cp1252"), ("L9", "L9"), ("cp1250", "utf-8")],
)
def test_an_encoding_goes_by_the_same_names_and_rules_as_in_text_files(tmp_path, stated, saved_as):
    path = tmp_path / "t.xpt"
    saved = transport(path, {"TEST": ["créa"]})
    path.write_bytes(saved.replace("créa".encode(), "créa".encode(saved_as).ljust(5)))
    (part,) = list_parts(tmp_path)
    assert next(part.cells(part.header((), stated), ["test"], ()))["test"].to_list() == ["créa"]


@pytest.mark.parametrize("version", [5, 8])
def test_each_data_set_of_a_library_is_a_table(tmp_path, version):
    path = tmp_path / "labs.xpt"
    labs, vitals = (
        transport(path, {"CODE": [code]}, table_name=name, file_format_version=version)
        for name, code in (("LABS", "K"), ("VITALS", "pulse"))
    )
    path.write_bytes(labs + vitals[240:])
    assert cells_of(table(tmp_path, "labs")).rows() == [("K",)]
    assert cells_of(table(tmp_path, "vitals")).rows() == [("pulse",)]


def test_deleted_rows_stay_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(sas, "_ROWS_PER_READ", 2)
    path, page = tmp_path / "t.sas7bdat", 2**16
    pyreadstat.write_sas7bdat(pl.DataFrame({"N": [1.0, 2.0, 3.0, 4.0, 5.0]}), path)
    saved = bytearray(path.read_bytes())
    struct.pack_into("q", saved, saved.rfind(b"\xf7" * 4) + 56, 2)  # the number of deleted rows
    struct.pack_into("qB", saved, page + 24, 0, 0x80)  # their bitmap follows this page's rows
    saved[saved.find(struct.pack("d", 5)) + 8] = 0b01010000
    path.write_bytes(saved)
    assert cells_of(table(tmp_path, "t"))["n"].to_list() == [1, 3, 5]
