"""The log of a Delta table says which files count, and what their partition columns hold."""

import json
import shutil
import sys

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from ehrpipe.errors import DataError
from ehrpipe.sources.files.table_names import match_files
from ehrpipe.sources.listing import list_parts
from tests.sources.connected import cells_of

ROWS = pa.table({"code": ["A", "B", "C"], "system": ["ICD 9/%41", "ICD10", None]})


@pytest.fixture
def dx(tmp_path):
    write_deltalake(tmp_path / "data" / "dx", ROWS, partition_by=["system"])
    return tmp_path / "data" / "dx"


def rows_in(data):
    parts = match_files(list_parts(data), "dx", "test")
    return {row for part in parts for row in cells_of(part).rows()}


def log(dx, version):
    return dx / "_delta_log" / f"{version:020}.json"


def needing(dx, *features):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol = {**versions, "readerFeatures": features, "writerFeatures": features}
    log(dx, 1).write_text(json.dumps({"protocol": protocol}))


def first(dx, kind):
    actions = map(json.loads, log(dx, 0).read_text().splitlines())
    return next(action[kind] for action in actions if kind in action)


def test_deleted_rows_stay_deleted_in_a_folder_and_in_a_zip(dx, tmp_path):
    DeltaTable(dx).create_checkpoint()
    DeltaTable(dx).delete("code = 'B'")
    log(dx, 0).unlink()
    for data in (dx.parent, shutil.make_archive(tmp_path / "all", "zip", dx.parent)):
        assert rows_in(data) == {("A", "ICD 9/%41"), ("C", None)}


def test_partition_values_come_from_the_log_and_not_from_folders(dx):
    (dx / "system=ICD10").rename(dx / "system=other")
    log(dx, 0).write_text(log(dx, 0).read_text().replace("system=ICD10", "system=other"))
    assert ("B", "ICD10") in rows_in(dx.parent)


def test_features_that_change_no_row_are_no_obstacle(dx):
    needing(dx, "deletionVectors", "columnMapping", "timestampNtz")
    assert len(rows_in(dx.parent)) == 3


def with_deletion_vector(dx):
    needing(dx, "deletionVectors")
    vector = {"storageType": "u", "pathOrInlineDv": "ab^-aqEH.-t@S}K{vb[*k^", "offset": 1}
    add = first(dx, "add") | {"deletionVector": vector | {"sizeInBytes": 40, "cardinality": 1}}
    log(dx, 2).write_text(json.dumps({"add": add}))


@pytest.mark.parametrize(
    "change",
    [
        lambda dx: needing(dx, "catalogManaged"),
        lambda dx: needing(dx, "notYetInvented"),
        with_deletion_vector,
        lambda dx: log(dx, 0).rename(log(dx, 1)),
        lambda dx: log(dx, 2).write_text(json.dumps({"remove": first(dx, "add")})),
        lambda dx: log(dx, 1).write_text('{"add": {"pa'),
        lambda dx: shutil.rmtree(dx / "system=ICD10"),
    ],
)
def test_a_table_whose_current_rows_are_unknown_is_refused(dx, change):
    change(dx)
    with pytest.raises(DataError, match="Delta table"):
        rows_in(dx.parent)


def test_the_absent_library_is_named_once_the_table_is_read(dx, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert list_parts(dx.parent)
    with pytest.raises(DataError, match=r'pip install "\.\[delta\]"'):
        rows_in(dx.parent)
