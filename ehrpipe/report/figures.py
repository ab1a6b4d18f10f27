"""The report's figures. A caption gives the figure's main numbers, for those who cannot see it."""

import calendar
import math
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from ehrpipe.report import bins
from ehrpipe.report.bins import Bar, Histogram
from ehrpipe.report.formatting import Facts, Few, count, counted, days, share
from ehrpipe.report.svg import Plot, Point, Tick, element, picture, round_levels
from ehrpipe.results.summary import Summary

_MOST_TICKS = 10
_PHASES = {
    "survival": "Learning curves: survival",
    "pretraining": "Learning curves: masked-code pretraining",
}


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    svg: Markup
    legend: Sequence[tuple[str, str]] = ()  # style and name


def _short(number: float) -> str:
    for size, suffix in ((1e9, "bn"), (1e6, "M"), (1e3, "k")):
        if number >= max(size, 10_000):
            return f"{number / size:.3g}{suffix}"
    return count(number)


def percent_ticks(most: float) -> list[Tick]:
    return [(level, f"{100 * level:g}%") for level in round_levels(0, min(most, 1) or 0.01)]


def _bar_plot(bars: Sequence[Bar]) -> Plot:
    """Bar i spans i to i + 1."""
    levels = round_levels(0, max(bar.count for bar in bars), least_step=1)
    return Plot((0, len(bars)), [(level, _short(level)) for level in levels])


def _sizes(
    title: str, histogram: Histogram, units: tuple[str, str], limit: int | None, limit_name: str
) -> Figure:
    """`units` are what is counted, and what it is counted within."""
    bars = bins.size_bars(histogram, limit)
    plot, doubling = _bar_plot(bars), bars[-1].last > bars[-1].first
    for place, bar in enumerate(bars):
        if bar.count:
            span = count(bar.first) + f" to {count(bar.last)}" * (bar.last > bar.first)
            style = "second" if limit and bar.first > limit else "first"
            plot.bar(place, place + 1, bar.count, f"{span}: {counted(bar.count, units[1])}", style)
        if bar.last == limit:
            plot.marker(place + 1, f"{limit_name}: {limit:,}")
    caption = f"Median {count(bins.median(histogram))}, up to {count(histogram[-1][0])}."
    if limit:
        total, over = (sum(n for value, n in histogram if value > v) for v in (-1, limit))
        caption += (
            f" Longer than {limit_name}: {count(over)} of {counted(total, units[1])}"
            f" ({share(over, total)})."
        )
    if doubling:
        every = math.ceil(len(bars) / _MOST_TICKS)
        ticks = [(place + 1.0, _short(bar.last)) for place, bar in enumerate(bars)][::every]
    else:
        every = next(step for step in (1, 2, 5, 10) if len(bars) <= step * _MOST_TICKS)
        ticks = [(i + 0.5, str(b.first)) for i, b in enumerate(bars) if b.first % every == 0]
    titles = (units[0].capitalize() + " (each step doubles)" * doubling, units[1].capitalize())
    return Figure(title, caption, plot.draw(ticks, titles, f"{title}. {caption}"))


def _period_name(first_month: int, months: int) -> str:
    year, month = divmod(first_month, 12)
    if months >= 12:
        return str(year)
    return f"{calendar.month_abbr[month + 1] if months == 1 else f'Q{month // 3 + 1}'} {year}"


def _volume(visits_per_month: Histogram) -> Figure:
    bars = bins.period_bars(visits_per_month)
    plot, months = _bar_plot(bars), bars[0].last - bars[0].first + 1
    period = {1: "month", 3: "quarter", 12: "year"}.get(months, f"{months // 12} years")
    for place, bar in enumerate(bars):
        if bar.count:
            name = "From " * (months > 12) + _period_name(bar.first, months)
            plot.bar(
                place, place + 1, bar.count, f"{name}: {counted(bar.count, 'visits')}", "first"
            )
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
    return Figure(
        title, caption, plot.draw(ticks, ("End of visit", "Visits"), f"{title}. {caption}")
    )


def shapes(summary: Summary) -> list[Figure]:
    histograms, window, figures = summary.histograms or {}, summary.max_length, []
    # A landmark that is no visit's end has a record of its own, and those are what was counted.
    each = "subject" if summary.task.get("at_visit_ends", True) else "landmark"
    if found := histograms.get("visits_per_subject"):
        figures.append(_sizes(f"Visits per {each}", found, ("visits", f"{each}s"), None, ""))
    if found := histograms.get("tokens_per_visit"):
        cap = window // 2 if found[-1][0] > window // 2 else None
        units = ("tokens", "visits")
        figures.append(_sizes("Tokens per visit", found, units, cap, "half the window"))
    if found := histograms.get("tokens_per_subject"):
        title = "Sequence length against the window"
        figures.append(_sizes(title, found, ("tokens", f"{each}s"), window, "the window"))
    if found := histograms.get("visits_per_month"):
        figures.append(_volume(found))
    return figures


def observed_steps(at_risk: Sequence[int]) -> int:
    """How many of a curve's points to draw.

    Past the last landmark at risk, a flat line would claim what nobody observed. Among a hidden
    few, a step would show a single event.
    """
    return min(sum(bool(n) and not isinstance(n, Few) for n in at_risk) + 1, len(at_risk))


def day_marks(grid: Sequence[float]) -> list[int]:
    """Numbers at risk are known on the grid alone, so ticks are grid points: whole days if any."""
    parts = next((parts for parts in (6, 5, 4, 7) if grid[-1] % parts == 0), 4)
    return [round(part * (len(grid) - 1) / parts) for part in range(parts + 1)]


def incidences(summary: Summary) -> list[Figure]:
    """One for each outcome. Format 1 has a single one, with death competing."""
    outcomes = summary.by_outcome or [{"incidence": summary.incidence}]
    drawn = (incidence(each, each["name"] if len(outcomes) > 1 else None) for each in outcomes)
    return [figure for figure in drawn if figure]


def incidence(outcome: Facts, name: str | None = None) -> Figure | None:
    curves, rival = outcome.get("incidence") or {}, outcome.get("competing") or "death"
    if "outcome" not in curves:
        return None
    grid, at_risk = curves["days"], curves["at_risk"]
    known = observed_steps(at_risk)
    causes = [
        cause
        for cause in (
            ("outcome", "first", "Outcome"),
            ("competing", "second", f"{rival.capitalize()} first"),
        )
        if cause[0] in curves
    ]
    most = max(curves[key][-1] for key, _, _ in causes)
    plot = Plot((0, grid[-1]), percent_ticks(most))
    for key, style, _ in causes:
        risks = curves[key]
        corners = [(grid[i], risks[j]) for i in range(1, known) for j in (i - 1, i)]
        plot.line([(0, 0), (0, risks[0]), *corners], style)
    marks = day_marks(grid)
    title = f"Cumulative incidence: {name}" if name else "Cumulative incidence"
    caption = (
        f"The outcome follows {share(curves['outcome'][known - 1], 1)} of landmarks by day"
        f" {count(grid[known - 1])} (Aalen-Johansen, all splits)."
    )
    svg = plot.draw(
        [(grid[mark], count(grid[mark])) for mark in marks],
        ("Days since the landmark", "Cumulative incidence"),
        f"{title}. {caption}",
        [(grid[mark], count(at_risk[mark])) for mark in marks],
    )
    legend = [(style, name) for _, style, name in causes] if len(causes) > 1 else []
    return Figure(title, caption, svg, legend)


def calibration(horizon: Facts) -> Figure:
    groups, title = horizon["calibration"], f"Calibration at {days([horizon['days']])}"
    points: list[Point] = [(group["predicted"], group["observed"]) for group in groups]
    ticks = percent_ticks(max(map(max, points)))
    top = ticks[-1][0]
    plot = Plot((0, top), ticks, width=310, height=292)
    plot.line([(0, 0), (top, top)], "guide")
    plot.line(points, "first thin")
    tips = [f"predicted {x:.1%}, observed {y:.1%}" for x, y in points]
    for point, tip, group in zip(points, tips, groups, strict=True):
        plot.dot(point, f"{counted(group['landmarks'], 'landmarks')}: {tip}", "first")
    caption = f"{counted(len(groups), 'groups')} by risk. In the highest: {tips[-1]}."
    svg = plot.draw(ticks, ("Predicted risk", "Observed risk"), f"{title}. {caption}")
    return Figure(title, caption, svg)


def _learning_curve(phase: str, epochs: Sequence[Facts], kept: int | None) -> Figure:
    series = {
        (style, name): [(epoch["epoch"], epoch[key]) for epoch in epochs if epoch[key] is not None]
        for key, style, name in (
            ("train_loss", "first", "train"),
            ("tuning_loss", "second", "tuning"),
        )
    }
    series = {key: points for key, points in series.items() if points}
    losses = [loss for points in series.values() for _, loss in points]
    levels = round_levels(min(losses), max(losses))
    plot = Plot((0.5, len(epochs) + 0.5), [(level, f"{level:g}") for level in levels])
    if kept:
        plot.marker(kept, "weights kept")
    for (style, name), points in series.items():
        plot.line(points, style)
        for epoch, loss in points:
            plot.dot((epoch, loss), f"Epoch {epoch}: {loss:.4f} on {name}", style)
    last = ", ".join(f"{points[-1][1]:.4f} on {name}" for (_, name), points in series.items())
    title = _PHASES.get(phase, f"Learning curves: {phase}")
    caption = f"Loss after {counted(len(epochs), 'epochs')}: {last}."
    every = math.ceil(len(epochs) / _MOST_TICKS)
    ticks = [(float(epoch), str(epoch)) for epoch in range(every, len(epochs) + 1, every)]
    return Figure(
        title, caption, plot.draw(ticks, ("Epoch", "Loss"), f"{title}. {caption}"), list(series)
    )


def learning_curves(model: Facts) -> list[Figure]:
    phases: dict[str, list[Facts]] = {}
    for epoch in model["epochs"]:
        phases.setdefault(epoch["phase"], []).append(epoch)
    return [
        _learning_curve(phase, epochs, model["best_epoch"] if phase == "survival" else None)
        for phase, epochs in phases.items()
    ]


def difference(found: Facts, horizons: Sequence[Facts]) -> Markup:
    """One row of a forest plot, on a scale that all the horizons' rivals share."""
    rivals = [rival for h in horizons for rival in (*h.get("members", ()), *h["baselines"])]
    gains = [rival["auc_difference"] for rival in rivals if rival["auc_difference"]]
    ends = [0, *(gain[end] for gain in gains for end in ("low", "value", "high"))]
    least, span = min(ends), max(ends) - min(ends) or 1
    zero, low, value, high = (
        6 + 148 * (x - least) / span for x in (0, found["low"], found["value"], found["high"])
    )
    parts = [
        element("line", x1=zero, x2=zero, y1=0, y2=20, style="axis"),
        element("line", x1=low, x2=high, y1=10, y2=10, style="line first"),
        element("circle", cx=value, cy=10, r=3.5, style="first"),
    ]
    return picture(parts, 160, 20, "The interval, drawn against no difference", "forest")
