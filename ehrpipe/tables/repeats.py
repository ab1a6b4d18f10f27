"""Every result of a code in a visit, in order, and the true repeats among them."""

import numpy as np
import polars as pl

from ehrpipe.indices import opens_run, stable_order
from ehrpipe.tables.code_enums import as_enum, in_sequence, sequence_keys
from ehrpipe.tables.moments import EVENT

# What a row says besides its code. `>50` is the value 50 with the bound 1, `<5` has the bound -1,
# and `positive` is a text with no value.
RESULT = {"value": pl.Float32, "value_bound": pl.Int8, "value_text": pl.String, "unit": pl.String}


def compact(rows: pl.DataFrame) -> pl.DataFrame:
    """With its texts as Enums, which take a byte or two a row."""
    return rows.with_columns(
        as_enum(rows[name])
        if name == "code" or rows[name].count()
        else pl.lit(None, pl.Enum([])).alias(name)  # a constant is free to gather
        for name in ("code", "value_text", "unit")
    )


def without_repeats(events: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The events by visit, block, code and time, and the `block`, `file` and `line` of repeats.

    A repeat has the visit, code, time and result of another row, in the same block or an earlier
    one. The events that are left do not depend on the order of the files.
    """
    events = compact(events).rechunk()
    key = sequence_keys(events, one_block_a_code=True)
    order = stable_order(key)
    follows = ~opens_run(key[order])
    # Sorting on many columns is slow, so only codes with several rows in a visit go through it.
    contested = follows | np.append(follows[1:], False)
    rows = order[contested]
    filled = [name for name in (*RESULT, "occurred_at") if events[name].count()]
    same = ["key", "time", *filled, "time_is_date"]
    ranked = (
        events.select(*same[1:], "block")[rows]
        .with_columns(time=EVENT.earliest)
        .with_columns(row=rows, key=key[rows])
        .sort(*same, "block", "row")
        .select("row", repeat=pl.all_horizontal(pl.col(same).eq_missing(pl.col(same).shift())))
    )
    order[contested] = ranked["row"].to_numpy()
    repeats = np.zeros(len(order), dtype=bool)
    repeats[contested] = ranked["repeat"].to_numpy()
    return (
        in_sequence(events[order[~repeats]]),
        events.select("block", "file", "line")[order[repeats]],
    )
