"""Which results pass the tests of a set of codes: its limits, its unit, and a rise or a fall."""

import numpy as np
import polars as pl

from ehrpipe.config.code_sets import CodeSet
from ehrpipe.durations import as_timedelta
from ehrpipe.tables.moments import EVENT, close_of_day
from ehrpipe.tensors.vocabulary import unit_key

_VALUE, _BOUND = pl.col("value"), pl.col("value_bound").fill_null(0)
# Values are float32, in which 1.3 less 1.0 is under 0.3. Each gets the benefit of that doubt.
_ROUNDING = float(np.finfo(np.float32).eps)
# A result that was reported with a delay goes by the time of its sample.
_SAMPLED_AT = pl.coalesce("occurred_at", EVENT.latest)


def is_beyond_limits(codes: CodeSet) -> pl.Expr:
    """A bound counts where it settles the matter: `>15` is above 4, and `<15` may be anything."""
    tests = [pl.lit(True)]
    if codes.above is not None:
        limit = pl.lit(codes.above, pl.Float32)  # rounded as the values are
        tests.append(((_BOUND == 0) & (limit < _VALUE)) | ((_BOUND > 0) & (limit <= _VALUE)))
    if codes.below is not None:
        limit = pl.lit(codes.below, pl.Float32)
        tests.append(((_BOUND == 0) & (limit > _VALUE)) | ((_BOUND < 0) & (limit >= _VALUE)))
    return pl.all_horizontal(tests)


def is_in_unit(codes: CodeSet) -> pl.Expr:
    """A result that names no unit is taken to be in the set's."""
    if not codes.unit:
        return pl.lit(True)
    keys = pl.col("unit").map_batches(_unit_keys, pl.String, is_elementwise=True)
    return (keys == unit_key(codes.unit)).fill_null(True)


def _unit_keys(units: pl.Series) -> pl.Series:
    texts = units.cast(pl.String)
    keys = {unit: unit_key(unit) for unit in texts.drop_nulls().unique()}
    return texts.replace(keys)


def _in_series(results: pl.DataFrame, codes: CodeSet) -> pl.DataFrame:
    """In order of `series`, which is one subject's results of one code in one unit, and of time."""
    rows = results.with_columns(_unit_keys(results["unit"]), sampled_at=_SAMPLED_AT)
    unit = pl.col("unit").forward_fill().backward_fill().over("subject_id", "code")
    rows = rows.sort("subject_id", "code", "sampled_at", "unit")
    rows = rows.with_columns(unit=pl.lit("") if codes.unit else unit)
    rows = rows.sort("subject_id", "code", "unit", maintain_order=True)
    return rows.with_columns(series=pl.struct("subject_id", "code", "unit").rle_id())


def _as_rise(codes: CodeSet) -> dict[str, pl.Expr]:
    """A result has risen from any earlier one whose `baseline` is at most its `ceiling`.

    A fall is a rise of the negated values. `<5` can be risen from, but cannot show a rise.
    """
    sign = -1 if codes.falls_by else 1
    value, bound = _VALUE.cast(pl.Float64) * sign, _BOUND * sign
    least, most = value - value.abs() * _ROUNDING, value + value.abs() * _ROUNDING
    if codes.rises_times:
        ceiling, is_baseline = most / codes.rises_times, (bound <= 0) & (value > 0)
    else:
        ceiling, is_baseline = most - (codes.rises_by or codes.falls_by), bound <= 0
    return {
        "baseline": pl.when(is_baseline).then(least).otherwise(np.inf),
        "ceiling": pl.when(bound >= 0, is_beyond_limits(codes)).then(ceiling),
    }


def _both_known_at(rows: pl.DataFrame, risen: pl.Series, within: np.timedelta64) -> pl.Series:
    """When each of these rows, and the first to be known of those it rose from, are both known."""
    names = ("series", "sampled_at", "visible_at", "baseline", "ceiling")
    series, sampled, visible, baseline, ceiling = (rows[name].to_numpy() for name in names)
    # Results mostly become known in the order of their samples, and then no search is needed.
    is_overtaker = pl.col("visible_at") < pl.col("visible_at").cum_max().over("series")
    later = np.flatnonzero(rows.select(is_overtaker).to_series() & risen)
    known, earlier = visible.copy(), later - 1
    known[later] = np.datetime64("9999")
    while len(later):
        in_window = (earlier >= 0) & (series[earlier] == series[later])
        in_window &= sampled[later] - sampled[earlier] <= within
        rose = (sampled[earlier] < sampled[later]) & (baseline[earlier] <= ceiling[later])
        found = later[in_window & rose]
        both = np.maximum(visible[found], visible[earlier[in_window & rose]])
        known[found] = np.minimum(known[found], both)
        goes_on = in_window & (known[later] > visible[later])
        later, earlier = later[goes_on], earlier[goes_on] - 1
    return pl.Series(known)


def changed_results(results: pl.DataFrame, codes: CodeSet) -> pl.DataFrame:
    """The results that show the set's rise or fall. Each is known once both of its ends are."""
    assert codes.within_days
    within = as_timedelta(codes.within_days)
    rows = _in_series(results.drop_nulls("value"), codes).with_columns(**_as_rise(codes))
    lowest = pl.col("baseline").rolling_min_by("sampled_at", within, closed="left").over("series")
    risen = rows.select((lowest <= pl.col("ceiling")).fill_null(False)).to_series()
    known = pl.col("known")
    rows = rows.with_columns(known=_both_known_at(rows, risen, np.timedelta64(within, "us")))
    waits = pl.when(known > pl.col("visible_at"))
    return rows.filter(risen).with_columns(
        time=waits.then(known).otherwise(EVENT.time),
        time_is_date=waits.then(known == close_of_day(known)).otherwise(EVENT.is_date),
        occurred_at=waits.then("sampled_at").otherwise("occurred_at"),
        visit_end=pl.when(pl.col("visit_end") < known).then(known).otherwise("visit_end"),
    )
