"""A file has one encoding, so a code is spelled alike wherever its row stands."""

import pytest

from ehrpipe.errors import UsageError
from ehrpipe.sources.files import decoding
from tests.engine import read_table

HEADER, FILLER = b"id,code,note\n", b"a,X,\n" * 40


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(decoding, "FIRST_BLOCK_BYTES", 50)
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 7)


def row(code, encoding):
    return f"a,{code},\n".encode(encoding)


@pytest.mark.parametrize("above", [b"", FILLER], ids=["early", "late"])
@pytest.mark.parametrize(
    ("code", "saved_as", "stated"),
    [
        ("Süd", "utf-8", "cp1250"),
        ("sód płytki", "cp1250", "cp1250"),
        ("血糖", "gbk", "gbk"),
        ("Süd", "utf-8", "null"),
        ("\ufffdg", "utf-8", "null"),
        ("décédé", "cp1252", "null"),
    ],
)
def test_a_code_is_spelled_alike_early_and_late(events, above, code, saved_as, stated):
    rows = events(HEADER + above + row(code, saved_as), f"source.encoding={stated}")
    assert rows["code"][-1] == code


@pytest.mark.parametrize("between", [b"", FILLER], ids=["near", "far"])
@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
@pytest.mark.parametrize("stated", ["null", "cp1252"])
def test_codes_in_two_encodings_are_refused(events, encodings, between, stated):
    content = HEADER + between.join(row("Süd", encoding) for encoding in encodings)
    with pytest.raises(UsageError, match=r"throughout.*source\.encoding"):
        events(content, f"source.encoding={stated}")


def test_another_script_is_not_taken_for_windows_1252_and_matters_only_if_mapped(events):
    text = "Гемоглобин крови".encode("cp1251")
    assert events(HEADER + b"a,X," + text)["code"].to_list() == ["X"]
    with pytest.raises(UsageError, match=r'column "code".*source\.encoding'):
        events(HEADER + b"a," + text + b",")


def test_small_files_that_are_parsed_together_each_keep_their_encoding(plan_with):
    files = {f"events/{name}.csv": HEADER + row("Süd", name) for name in ("utf-8", "cp1252")}
    rows, found = read_table(plan_with(files), "events")
    assert rows["code"].to_list() == ["Süd", "Süd"]
    assert found.dialects == {"code": {"encoding": "cp1252"}}


def test_nul_characters_that_pad_a_cell_are_dropped(events):
    rows = events(HEADER + b'a\0,K\0\0,x\0\na,"Na\0",x\0y\n\0\0')
    assert rows.select("subject_id", "code").rows() == [("a", "K"), ("a", "Na")]
