"""The figures that a decision rests on: the decision curve, and incidence by risk group."""

from collections.abc import Sequence
from itertools import pairwise

from ehrpipe.report.figures import Figure, day_marks, observed_steps, percent_ticks
from ehrpipe.report.formatting import Facts, count, days, percent, rate
from ehrpipe.report.svg import Plot, Point, round_levels

# By the number of groups, lowest risk first.
_GROUPS = {
    1: (("first", "All"),),
    2: (("first", "Lower"), ("second", "Higher")),
    3: (("first", "Lowest"), ("third", "Middle"), ("second", "Highest")),
    4: (("first", "Lowest"), ("third", "Low"), ("fourth", "High"), ("second", "Highest")),
}


def _down_to(floor: float, points: Sequence[Point]) -> list[Point]:
    """A falling line, up to where it leaves the plot."""
    inside = [point for point in points if point[1] >= floor]
    for (x, y), (next_x, next_y) in pairwise(points):
        if y >= floor > next_y:
            return [*inside, (x + (next_x - x) * (y - floor) / (y - next_y), floor)]
    return inside


def _useful_thresholds(curve: Sequence[Facts]) -> str:
    """The longest run of thresholds at which even the low end of the interval beats both rivals."""
    runs: list[list[str]] = [[]]
    for row in curve:
        if row["net_benefit"]["low"] > max(row["net_benefit_of_all"]["value"], 0):
            runs[-1].append(rate(row["threshold"]))
        elif runs[-1]:
            runs.append([])
    if not (run := max(runs, key=len)):
        return "At no threshold is the model clearly better than alerting on all or on none."
    span = " to ".join(dict.fromkeys((run[0], run[-1])))
    return f"The model clearly beats alerting on all and on none at {span}."


def decision_curve(horizon: Facts) -> Figure | None:
    curve = [row for row in horizon["decision_curve"] if row["net_benefit"]]
    if len(curve) < 2:
        return None

    def points(name: str, end: str = "value") -> list[Point]:
        return [(row["threshold"], 100 * row[name][end]) for row in curve]

    model, everyone = points("net_benefit"), points("net_benefit_of_all")
    top = max(y for _, y in (*everyone, *points("net_benefit", "high"), (0, 0.01)))
    levels = round_levels(min(-top / 10, *(y for _, y in model)), top)
    ticks = percent_ticks(curve[-1]["threshold"])
    plot = Plot((0, ticks[-1][0]), [(y, f"{y:g}") for y in levels], width=310, height=270)
    low = [(x, max(y, levels[0])) for x, y in points("net_benefit", "low")]
    plot.band(low, points("net_benefit", "high"), "first")
    plot.line([(0, 0), (ticks[-1][0], 0)], "guide")
    plot.line(_down_to(levels[0], everyone), "second")
    plot.line(model, "first")
    title, caption = f"Decision curve at {days([horizon['days']])}", _useful_thresholds(curve)
    svg = plot.draw(ticks, ("Threshold", "Net benefit per 100"), f"{title}. {caption}")
    return Figure(title, caption, svg, [("first", "Model"), ("second", "All"), ("guide", "None")])


def risk_groups(curves: Facts) -> list[Facts]:
    """Each with its name and style, and with its observed risk where its curve ends."""
    found = []
    for (style, name), group in zip(_GROUPS[len(curves["groups"])], curves["groups"], strict=True):
        steps = observed_steps(group["at_risk"]) if group["observed"] else 0
        curve = (group["observed"] or [])[:steps]
        end = {"last": curve[-1], "last_day": curves["days"][steps - 1]} if curve else {}
        found.append(group | {"style": style, "name": name, "curve": curve, "last": None} | end)
    return found


def incidence_by_risk(curves: Facts) -> Figure | None:
    groups, grid = [group for group in risk_groups(curves) if group["curve"]], curves["days"]
    if not groups:
        return None
    plot = Plot((0, grid[-1]), percent_ticks(max(group["last"]["high"] for group in groups)))

    def stairs(group: Facts, end: str) -> list[Point]:
        risks = [point[end] for point in group["curve"]]
        return [(grid[i], risks[j]) for i in range(len(risks)) for j in (max(i - 1, 0), i)]

    for group in groups:
        plot.band(stairs(group, "low"), stairs(group, "high"), group["style"])
    for group in groups:
        plot.line(stairs(group, "value"), group["style"])
    title, highest = "Observed incidence by risk group", groups[-1]
    caption = (
        f"Aalen-Johansen, with 95% bands. The group “{highest['name']}” reaches "
        f"{percent(highest['last']['value'])}% by day {count(round(highest['last_day']))}."
    )
    ticks = [(grid[mark], count(grid[mark])) for mark in day_marks(grid)]
    svg = plot.draw(
        ticks, ("Days since the landmark", "Cumulative incidence"), f"{title}. {caption}"
    )
    return Figure(title, caption, svg, [(group["style"], group["name"]) for group in groups])
