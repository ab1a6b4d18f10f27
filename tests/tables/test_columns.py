"""The quick ways with whole columns, each held against the plain way."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrpipe.sources.cells.text import has_marks
from ehrpipe.tables.code_enums import as_enum, code_names, concat_coded
from ehrpipe.tables.moments import position_in


@pytest.mark.parametrize("length", [0, 1, 400])
def test_positions_start_anew_in_each_group(length):
    groups = np.sort(np.random.default_rng(0).integers(60, size=length))[::-1].astype(str)
    rows, plain = pl.DataFrame({"group": groups}), pl.int_range(pl.len()).over("group")
    assert_frame_equal(rows.select(at=position_in("group")), rows.select(at=plain))


def test_joined_tables_keep_their_codes_and_name_only_those_that_occur():
    codes = [
        pl.Series("code", [], pl.String),
        pl.Series("code", ["Z", "B", "Z"], pl.Enum(["Z", "unused", "B"])),
        as_enum(pl.Series("code", [None], pl.String)).clear(),
        pl.Series("code", ["B", "A"]),
    ]
    joined = concat_coded([some.to_frame() for some in codes])["code"]
    assert joined.to_list() == ["Z", "B", "Z", "B", "A"]
    assert code_names(joined).to_list() == ["A", "B", "Z"]


@pytest.mark.parametrize(
    ("cells", "marked"),
    [
        ([], False),
        ([None], False),
        (["", "17", None], False),
        (["17", "17.0"], True),
        ([None, "an ID too long to be held inline,0"], True),
        (["1e+16"], True),
    ],
)
def test_a_mark_of_a_float_is_found_in_any_cell(cells, marked):
    column = pl.Series(cells, dtype=pl.String)
    assert has_marks(column) == has_marks(pl.concat([column, column], rechunk=False)) == marked
