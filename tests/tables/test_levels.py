"""Values are tallied and binned as levels, which must keep the order of all numbers."""

import polars as pl
import pytest

from ehrpipe.tables.code_enums import as_enum
from ehrpipe.tables.fit_vocabulary import tally
from ehrpipe.tables.value_ranks import count_levels, levels_by_code, token_codes


def results(*pairs):
    rows = pl.DataFrame(pairs, {"code": pl.String, "value": pl.Float32}, orient="row")
    return rows.with_columns(as_enum(rows["code"]))


def test_levels_of_several_partitions_add_up_in_rising_order():
    one = results(("K", 0.01), ("K", -2.5), ("K", -0.0), ("NA", None), ("K", 3.4028e38))
    other = results(("CA", 2.34567), ("K", 0.0), ("K", -300.0), ("CA", 2.3459), ("K", 0.01))
    counts = tally(map(count_levels, (one, other)), "code", "level")
    assert [(code, list(levels), list(rows)) for code, levels, rows in levels_by_code(counts)] == [
        ("CA", [2.346], [2]),
        ("K", [-300, -2.5, 0, 0.01, pytest.approx(3.403e38)], [1, 1, 2, 2, 1]),
    ]


def test_a_value_on_an_edge_falls_in_the_lower_bin():
    values = (-7.0, -0.1, -0.0, 0.1, 0.10004, 0.2, 3.4028e38, None)
    rows = results(*(("K", value) for value in values), ("NA", 1.0))
    tokens = token_codes(rows, {"K": (-0.1, 0.1), "CA": (1.0,)}, units={})
    assert tokens.to_list() == [*(f"K//Q{n}" for n in (1, 1, 2, 2, 2, 3, 3)), "K", "NA"]
