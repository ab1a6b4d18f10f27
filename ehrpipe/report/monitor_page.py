"""The monitor's report: accuracy, calibration and volume over time."""

from collections.abc import Callable, Sequence
from datetime import date, timedelta
from functools import partial

import polars as pl

from ehrpipe.evaluation.monitoring import Monitored, Stretch, Watched
from ehrpipe.facts import Estimate
from ehrpipe.report.figures.svg import Figure, Plot, Point, Tick, round_levels
from ehrpipe.report.formatting import counted, estimate
from ehrpipe.report.page import template
from ehrpipe.report.small_counts import coarse, notice

_WIDTH, _HEIGHT = 380, 230
_MOST_TICKS = 5
_MOST_MODELS = 12
_TICKS = {"1d": "%d %b", "1w": "%d %b", "1mo": "%b %Y", "1q": "%b %Y", "6mo": "%b %Y", "1y": "%Y"}
_AXIS = "Date of the landmark"


def _span(first: date, last: date) -> Point:
    return first.toordinal(), last.toordinal() + 1


def _date_ticks(first: date, last: date) -> list[Tick]:
    ticks: list[Tick] = []
    for every, spelling in _TICKS.items():
        days = pl.date_range(first, last + timedelta(days=1), eager=True)
        days = days.filter(days == days.dt.truncate(every))
        ticks = [(day.toordinal(), f"{day:{spelling}}") for day in days]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks[:: len(ticks) // (_MOST_TICKS + 1) + 1]


def _plot(one: Watched, levels: Sequence[float]) -> tuple[Plot, Callable[..., Figure]]:
    """An empty plot, and the function that finishes it."""
    ends = one.periods[0].first, one.periods[-1].last
    plot = Plot(_span(*ends), [(level, f"{level:,g}") for level in levels], _WIDTH, _HEIGHT)
    return plot, partial(plot.figure, x_ticks=_date_ticks(*ends))


def _course(
    one: Watched,
    title: str,
    measure: str,
    points: Sequence[tuple[Stretch, Estimate]],
    limits: Sequence[Sequence[float]],
) -> Figure | None:
    """`limits` has the height of each limit at each of the periods."""
    if not points:
        return None
    heights = [end for _, found in points for end in (found["low"], found["high"])]
    heights += [height for limit in limits for height in limit]
    plot, finished = _plot(one, round_levels(min(heights), max(heights)))
    for limit in limits:
        steps = zip(one.periods, limit, strict=True)
        plot.line([(x, y) for own, y in steps for x in _span(own.first, own.last)], "guide")
    for own, found in points:
        middle = sum(_span(own.first, own.last)) / 2
        plot.line([(middle, found["low"]), (middle, found["high"])], "first thin")
        tip = f"{own.first} to {own.last}: {estimate(found, 2)}"
        plot.dot((middle, found["value"]), tip, "first")
    caption = f"The latest is {estimate(points[-1][1], 2)}."
    legend = [("first", f"By {one.period}, with 95% interval"), ("guide", "Limit")]
    return finished(title, caption, axes=(_AXIS, measure), legend=legend)


def _volume(one: Watched, min_count: int) -> Figure:
    counts = [coarse(own.landmarks, min_count) for own in one.periods]
    plot, finished = _plot(one, round_levels(0, max(counts), 1))
    for own, count in zip(one.periods, counts, strict=True):
        tip = f"{own.first} to {own.last}: {count:,}"
        plot.bar(*_span(own.first, own.last), count, tip, "first")
    total = coarse(sum(own.landmarks for own in one.periods), min_count)
    caption = f"{counted(total, 'landmarks')} in all, by {one.period}."
    return finished("Volume", caption, axes=(_AXIS, "Landmarks scored"))


def _figures(found: Monitored, min_count: int, one: Watched) -> list[Figure | None]:
    shown = [own for own in one.periods if not 0 < own.outcomes < min_count]
    aucs = [(own, own.auc) for own in shown if own.auc]
    ratios = [(own, own.observed_expected) for own in shown if own.observed_expected]
    allowed = found.limits.min_observed_expected, found.limits.max_observed_expected
    level = [[limit] * len(one.periods) for limit in allowed]
    return [
        _course(one, "Accuracy", "AUC", aucs, [[own.least_auc for own in one.periods]]),
        _course(one, "Calibration", "Observed over expected", ratios, level),
        _volume(one, min_count),
    ]


def render_monitor(found: Monitored, min_count: int = 1) -> str:
    return template("monitor.html").render(
        found=found,
        models=found.models[-_MOST_MODELS:],
        drawn=partial(_figures, found, min_count),
        coarse=partial(coarse, limit=min_count),
        min_count=min_count,
        rounding=notice(min_count),
    )
