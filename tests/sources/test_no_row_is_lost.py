"""Before the ledger: every file is read or listed, and every line is part of a row."""

import random

import polars as pl
import pyarrow as pa
import pyreadstat
import pytest

from ehrpipe.errors import DataError, EhrpipeError, UsageError
from ehrpipe.sources.files import decoding
from ehrpipe.sources.files.folders import list_files, loose_file
from ehrpipe.sources.parts import LINE, MALFORMED
from tests.engine import named_reasons, read_rows
from tests.sources.saving import parquet, zipped

PATTERN = "source.events.events.file=labs_*"


def part(code):
    return f"id,code\na,{code}\n"


def typed_part(*codes):
    return parquet(pl.DataFrame({"id": "a", "code": codes}))


@pytest.mark.parametrize(
    "name", ["labs_2.dat", "labs_2", "labs_2.0001", "late/labs_2.csv", "labs_2/0.csv", "LABS_2.TSV"]
)
def test_a_pattern_takes_in_parts_of_any_ending_and_depth(events, name):
    files = {"labs_1.csv": part("A"), name: part("B"), "labs_3.zip": zipped(**{"x.csv": part("C")})}
    assert sorted(events(files, PATTERN)["code"]) == ["A", "B", "C"]


@pytest.mark.parametrize(
    "content", [b"7z\xbc\xaf'\x1c\0\4", b"PK\3\4 cut short", b"PAR1 cut short", b'{"id": "a"}\n']
)
@pytest.mark.parametrize("name", ["labs_2.7z", "labs_2.zip"])
def test_a_table_with_a_part_that_cannot_be_read_fails(events, name, content):
    with pytest.raises(EhrpipeError, match=name):
        events({"labs_1.csv": part("A"), name: content}, PATTERN)


def test_a_part_that_is_there_both_zipped_and_unpacked_is_refused(events):
    files = {"labs_1.csv": part("A"), "labs_1.zip": zipped(**{"labs_1.csv": part("A")})}
    with pytest.raises(UsageError, match="could mean"):
        events(files, PATTERN)


def test_what_is_not_read_is_listed_and_what_looks_like_a_part_is_singled_out(plan_with):
    alike = ["events (2).csv", "events/0.csv", "events/2.csv.bak", "old/events/1.csv"]
    others = [".git/", "README.md", "events/.1.csv.crc", "events/_SUCCESS", "notes.csv"]
    files = dict.fromkeys([*alike, *others[1:], ".git/HEAD"], part("X"))
    plan = plan_with(
        files | {"events/0.csv": "", "events/1.csv": part("A"), "old/events/1.csv": part("A")},
        "source.events.events.file=events/*",
    )
    assert read_rows(plan, "events")["code"].to_list() == ["A"]
    assert sorted(plan.binding.unread) == sorted([*alike, *others, "ehrpipe.yaml"])
    assert sorted(plan.binding.unread_parts["events"]) == alike


def test_folders_named_as_by_hive_are_columns(events):
    files = {
        "events/system=ICD%209/part-0.parquet": typed_part("4019"),
        "events/system=ICD10/part-0.csv": part("I10"),
        "events/system=__HIVE_DEFAULT_PARTITION__/part-0.csv": part("X"),
    }
    rows = events(files, "source.events.events.code={system}//{code}")
    assert rows["code"].to_list() == ["ICD 9//4019", "ICD10//I10", None]


@pytest.mark.parametrize(
    ("mark", "kind"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.yaml", "Hudi")]
)
def test_a_table_whose_current_files_are_unknown_is_refused(events, mark, kind):
    with pytest.raises(DataError, match=kind):
        events({"events/old.parquet": typed_part("A"), f"events/{mark}": "{}"})


@pytest.mark.parametrize(
    ("file", "read", "other"),
    [
        ("labs_*", "labs_1.csv", "north/labs_1.csv"),
        ("labs", "labs.csv", "north/labs.csv"),
        ("labs", "labs.csv", "labs (2).csv"),
        ("labs", "labs.csv", "labs/2.csv"),
        ("labs/*", "labs/1.csv", "north/labs/1.csv"),
    ],
)
def test_a_file_like_a_part_is_a_copy_only_if_its_bytes_are_the_same(events, file, read, other):
    setting = f"source.events.events.file={file}"
    assert len(events({read: part("A"), other: part("A")}, setting)) == 1
    files = {read: part("A"), other: part("B")}
    with pytest.raises(UsageError, match="looks like a part of this table"):
        events(files, setting)
    assert len(events(files, f"source.events.events.file={read}")) == 1
    assert len(events(files, f"source.events.events.file=[{read}, {other}]")) == 2


@pytest.mark.parametrize(
    ("file", "other", "content"),
    [("labs_2020", "labs_2019.csv", part("B")), ("labs", "labs_2.csv", "test,range\nK,4\n")],
)
def test_another_year_or_another_table_is_no_part(events, file, other, content):
    files = {f"{file}.csv": part("A"), other: content}
    assert events(files, f"source.events.events.file={file}")["code"].to_list() == ["A"]


@pytest.mark.parametrize(("delimiter", "first"), [("\t", None), (",", "malformed_row")])
def test_two_stray_quotes_do_not_merge_the_rows_between_them(events, delimiter, first):
    text = 'id,note,code\n1,"dry cough,I10\n1,plain,E11\n2,wound of 2",I50\n'
    rows = events(text.replace(",", delimiter))
    assert named_reasons(rows) == [first, None, None]
    assert rows.select("subject_id", "code").rows()[1:] == [("1", "E11"), ("2", "I50")]


@pytest.mark.parametrize("note", ["dry cough", "dry cough, mild"])
def test_stray_quotes_in_the_first_column_merge_no_rows_either(events, note):
    rows = events(f'note,id,code\n"{note},1,I10\nplain,1,E11\nwound of 2",2,I50\n')
    assert named_reasons(rows) == ["malformed_row", None, None]
    assert rows["code"].to_list()[1:] == ["E11", "I50"]


def test_a_note_on_two_lines_in_the_first_column_stays_one_row(events):
    rows = events('note,id,code\n"seen, BP 120, HR 80, T 37\nwell",1,I10\n')
    assert (rows["code"].to_list(), named_reasons(rows)) == (["I10"], [None])


def test_a_note_on_two_lines_stays_one_row_even_if_each_has_the_commas_of_a_row(events):
    rows = events('id,code,note\n1,I10,"seen today\ncough, fever, no rash"\n2,E11,\n')
    assert (rows["code"].to_list(), named_reasons(rows)) == (["I10", "E11"], [None, None])


def repeated(cell, rows):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), rows), [cell])


@pytest.mark.parametrize(
    ("cell", "rows", "options"),
    [
        ("X", 3_000_000, {"row_group_size": 10**7, "max_rows_per_page": 10**7}),
        ("X" * 2**20, 100_000, {"store_schema": False}),
    ],
    ids=["rows", "text"],
)
def test_a_small_parquet_file_may_not_expand_without_bound(events, cell, rows, options):
    table = pa.table({"id": repeated("a", rows), "code": repeated(cell, rows)})
    content = parquet(table, compression="zstd", write_statistics=False, **options)
    assert len(content) < 4000
    with pytest.raises(DataError, match="expands past the limit"):
        events({"events.parquet": content})


DAMAGE = [
    b'"',
    b'"',
    b'""',
    b'\\"',
    b",",
    b"\t",
    b"\n",
    b"\r",
    b"\r\n",
    b"\0",
    b"\xff",
    b"\x1a",
    b" ",
]


def cells_of(path, content):
    path.write_bytes(content)
    file = loose_file(path)
    header = file.header(["id", "code"])
    if not {"id", "code"} <= set(header.names):
        raise DataError("a column is missing")
    blocks = file.cells(header, ["id", "code"], ())
    return [row for block in blocks for row in block.select(LINE, MALFORMED, "id", "code").rows()]


@pytest.mark.parametrize("seed", range(4))
def test_for_any_damage_rows_are_conserved_or_the_file_is_refused(tmp_path, monkeypatch, seed):
    """Whatever happens to the lines around it, an intact line is a sound row of its own."""
    draw, read = random.Random(seed), 0
    monkeypatch.setattr(decoding, "FIRST_BLOCK_BYTES", 200)
    for _ in range(100):
        monkeypatch.setattr(decoding, "BLOCK_BYTES", draw.choice([16, 100, 2**20]))
        delimiter, end = draw.choice([b",", b"\t", b";"]), draw.choice([b"\n", b"\r\n"])
        lines, intact = [delimiter.join([b"id", b"note", b"code"])], set()
        for number in range(draw.randint(1, 30)):
            note = draw.choice([b"", b"plain", b'"quoted"', b'"dry cough', b'wound of 2"'])
            line = delimiter.join([b"P%d" % number, note, b"C%d" % number])
            if draw.random() < 0.2:
                at = draw.randint(0, len(line))
                line = line[:at] + draw.choice(DAMAGE) + line[at:]
            elif note != b'"dry cough':
                intact.add((f"P{number}", f"C{number}"))
            lines.append(line)
        try:
            rows = cells_of(tmp_path / "table.csv", end.join(lines) + end)
        except DataError:
            continue
        read += 1
        sound = {row[2:] for row in rows if not row[1]}
        assert intact <= sound, lines
        assert len({row[0] for row in rows}) == len(rows), lines
    assert read > 50


@pytest.mark.parametrize("name", ["events.zip", "events.parquet"])
def test_a_binary_file_with_a_wrong_byte_keeps_its_rows_or_is_refused(tmp_path, name):
    whole = zipped(**{"e.csv": part("A")}) if name.endswith("zip") else typed_part("A")
    draw, refusals = random.Random(0), 0
    for at in draw.sample(range(len(whole)), 100):
        (tmp_path / name).write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        try:
            (file,) = list_files(tmp_path)
            header = file.header()
            if "code" in header.names:
                assert sum(map(len, file.cells(header, ["code"], ()))) == 1
        except DataError:
            refusals += 1
    assert 0 < refusals < 100


@pytest.mark.parametrize("seed", range(2))
def test_any_bytes_give_the_same_rows_in_any_blocks_or_a_refusal(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(decoding, "FIRST_BLOCK_BYTES", 8)

    def outcome(content, block_bytes):
        monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
        try:
            rows = cells_of(tmp_path / "table.csv", content)
        except DataError:
            return None
        return [(line, is_malformed) for line, is_malformed, *_ in rows]

    for _ in range(60):
        pieces = draw.choices([*DAMAGE, *[b"a,1\n"] * 6, draw.randbytes(2)], k=draw.randint(0, 25))
        content = b"id,code\n" + b"".join(pieces)
        assert outcome(content, 5) == outcome(content, 2**20), content


def test_another_data_set_of_a_sas_library_is_no_part(events, tmp_path):
    def data_set(name, code):
        rows = pl.DataFrame({"id": ["a"], "code": [code]})
        pyreadstat.write_xport(rows, tmp_path / "t.xpt", table_name=name)
        return (tmp_path / "t.xpt").read_bytes()

    library = data_set("EVENTS", "A") + data_set("VITALS", "B")[240:]
    assert events({"events.xpt": library})["code"].to_list() == ["A"]
