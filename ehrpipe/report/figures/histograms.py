"""The figures of a delivery's shape."""

import calendar
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ehrpipe.facts import Histogram
from ehrpipe.report.figures.svg import MOST_TICKS, Figure, Plot, round_levels
from ehrpipe.report.formatting import count, counted, share
from ehrpipe.results.summary import Summary

_MOST_SINGLE_VALUES = 80
_MOST_PERIODS = 64
_FEWEST_BARS = 7  # padded with empty ones, so that a lone bar does not fill the plot
# A period shorter than a year with fewer visits could give away the date of one patient's stay.
_FEWEST_VISITS_IN_A_SHORT_PERIOD = 20
_MONTHS_IN_A_PERIOD = (1, 3, *(12 * years for years in (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)))


@dataclass(frozen=True)
class Bar:
    first: int
    last: int
    count: int


def _fill(histogram: Histogram, starts: Sequence[int]) -> list[Bar]:
    return [
        Bar(first, end - 1, sum(n for value, n in histogram if first <= value < end))
        for first, end in pairwise(starts)
    ]


def median(histogram: Histogram) -> float:
    running = list(accumulate(n for _, n in histogram))
    ranks = (running[-1] - 1) // 2, running[-1] // 2
    return sum(histogram[bisect_right(running, rank)][0] for rank in ranks) / 2


def size_bars(histogram: Histogram, limit: int | None = None) -> list[Bar]:
    """One bar a value or, for a long tail, bars that double in span. One ends at `limit`."""
    least, most = min(histogram[0][0], 1), max(histogram[-1][0], limit or 1)
    if most <= _MOST_SINGLE_VALUES:
        return _fill(histogram, range(least, max(most, _FEWEST_BARS) + 2))
    anchor = limit or 1
    ends = [anchor >> halvings for halvings in reversed(range(anchor.bit_length()))]
    while ends[-1] < most:
        ends.append(2 * ends[-1])
    return _fill(histogram, [least, *(end + 1 for end in ends)])


def period_bars(visits_per_month: Histogram) -> list[Bar]:
    """Months are counted from January of the year 0."""
    first, last = visits_per_month[0][0], visits_per_month[-1][0]
    for months in _MONTHS_IN_A_PERIOD:
        periods = last // months - first // months + 1
        if periods > _MOST_PERIODS and months != _MONTHS_IN_A_PERIOD[-1]:
            continue
        spare = max(_FEWEST_BARS - periods + 1, 0) // 2
        indices = range(first // months - spare, last // months + spare + 2)
        bars = _fill(visits_per_month, [index * months for index in indices])
        if months >= 12 or not any(0 < b.count < _FEWEST_VISITS_IN_A_SHORT_PERIOD for b in bars):
            break
    return bars


def _short(number: float) -> str:
    for size, suffix in ((1e9, "bn"), (1e6, "M"), (1e3, "k")):
        if number >= max(size, 10_000):
            return f"{number / size:.3g}{suffix}"
    return count(number)


def _bar_plot(bars: Sequence[Bar]) -> Plot:
    """Bar i spans i to i + 1."""
    levels = round_levels(0, max(bar.count for bar in bars), least_step=1)
    return Plot((0, len(bars)), [(level, _short(level)) for level in levels])


def _sizes(
    title: str, histogram: Histogram, units: tuple[str, str], limit: int | None, limit_name: str
) -> Figure:
    """`units` are what is counted, and what it is counted within."""
    bars = size_bars(histogram, limit)
    plot, doubling = _bar_plot(bars), bars[-1].last > bars[-1].first
    for place, bar in enumerate(bars):
        if bar.count:
            span = count(bar.first) + f" to {count(bar.last)}" * (bar.last > bar.first)
            style = "second" if limit and bar.first > limit else "first"
            plot.bar(place, place + 1, bar.count, f"{span}: {counted(bar.count, units[1])}", style)
        if bar.last == limit:
            plot.marker(place + 1, f"{limit_name}: {limit:,}")
    caption = f"Median {count(median(histogram))}, up to {count(histogram[-1][0])}."
    if limit:
        total, over = (sum(n for value, n in histogram if value > v) for v in (-1, limit))
        caption += (
            f" Longer than {limit_name}: {count(over)} of {counted(total, units[1])}"
            f" ({share(over, total)})."
        )
    if doubling:
        every = math.ceil(len(bars) / MOST_TICKS)
        ticks = [(place + 1.0, _short(bar.last)) for place, bar in enumerate(bars)][::every]
    else:
        every = next(step for step in (1, 2, 5, 10) if len(bars) <= step * MOST_TICKS)
        ticks = [(i + 0.5, str(b.first)) for i, b in enumerate(bars) if b.first % every == 0]
    titles = (units[0].capitalize() + " (each step doubles)" * doubling, units[1].capitalize())
    return plot.figure(title, caption, ticks, titles)


def _period_name(first_month: int, months: int) -> str:
    year, month = divmod(first_month, 12)
    if months >= 12:
        return str(year)
    return f"{calendar.month_abbr[month + 1] if months == 1 else f'Q{month // 3 + 1}'} {year}"


def _volume(visits_per_month: Histogram) -> Figure:
    bars = period_bars(visits_per_month)
    plot, months = _bar_plot(bars), bars[0].last - bars[0].first + 1
    period = {1: "month", 3: "quarter", 12: "year"}.get(months, f"{months // 12} years")
    for place, bar in enumerate(bars):
        if bar.count:
            name = "From " * (months > 12) + _period_name(bar.first, months)
            tip = f"{name}: {counted(bar.count, 'visits')}"
            plot.bar(place, place + 1, bar.count, tip, "first")
    steps = (1, 2, 3, 6, 12, 24) if months == 1 else (1, 2, 4, 12) if months == 3 else (1, 2, 5, 10)
    every = next((step for step in steps if len(bars) <= 7 * step), steps[-1])
    # A bar of one named period is labelled at its middle, and one of many years at its start.
    ticks = [
        (place + 0.5 * (months <= 12), _period_name(bar.first, months))
        for place, bar in enumerate(bars)
        if bar.first // months % every == 0
    ]
    title, most = "Volume over time", max(bar.count for bar in bars)
    caption = f"Visits per {period}, by their end; {count(most)} at most."
    if visits_per_month[-1][0] - visits_per_month[0][0] > 12 * 50:
        caption += " So long a span can come from shifted or placeholder dates."
    return plot.figure(title, caption, ticks, ("End of visit", "Visits"))


def shapes(summary: Summary) -> list[Figure]:
    histograms, window, figures = summary.histograms or {}, summary.max_length, []
    in_steps = "step_days" in summary.task or not summary.task["at_visit_ends"]
    one = "step" if in_steps else "visit"
    if found := histograms.get("visits_per_subject"):
        title = f"{one.capitalize()}s per subject"
        figures.append(_sizes(title, found, (f"{one}s", "subjects"), None, ""))
    if found := histograms.get("tokens_per_visit"):
        cap = window // 2 if found[-1][0] > window // 2 else None
        units = ("tokens", f"{one}s")
        figures.append(_sizes(f"Tokens per {one}", found, units, cap, "half the window"))
    if found := histograms.get("tokens_per_subject"):
        title = "Sequence length against the window"
        figures.append(_sizes(title, found, ("tokens", "subjects"), window, "the window"))
    if found := histograms.get("visits_per_month"):
        figures.append(_volume(found))
    return figures
