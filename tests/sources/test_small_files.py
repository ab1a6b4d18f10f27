"""Small files are parsed together, and each still gives the rows that it would give alone."""

import polars as pl
import pytest

from ehrpipe.sources import reading
from tests.deliveries import MAPPING, deliver
from tests.engine import planned, read_table

SOUND = b"id,visit,code\na,v1,A\nb,v2,B\n"


def both_ways(tmp_path, monkeypatch, middle):
    mapping = MAPPING.replace("file: events", "file: 'labs_*'")
    plan = planned(deliver(tmp_path, mapping, labs_1=SOUND, labs_2=middle, labs_3=SOUND))
    together = read_table(plan, "events")
    monkeypatch.setattr(reading, "_FILES_TOGETHER", 1)
    return together, read_table(plan, "events")


@pytest.mark.parametrize(
    "middle",
    [
        SOUND,
        b"id,visit,code\n",
        b"id,visit,code\nc,v3,C",
        b"id,visit,code\r\nc,v3,C\r\n",
        b"\xef\xbb\xbfid,visit,code\nc,v3, C \n",
        b"id,visit,code\n\nc,v3,C\n,,\n",
        b'id,visit,code\nc,v3,"never closed\n',
        b'id,visit,code\nc,v3,"two\nlines"\nd,v4,D\n',
        b"id,visit,code\nc,v3\nd,v4,D,more\n",
        b"id,visit,code\nc,v3,caf\xe9\n",
        b"code,visit,id\nC,v3,c\n",
        b"id;visit;code\nc;v3;C\n",
        b"Export of May\nid,visit,code\nc,v3,C\n",
    ],
)
def test_rows_lines_and_files_are_those_of_reading_one_by_one(tmp_path, monkeypatch, middle):
    (rows, found), (alone, found_alone) = both_ways(tmp_path, monkeypatch, middle)
    assert rows.equals(alone)
    assert (found.rows, found.dialects) == (found_alone.rows, found_alone.dialects)
    assert rows.filter(pl.col("file") == 2).select("line", "code").rows() == [(2, "A"), (3, "B")]


def test_sound_small_files_are_not_parsed_one_by_one(tmp_path, monkeypatch):
    mapping = MAPPING.replace("file: events", "file: 'labs_*'")
    plan = planned(deliver(tmp_path, mapping, labs_1=SOUND, labs_2=SOUND))
    monkeypatch.delattr("ehrpipe.sources.files.csv_rows.read_cells")
    assert read_table(plan, "events")[0]["file"].to_list() == [0, 0, 1, 1]
