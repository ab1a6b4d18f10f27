"""`inputs.exclude`: the rows that reach no vocabulary, token or shard. Labels still read them."""

from collections.abc import Sequence

import polars as pl

from ehrpipe.tables.subjects import SEX_CODE

AGE, SEX = "age", "sex"


def without_excluded(rows: pl.DataFrame, excluded: Sequence[str]) -> pl.DataFrame:
    """Of events or traits. Some sources give sex as a code, which then goes with it."""
    if not excluded:
        return rows
    code = pl.col("code").cast(pl.String)
    tests = [code.is_in(excluded)]
    tests += [code.str.starts_with(entry[:-1]) for entry in excluded if entry.endswith("*")]
    if SEX in excluded:
        tests.append(code.str.contains(f"(?i){SEX_CODE}"))
    hidden = rows.select(pl.col("code").unique()).filter(pl.any_horizontal(tests))["code"]
    return rows.remove(pl.col("code").is_in(hidden.implode()))
