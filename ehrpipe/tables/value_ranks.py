"""Turns a code's values into bins and normal scores. Both go by rank in `train`, within a unit.

A rank is robust: a pH of 735 counts as the highest pH, and moves no other value's score.
"""

from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.indices import Indices
from ehrpipe.store.stage_frames import enum_at
from ehrpipe.tables.code_enums import as_enum, code_names, with_more_names
from ehrpipe.tensors.vocabulary import Scale, scale_name

Bins = Mapping[str, tuple[float, ...]]
Units = Mapping[str, Sequence[str]]  # as `Vocabulary.ranked_units`

# Values are tallied at this precision, which bounds the tally however many rows there are.
_SIGNIFICANT_DIGITS = 4
_LEVEL = pl.col("value").cast(pl.Float64).round_sig_figs(_SIGNIFICANT_DIGITS).alias("level")
_LARGEST = float(np.finfo(np.float32).max)

_NORMAL = NormalDist()
_TOP_SCORE = 3.0
# A scale has at most one point between two of these ranks.
_GRID = np.array([_NORMAL.cdf(score) for score in np.linspace(-_TOP_SCORE, _TOP_SCORE, 49)])


def settle_results(rows: pl.DataFrame, free_text: Mapping[str, tuple[str, ...]]) -> pl.DataFrame:
    """`>50` becomes a value just above 50, and `positive` a code of its own, `CODE//positive`."""
    if rows["value_bound"].is_not_null().any():
        step = pl.col("value").abs() * 10.0 ** (1 - _SIGNIFICANT_DIGITS)
        nudged = pl.col("value") + pl.col("value_bound").fill_null(0) * step
        rows = rows.with_columns(nudged.cast(pl.Float32))
    worded = rows["value_text"].is_not_null().arg_true()
    if worded.is_empty():
        return rows
    code, text = pl.col("code").cast(pl.String), pl.col("value_text").cast(pl.String)
    own_code = code + "//" + text
    usual = [f"{name}//{one}" for name, texts in free_text.items() for one in texts]
    too_rare = code.is_in(list(free_text)) & ~own_code.is_in(usual)
    names = rows.select("code", "value_text")[worded].select(
        pl.when(too_rare).then(code).otherwise(own_code)
    )["code"]
    # In the order of their text, which is the order of a visit's tokens.
    kind = pl.Enum(pl.concat([code_names(rows["code"]), names]).unique().sort())
    positions = code_names(rows["code"]).cast(kind).to_physical().gather(rows["code"].to_physical())
    positions = positions.scatter(worded, names.cast(kind).to_physical())
    return rows.with_columns(code=enum_at(kind.categories, positions))


def scale_names(rows: pl.DataFrame, units: Units) -> pl.Series:
    """The rows' `code`, with the unit added wherever a value is not in that code's first one."""
    pairs = rows.lazy().filter(pl.col("value").is_not_null()).select("code", "unit").unique()
    others = {
        (name, code, unit or "")
        for code, unit in (pairs.collect().rows() if units else ())
        if (name := scale_name(code, unit, units.get(code, ()))) != code
    }
    if not others:
        return rows["code"]
    named = pl.DataFrame(sorted(others), ["name", "code", "unit"], orient="row")
    codes = with_more_names(rows["code"], named["name"])
    affected = rows["code"].is_in(named["code"].unique().to_list()).arg_true()
    found = rows.select("code", "unit")[affected].cast(pl.String).fill_null("")
    found = found.join(named, ["code", "unit"], "left", maintain_order="left")
    names = found["name"].fill_null(found["code"]).cast(codes.dtype)
    return enum_at(code_names(codes), codes.to_physical().scatter(affected, names.to_physical()))


def count_levels(rows: pl.DataFrame) -> pl.DataFrame:
    """How many `rows` each `code` has at each `level`."""
    counts = rows.select("code", _LEVEL).drop_nulls().group_by("code", "level").len("rows")
    return counts.cast({"code": pl.String})


def levels_by_code(counts: pl.DataFrame) -> Iterator[tuple[str, NDArray[np.float64], Indices]]:
    """Each code, its levels in rising order, and how often it has each."""
    for (code,), own in counts.sort("code", "level").group_by("code", maintain_order=True):
        yield code, own["level"].to_numpy() + 0, own["rows"].to_numpy()  # adding 0 turns -0 into 0


def inner_levels(levels: NDArray[np.float64], low: float, high: float) -> slice:
    """Those from the level of one value to that of another."""
    ends = pl.DataFrame({"value": [low, high]}).select(_LEVEL).to_series()
    return slice(np.searchsorted(levels, ends[0]), np.searchsorted(levels, ends[1], "right"))


def fit_bins(
    levels: NDArray[np.float64], rows: Indices, bins: int, inner: slice, *, numbered_alike: bool
) -> tuple[float, ...]:
    """From one code's rising levels, the upper edges of all bins but the last, all in `inner`.

    Ties make fewer bins, unless a number must mean the same rank as in the code's other units.
    """
    edges = np.searchsorted(np.cumsum(rows) * bins, np.arange(1, bins) * rows.sum())
    edges = edges.clip(inner.start, inner.stop - 1)
    if not numbered_alike:
        edges = np.unique(edges[edges < len(levels) - 1])
    return tuple(levels[edges].tolist())


def fit_scale(levels: NDArray[np.float64], rows: Indices, within: slice = slice(None)) -> Scale:
    """From one code's levels in rising order. Only those `within` can be points."""
    up_to = np.cumsum(rows) / rows.sum()
    share = rows / rows.sum()
    inner = np.arange(len(levels))[within]
    scored = inner[(up_to[inner] >= _GRID[0]) & ((up_to - share)[inner] <= 1 - _GRID[0])]
    inner = scored if len(scored) else inner[:1]  # one subject may have nearly all the rows
    ranks = (up_to - share / 2)[inner]  # tied values share their middle rank
    _, points = np.unique(np.searchsorted(_GRID, ranks), return_index=True)
    scores = (_NORMAL.inv_cdf(rank) for rank in ranks[points])
    return _extended(
        Scale(tuple(levels[inner[points]].tolist()), tuple(round(s, 3) for s in scores))
    )


def _extended(scale: Scale) -> Scale:
    """Each end carried on in a straight line to the most extreme score.

    A value beyond all of `train`, such as a grade that only another site has, must not tie with the
    nearest one.
    """
    points = list(zip(scale.values, scale.scores, strict=True))
    if len(points) < 2:
        return scale
    reach = max(len(points) // 4, 1)  # two neighbours may lie close together by chance
    ends = ((points[0], points[reach], -_TOP_SCORE), (points[-1], points[-1 - reach], _TOP_SCORE))
    for (value, score), (inner_value, inner_score), end in ends:
        if abs(score) < _TOP_SCORE and score != inner_score:
            step = (value - inner_value) / (score - inner_score)
            points.append((value + (end - score) * step, end))
    values, scores = zip(*sorted(points), strict=True)
    return Scale(values, scores)


def _rows_by_scale(rows: pl.DataFrame, units: Units) -> Iterator[tuple[str, NDArray[np.uint32]]]:
    """The name of each scale, and the positions of the rows that have a value on it."""
    valued = rows.select("value", name=scale_names(rows, units)).with_row_index().drop_nulls()
    names, positions = valued.group_by("name").agg("index").sort("name")
    return zip(names, (own.to_numpy() for own in positions), strict=True)


def normal_scores(
    rows: pl.DataFrame, scales: Mapping[str, Scale], units: Units | None = None
) -> NDArray[np.float32]:
    """Of each row's `value`. NaN where there is none, or no scale for its code and unit."""
    values, scores = rows["value"].to_numpy(), np.full(len(rows), np.nan, np.float32)
    for name, own in _rows_by_scale(rows, units or {}):
        if scale := scales.get(name):
            # Values are stored in float32, in which they must meet the scale's points exactly.
            scores[own] = np.interp(values[own], np.array(scale.values, np.float32), scale.scores)
    return scores


def token_codes(events: pl.DataFrame, bins: Bins, units: Units) -> pl.Series:
    """`CODE//Q3` for a value in its unit's third bin; the plain code with no value or no bins."""
    if not bins or events["value"].is_null().all():
        return events["code"]
    levels = _in_32_bits(events.select(_LEVEL).to_series().to_numpy())
    names = code_names(events["code"]).to_list()
    positions = events["code"].to_physical().to_numpy().astype(np.int64)
    for name, own in _rows_by_scale(events, units):
        if name in bins:
            code, edges = names[positions[own[0]]], _in_32_bits(np.array(bins[name]))
            positions[own] = len(names) + np.searchsorted(edges, levels[own])
            names += [f"{code}//Q{number}" for number in range(1, len(edges) + 2)]
    return as_enum(pl.Series("code", names)).gather(positions)


def _in_32_bits(levels: NDArray[np.float64]) -> NDArray[np.float32]:
    """Levels have so few digits that these tell them apart, and rounding moves none off an edge."""
    return levels.clip(-_LARGEST, _LARGEST).astype(np.float32)
