"""The tables inside entries."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import read_frame, write_frame

ROWS = pl.DataFrame(
    {
        "value": pl.Series([None, None], dtype=pl.Float32),
        "code": pl.Series(["B", "A"], dtype=pl.Enum(["A", "B"])),
        "unit": pl.Series([None, None], dtype=pl.Enum([])),
        "note": ["x", None],
    }
)


@pytest.mark.parametrize("height", [0, 2])
@pytest.mark.parametrize("columns", [ROWS.columns, ["unit", "value"], ["note", "code"]])
def test_a_frame_comes_back_as_it_was_whichever_columns_are_empty(tmp_path, columns, height):
    write_frame(ROWS.head(height), tmp_path, "rows")
    entry = Entry(tmp_path, {}, {path.name: "" for path in tmp_path.iterdir()}, None)
    assert_frame_equal(read_frame(entry, "rows", *columns), ROWS.head(height).select(columns))
