"""Table 1: the subjects at their first landmark, by split and by outcome.

With `report.min_count`, shares are made of the rounded counts. A standardised difference would be
noise if it were, so it keeps its digits, as metrics do, and is left out where a count is small.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrpipe.evaluation.attributes import MOST_VALUES
from ehrpipe.evaluation.censoring import Flags, Floats, Outcomes
from ehrpipe.report.formatting import count, decimal, in_brackets
from ehrpipe.report.small_counts import coarse
from ehrpipe.results.characteristics import Characteristics
from ehrpipe.tensors.labels import CENSORED, NOT_AT_RISK, outcome_columns
from ehrpipe.tensors.shards import SEXES, SPLITS

# A value with no more levels is counted by level: the mean of a 0 or 1 is a count in disguise.
MOST_LEVELS = 5


@dataclass(frozen=True)
class Line:
    """A flag or a number for each subject. A number is NaN where it is missing."""

    name: str
    code: str
    statistic: str
    values: Flags | Floats


def _number(value: float) -> str:
    places = 2 - math.floor(math.log10(abs(value))) if value else 1
    return decimal(value, min(max(places, 0), 6))


def _cell(line: Line, rows: Flags, limit: int) -> tuple[str, tuple[float, float] | None]:
    """Its text, and the mean and variance that a standardised difference is made of."""
    own = line.values[rows]
    if own.dtype == bool:
        some, whole = coarse(int(own.sum()), limit), coarse(len(own), limit)
        text = count(some) + in_brackets(some, whole)
        if not len(own) or any(0 < side < limit for side in (own.sum(), len(own) - own.sum())):
            return text, None
        return text, (float(own.mean()), float(own.var()))
    own = own[~np.isnan(own)]
    if len(own) < max(limit, 2):
        return "", None
    if line.statistic.startswith("median"):
        low, median, high = map(_number, np.quantile(own, [0.25, 0.5, 0.75]))
        return f"{median} ({low} to {high})", None
    mean, variance = float(own.mean()), float(own.var(ddof=1))
    return f"{_number(mean)} ({_number(math.sqrt(variance))})", (mean, variance)


def _difference(one: tuple[float, float] | None, other: tuple[float, float] | None) -> str:
    if not (one and other and one[1] + other[1]):
        return ""
    return f"{abs(one[0] - other[0]) / math.sqrt((one[1] + other[1]) / 2):.2f}"


def _spread(name: str, code: str, values: Floats) -> list[Line]:
    return [Line(name, code, what, values) for what in ("mean (SD)", "median (IQR)")]


def _lines(found: Characteristics) -> Iterator[Line]:
    landmarks = found.landmarks
    yield from _spread("Age, years", "", landmarks["age"].cast(pl.Float64).to_numpy())
    for sex in (*SEXES[1:], SEXES[0]):
        yield Line(f"Sex: {sex}", "", "n (%)", (landmarks["sex"] == sex).to_numpy())
    for name in found.indices:
        yield from _spread(f"Index: {name}", "", landmarks[name].cast(pl.Float64).to_numpy())
    for name, column in found.attributes.items():
        texts = landmarks[column].cast(pl.String).alias("text")
        levels = texts.drop_nulls().value_counts().sort("count", "text", descending=[True, False])
        for level in levels.filter(pl.col("count") > 1)["text"][:MOST_VALUES]:
            yield Line(f"{name}: {level}", "", "n (%)", texts.eq_missing(level).to_numpy())
        yield Line(name, "", "missing, n (%)", texts.is_null().to_numpy())
    for (code, name), own in found.results.group_by("code", "name", maintain_order=True):
        rows, values = own["row"].to_numpy(), np.full(len(landmarks), np.nan)
        if own["value"].is_null().all():
            yield Line(name, code, "n (%)", np.isin(np.arange(len(landmarks)), rows))
            continue
        values[rows] = own["value"].to_numpy()
        unit = own["unit"].drop_nulls().mode().min()
        name += f", {unit!s}" if unit else ""
        if len(levels_found := np.unique(values[~np.isnan(values)])) <= MOST_LEVELS:
            yield from (Line(f"{name}: {v:g}", code, "n (%)", values == v) for v in levels_found)
        else:
            yield from _spread(name, code, values)
        yield Line(name, code, "missing, n (%)", np.isnan(values))


def _may_be_named(line: Line, subject: pl.Series, limit: int) -> bool:
    """A code or a level that few subjects have could point to them."""
    if line.statistic.startswith("missing"):
        return True
    has_it = line.values if line.values.dtype == bool else ~np.isnan(line.values)
    return subject.filter(has_it).n_unique() >= limit


def _table(
    found: Characteristics,
    groups: Mapping[str, Flags],
    pairs: Sequence[tuple[str, str]],
    limit: int,
) -> pl.DataFrame:
    sizes = (count(coarse(int(rows.sum()), limit)) for rows in groups.values())
    table = [["Subjects", "", "n", *sizes, *("" for _ in pairs)]]
    lines, subject = list(_lines(found)), found.landmarks["subject_id"]
    lines = [line for line in lines if _may_be_named(line, subject, limit)]
    named = {line.code for line in lines if not line.statistic.startswith("missing")}
    for line in (line for line in lines if line.code in named):
        cells = {name: _cell(line, rows, limit) for name, rows in groups.items()}
        differences = (_difference(cells[one][1], cells[other][1]) for one, other in pairs)
        texts = (text for text, _ in cells.values())
        table.append([line.name, line.code, line.statistic, *texts, *differences])
    compared = (f"SMD, {one} against {other}" for one, other in pairs)
    columns = ["characteristic", "code", "statistic", *groups, *compared]
    return pl.DataFrame(table, columns, orient="row")


def by_split(found: Characteristics, limit: int) -> pl.DataFrame:
    split = found.landmarks["split"].to_numpy()
    groups = {name: split == name for name in SPLITS if name in split}
    first, *others = groups
    everyone = {"all": np.ones(len(split), bool)} if others else {}
    return _table(found, everyone | groups, [(other, first) for other in others], limit)


def by_outcome(found: Characteristics, number: int, days: float, limit: int) -> pl.DataFrame:
    """Those with a competing event are without the outcome. The censored are neither."""
    duration, event = (found.landmarks[name].to_numpy() for name in outcome_columns(number))
    known = Outcomes(duration, event, days)
    censored = (event == CENSORED) & ~known.is_event_free
    without = (event != NOT_AT_RISK) & ~known.is_case & ~censored
    groups = {"with the outcome": known.is_case, "without": without, "censored early": censored}
    return _table(found, groups, [("with the outcome", "without")], limit)
