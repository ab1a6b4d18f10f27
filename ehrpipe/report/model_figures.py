"""The figures of a model: its decision curve, risk groups, calibration and learning curves."""

import math
from collections.abc import Sequence
from itertools import pairwise

from markupsafe import Markup

from ehrpipe.facts import End, Epoch, Estimate, Horizon, ModelFacts, RiskGroup, RiskGroups
from ehrpipe.report.figures import (
    INCIDENCE_AXES,
    MOST_TICKS,
    day_ticks,
    observed_steps,
    percent_ticks,
    stairs,
)
from ehrpipe.report.formatting import count, counted, days, percent, rate
from ehrpipe.report.svg import Figure, Plot, Point, element, picture, round_levels

# By the number of groups, lowest risk first.
_GROUPS = {
    1: (("first", "All"),),
    2: (("first", "Lower"), ("second", "Higher")),
    3: (("first", "Lowest"), ("third", "Middle"), ("second", "Highest")),
    4: (("first", "Lowest"), ("third", "Low"), ("fourth", "High"), ("second", "Highest")),
}
_PHASES = {
    "survival": "Learning curves: survival",
    "pretraining": "Learning curves: masked-code pretraining",
}

# A threshold, with the net benefit of the model and that of alerting on all.
Benefit = tuple[float, Estimate, Estimate]


class DrawnGroup(RiskGroup):
    style: str
    name: str
    curve: list[Estimate]  # as far as it is drawn


def _down_to(floor: float, points: Sequence[Point]) -> list[Point]:
    """A falling line, up to where it leaves the plot."""
    inside = [point for point in points if point[1] >= floor]
    for (x, y), (next_x, next_y) in pairwise(points):
        if y >= floor > next_y:
            return [*inside, (x + (next_x - x) * (y - floor) / (y - next_y), floor)]
    return inside


def _useful_thresholds(curve: Sequence[Benefit]) -> str:
    """The longest run of thresholds at which even the low end of the interval beats both rivals."""
    runs: list[list[str]] = [[]]
    for threshold, model, everyone in curve:
        if model["low"] > max(everyone["value"], 0):
            runs[-1].append(rate(threshold))
        elif runs[-1]:
            runs.append([])
    if not (run := max(runs, key=len)):
        return "At no threshold is the model clearly better than alerting on all or on none."
    span = " to ".join(dict.fromkeys((run[0], run[-1])))
    return f"The model clearly beats alerting on all and on none at {span}."


def decision_curve(horizon: Horizon) -> Figure | None:
    curve = [
        (row["threshold"], row["net_benefit"], row["net_benefit_of_all"])
        for row in horizon["decision_curve"]
        if row["net_benefit"] and row["net_benefit_of_all"]
    ]
    if len(curve) < 2:
        return None

    def points(end: End) -> list[Point]:
        return [(threshold, 100 * benefit[end]) for threshold, benefit, _ in curve]

    model = points("value")
    everyone = [(threshold, 100 * benefit["value"]) for threshold, _, benefit in curve]
    top = max(y for _, y in (*everyone, *points("high"), (0, 0.01)))
    levels = round_levels(min(-top / 10, *(y for _, y in model)), top)
    ticks = percent_ticks(curve[-1][0])
    plot = Plot((0, ticks[-1][0]), [(y, f"{y:g}") for y in levels], width=310, height=270)
    low = [(x, max(y, levels[0])) for x, y in points("low")]
    plot.band(low, points("high"), "first")
    plot.line([(0, 0), (ticks[-1][0], 0)], "guide")
    plot.line(_down_to(levels[0], everyone), "second")
    plot.line(model, "first")
    title, caption = f"Decision curve at {days([horizon['days']])}", _useful_thresholds(curve)
    legend = [("first", "Model"), ("second", "All"), ("guide", "None")]
    return plot.figure(title, caption, ticks, ("Threshold", "Net benefit per 100"), legend)


def risk_groups(curves: RiskGroups) -> list[DrawnGroup]:
    found: list[DrawnGroup] = []
    for (style, name), group in zip(_GROUPS[len(curves["groups"])], curves["groups"], strict=True):
        curve = [point for point in group["observed"][: observed_steps(group["at_risk"])] if point]
        found.append({**group, "style": style, "name": name, "curve": curve})
    return found


def incidence_by_risk(curves: RiskGroups) -> Figure | None:
    groups, grid = [group for group in risk_groups(curves) if group["curve"]], curves["days"]
    if not groups:
        return None
    plot = Plot((0, grid[-1]), percent_ticks(max(group["curve"][-1]["high"] for group in groups)))

    def line(group: DrawnGroup, end: End) -> list[Point]:
        return stairs(grid, [point[end] for point in group["curve"]])

    for group in groups:
        plot.band(line(group, "low"), line(group, "high"), group["style"])
    for group in groups:
        plot.line(line(group, "value"), group["style"])
    title, highest = "Observed incidence by risk group", groups[-1]
    risk, day = highest["curve"][-1]["value"], grid[len(highest["curve"]) - 1]
    caption = (
        f"Aalen-Johansen, with 95% bands. The group “{highest['name']}” reaches "
        f"{percent(risk)}% by day {count(round(day))}."
    )
    legend = [(group["style"], group["name"]) for group in groups]
    return plot.figure(title, caption, day_ticks(grid, grid), INCIDENCE_AXES, legend)


def calibration(horizon: Horizon) -> Figure:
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
    return plot.figure(title, caption, ticks, ("Predicted risk", "Observed risk"))


def _learning_curve(phase: str, epochs: Sequence[Epoch], kept: int | None) -> Figure:
    train = [(epoch["epoch"], epoch["train_loss"]) for epoch in epochs]
    tuning = [(e["epoch"], e["tuning_loss"]) for e in epochs if e["tuning_loss"] is not None]
    series = {("first", "train"): train} | ({("second", "tuning"): tuning} if tuning else {})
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
    title = _PHASES[phase]
    caption = f"Loss after {counted(len(epochs), 'epochs')}: {last}."
    every = math.ceil(len(epochs) / MOST_TICKS)
    ticks = [(float(epoch), str(epoch)) for epoch in range(every, len(epochs) + 1, every)]
    return plot.figure(title, caption, ticks, ("Epoch", "Loss"), list(series))


def learning_curves(model: ModelFacts) -> list[Figure]:
    phases: dict[str, list[Epoch]] = {}
    for epoch in model["epochs"]:
        phases.setdefault(epoch["phase"], []).append(epoch)
    return [
        _learning_curve(phase, epochs, model["best_epoch"] if phase == "survival" else None)
        for phase, epochs in phases.items()
    ]


def difference(found: Estimate, horizons: Sequence[Horizon]) -> Markup:
    """One row of a forest plot, on a scale that all the horizons' rivals share."""
    rivals = [rival for h in horizons for rival in (*h["members"], *h["baselines"])]
    gains = [rival["auc_difference"] for rival in rivals if rival["auc_difference"]]
    ends = [0, *(end for gain in gains for end in (gain["low"], gain["value"], gain["high"]))]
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
