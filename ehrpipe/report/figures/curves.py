"""The figures of outcomes and of a model."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from markupsafe import Markup

from ehrpipe.evaluation.calibration_fit import Curve
from ehrpipe.facts import (
    AlarmFigures,
    ComparedScore,
    End,
    Epoch,
    Estimate,
    Horizon,
    Incidence,
    ModelFacts,
    Pretraining,
    RiskGroup,
    RiskGroups,
    Threshold,
)
from ehrpipe.report.figures.svg import (
    MOST_TICKS,
    Figure,
    Plot,
    Point,
    Tick,
    element,
    picture,
    round_levels,
)
from ehrpipe.report.formatting import Few, count, counted, days, percent, rate, share
from ehrpipe.results.summary import Summary

_LONGEST_AXIS_IN_HOURS_DAYS = 2
# By the number of groups, lowest risk first.
_GROUPS = {
    1: (("first", "All"),),
    2: (("first", "Lower"), ("second", "Higher")),
    3: (("first", "Lowest"), ("third", "Middle"), ("second", "Highest")),
    4: (("first", "Lowest"), ("third", "Low"), ("fourth", "High"), ("second", "Highest")),
}


def percent_ticks(most: float) -> list[Tick]:
    return [(level, f"{100 * level:g}%") for level in round_levels(0, min(most, 1) or 0.01)]


def _observed_steps(at_risk: Sequence[int]) -> int:
    """How many of a curve's points to draw.

    Past the last landmark at risk, a flat line would claim what nobody observed. Among a hidden
    few, a step would show a single event.
    """
    return min(sum(bool(n) and not isinstance(n, Few) for n in at_risk) + 1, len(at_risk))


def _clock(grid: Sequence[float]) -> tuple[str, list[float]]:
    """The unit of a curve's axis, and its grid of days in that unit."""
    if grid[-1] > _LONGEST_AXIS_IN_HOURS_DAYS:
        return "day", list(grid)
    return "hour", [round(24 * day, 3) for day in grid]


def _incidence_axes(unit: str) -> tuple[str, str]:
    return f"{unit.capitalize()}s since the landmark", "Cumulative incidence"


def _day_ticks(grid: Sequence[float], numbers: Sequence[float]) -> list[Tick]:
    """Numbers at risk are known on the grid alone, so ticks are grid points: whole days if any."""
    parts = next((parts for parts in (6, 5, 4, 7) if grid[-1] % parts == 0), 4)
    marks = (round(part * (len(grid) - 1) / parts) for part in range(parts + 1))
    return [(grid[mark], count(numbers[mark])) for mark in marks]


def _along(curve: Curve, end: End, scale: float = 1) -> list[Point]:
    return [(x, scale * found[end]) for x, found in curve]


def _stairs(grid: Sequence[float], risks: Sequence[float]) -> list[Point]:
    return [(grid[i], risks[j]) for i in range(len(risks)) for j in (max(i - 1, 0), i)]


def incidences(summary: Summary) -> dict[str, Figure | None]:
    outcomes = {each["name"]: each for each in summary.by_outcome or ()}
    return {
        name: incidence(each["incidence"], each["competing"], name if len(outcomes) > 1 else None)
        for name, each in outcomes.items()
    }


def incidence(curves: Incidence, competing: str | None, name: str | None) -> Figure | None:
    if "outcome" not in curves:
        return None
    (unit, grid), at_risk = _clock(curves["days"]), curves["at_risk"]
    known = _observed_steps(at_risk)
    causes = [(curves["outcome"], "first", "Outcome")]
    if competing and "competing" in curves:
        causes.append((curves["competing"], "second", f"{competing.capitalize()} first"))
    most = max(risks[-1] for risks, _, _ in causes)
    plot = Plot((0, grid[-1]), percent_ticks(most))
    for risks, style, _ in causes:
        plot.line([(0, 0), *_stairs(grid, risks[:known])[1:]], style)
    title = f"Cumulative incidence: {name}" if name else "Cumulative incidence"
    caption = (
        f"The outcome follows {share(curves['outcome'][known - 1], 1)} of landmarks by {unit}"
        f" {count(grid[known - 1])} (Aalen-Johansen, all splits)."
    )
    legend = [(style, name) for _, style, name in causes] if len(causes) > 1 else []
    ticks, beneath = _day_ticks(grid, grid), _day_ticks(grid, at_risk)
    return plot.figure(title, caption, ticks, _incidence_axes(unit), legend, beneath)


class DrawnGroup(RiskGroup):
    style: str
    name: str
    curve: list[Estimate]  # as far as it is drawn
    reaches: str  # where that is, as in `day 30`


def _down_to(floor: float, points: Sequence[Point]) -> list[Point]:
    """A falling line, up to where it leaves the plot."""
    inside = [point for point in points if point[1] >= floor]
    for (x, y), (next_x, next_y) in pairwise(points):
        if y >= floor > next_y:
            return [*inside, (x + (next_x - x) * (y - floor) / (y - next_y), floor)]
    return inside


def _useful_thresholds(curve: Curve, of_all: Curve) -> str:
    """The longest run of thresholds at which even the low end of the interval beats both rivals."""
    runs: list[list[str]] = [[]]
    for (threshold, model), (_, everyone) in zip(curve, of_all, strict=True):
        if model["low"] > max(everyone["value"], 0):
            runs[-1].append(rate(threshold))
        elif runs[-1]:
            runs.append([])
    if not (run := max(runs, key=len)):
        return "At no threshold is the model clearly better than alerting on all or on none."
    span = " to ".join(dict.fromkeys((run[0], run[-1])))
    return f"The model clearly beats alerting on all and on none at {span}."


def _benefits(rows: Sequence[Threshold], of: Literal["net_benefit", "net_benefit_of_all"]) -> Curve:
    return [(row["threshold"], found) for row in rows if (found := row[of])]


def decision_curve(horizon: Horizon, score: ComparedScore | None = None) -> Figure | None:
    """Beside an existing risk, it is of the landmarks that have one."""
    rows = score["model_decision_curve"] if score else horizon["decision_curve"]
    curve, of_all = _benefits(rows, "net_benefit"), _benefits(rows, "net_benefit_of_all")
    if len(curve) < 2:
        return None
    own = _benefits(score["decision_curve"], "net_benefit") if score else []
    model, everyone, existing = (_along(each, "value", 100) for each in (curve, of_all, own))
    existing, high = [at for at in existing if at[0] <= curve[-1][0]], _along(curve, "high", 100)
    top = max(y for _, y in (*everyone, *existing, *high, (0, 0.01)))
    levels = round_levels(min(-top / 10, *(y for _, y in model)), top)
    ticks = percent_ticks(curve[-1][0])
    plot = Plot((0, ticks[-1][0]), [(y, f"{y:g}") for y in levels], width=310, height=270)
    plot.band([(x, max(y, levels[0])) for x, y in _along(curve, "low", 100)], high, "first")
    plot.line([(0, 0), (ticks[-1][0], 0)], "guide")
    plot.line(_down_to(levels[0], everyone), "second")
    plot.line(model, "first")
    title = f"Decision curve at {days([horizon['days']])}"
    legend = [("first", "Model"), ("second", "All"), ("guide", "None")]
    if score:
        plot.line([(x, max(y, levels[0])) for x, y in existing], "third")
        title, legend = f"{title}, beside “{score['name']}”", [*legend, ("third", score["name"])]
    caption = _useful_thresholds(curve, of_all)
    return plot.figure(title, caption, ticks, ("Threshold", "Net benefit per 100"), legend)


def risk_groups(curves: RiskGroups) -> list[DrawnGroup]:
    found: list[DrawnGroup] = []
    unit, grid = _clock(curves["days"])
    for (style, name), group in zip(_GROUPS[len(curves["groups"])], curves["groups"], strict=True):
        curve = [point for point in group["observed"][: _observed_steps(group["at_risk"])] if point]
        reaches = f"{unit} {count(round(grid[len(curve) - 1]))}" if curve else ""
        found.append({**group, "style": style, "name": name, "curve": curve, "reaches": reaches})
    return found


def incidence_by_risk(curves: RiskGroups) -> Figure | None:
    groups = [group for group in risk_groups(curves) if group["curve"]]
    unit, grid = _clock(curves["days"])
    if not groups:
        return None
    plot = Plot((0, grid[-1]), percent_ticks(max(group["curve"][-1]["high"] for group in groups)))

    def line(group: DrawnGroup, end: End) -> list[Point]:
        return _stairs(grid, [point[end] for point in group["curve"]])

    for group in groups:
        plot.band(line(group, "low"), line(group, "high"), group["style"])
    for group in groups:
        plot.line(line(group, "value"), group["style"])
    title, highest = "Observed incidence by risk group", groups[-1]
    risk = highest["curve"][-1]["value"]
    caption = (
        f"Aalen-Johansen, with 95% bands. The group “{highest['name']}” reaches "
        f"{percent(risk)}% by {highest['reaches']}."
    )
    legend = [(group["style"], group["name"]) for group in groups]
    return plot.figure(title, caption, _day_ticks(grid, grid), _incidence_axes(unit), legend)


def calibration(horizon: Horizon, curve: Curve = (), of: str = "") -> Figure:
    groups, whose = horizon["calibration"], f" of “{of}”" if of else ""
    title = f"Calibration{whose} at {days([horizon['days']])}"
    points: list[Point] = [(group["predicted"], group["observed"]) for group in groups]
    smooth, high = _along(curve, "value"), _along(curve, "high")
    most, reach = max(map(max, (*points, *smooth))), max((y for _, y in high), default=0)
    ticks = percent_ticks(max(most, min(reach, 1.5 * most)))  # a wider band is cut off
    top = ticks[-1][0]
    plot = Plot((0, top), ticks, width=310, height=292)
    plot.line([(0, 0), (top, top)], "guide")
    style, legend = "first", []
    if curve:
        plot.band(_along(curve, "low"), high, "first")
        plot.line(smooth, "first")
        style, legend = "second", [("first", "Smooth, with 95% band"), ("second dots", "Groups")]
    else:
        plot.line(points, "first thin")
    tips = [f"predicted {x:.1%}, observed {y:.1%}" for x, y in points]
    for point, tip, group in zip(points, tips, groups, strict=True):
        plot.dot(point, f"{counted(group['landmarks'], 'landmarks')}: {tip}", style)
    caption = f"{counted(len(groups), 'groups')} by risk. In the highest: {tips[-1]}."
    return plot.figure(title, caption, ticks, ("Predicted risk", "Observed risk"), legend)


def against_risk(horizon: Horizon, score: ComparedScore) -> list[Figure | None]:
    """The calibration and the decision curve of an existing score that is a risk."""
    if not score.get("calibration"):
        return []
    own = calibration({**horizon, "calibration": score["calibration"]}, of=score["name"])
    return [own, decision_curve(horizon, score)]


def _workloads(rows: Sequence[AlarmFigures]) -> list[tuple[float, float, float]]:
    """Alerts per 100 patient-days, the share caught and the threshold."""
    return sorted(
        (row["alerts_per_100_days"]["value"], row["caught"]["value"], row["threshold"])
        for row in rows
        if row["alerts"] and row["alerts_per_100_days"] and row["caught"]
    )


def workload_curve(horizon: Horizon) -> Figure | None:
    rows = horizon["alarms"]["thresholds"]
    model = _workloads(rows)
    clock = _workloads([row["clock"] for row in rows if row["clock"]])
    if len(model) < 2:
        return None
    levels = round_levels(0, max(alerts for alerts, _, _ in model + clock))
    ticks = percent_ticks(max(caught for _, caught, _ in model + clock))
    plot = Plot((0, levels[-1]), ticks, width=310, height=270)
    series = [("first", "Model", model), *([("second", "Time in stay", clock)] if clock else [])]
    for style, name, points in series:
        plot.line([point[:2] for point in points], style)
        for alerts, caught, _ in points:
            tip = f"{name}: {percent(alerts / 100)} alerts catch {percent(caught)}%"
            plot.dot((alerts, caught), tip, style)
    alerts, caught, threshold = max(model, key=lambda point: point[1])
    caption = (
        f"The most is {percent(caught)}%, from a risk of {rate(threshold)}, with "
        f"{percent(alerts / 100)} alerts per 100 patient-days."
    )
    return plot.figure(
        f"Episodes caught within {days([horizon['days']])}",
        caption,
        [(level, f"{level:g}") for level in levels],
        ("Alerts per 100 patient-days", "Episodes caught"),
        [(style, name) for style, name, _ in series],
    )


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
    title = f"Learning curves: {phase}"
    caption = f"Loss after {counted(len(epochs), 'epochs')}: {last}."
    every = math.ceil(len(epochs) / MOST_TICKS)
    ticks = [(float(epoch), str(epoch)) for epoch in range(every, len(epochs) + 1, every)]
    return plot.figure(title, caption, ticks, ("Epoch", "Loss"), list(series))


def learning_curves(model: ModelFacts | Pretraining) -> list[Figure]:
    phases: dict[str, list[Epoch]] = {}
    for epoch in model["epochs"]:
        phases.setdefault(epoch["phase"], []).append(epoch)
    last = next(reversed(phases), None)  # the one to which `best_epoch` belongs
    return [
        _learning_curve(phase, epochs, model["best_epoch"] if phase == last else None)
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
