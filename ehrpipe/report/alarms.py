"""The model as an alarm, in words and as a figure."""

from ehrpipe.durations import in_words
from ehrpipe.facts import Alarm, AlarmFigures, Alarms, Estimate, Horizon
from ehrpipe.report.figures import percent_ticks
from ehrpipe.report.formatting import days, percent, rate
from ehrpipe.report.svg import Figure, Plot, round_levels


def rule(alarms: Alarms) -> str:
    if silence := alarms["silence_days"]:
        return f"After an alert, the alarm is silent in that stay for {in_words(silence)}."
    return "A stay gets at most one alert."


def per_100_days(number: float) -> str:
    return percent(number / 100)


def lead_unit(horizon_days: float) -> tuple[str, int]:
    """Its name, and how many of it make a day."""
    return ("hours", 24) if horizon_days <= 3 else ("days", 1)


def lead_time(found: Estimate | None, horizon_days: float) -> Estimate | None:
    scale = lead_unit(horizon_days)[1]
    return found and Estimate(
        value=scale * found["value"], low=scale * found["low"], high=scale * found["high"]
    )


def _points(rows: list[AlarmFigures]) -> list[tuple[float, float, float]]:
    """Alerts per 100 patient-days, the share caught and the threshold."""
    return sorted(
        (row["alerts_per_100_days"]["value"], row["caught"]["value"], row["threshold"])
        for row in rows
        if row["alerts"] and row["alerts_per_100_days"] and row["caught"]
    )


def workload_curve(horizon: Horizon) -> Figure | None:
    rows: list[Alarm] = horizon["alarms"]["thresholds"]
    model = _points(list(rows))
    clock = _points([row["clock"] for row in rows if row["clock"]])
    if len(model) < 2:
        return None
    levels = round_levels(0, max(alerts for alerts, _, _ in model + clock))
    ticks = percent_ticks(max(caught for _, caught, _ in model + clock))
    plot = Plot((0, levels[-1]), ticks, width=310, height=270)
    series = [("first", "Model", model), *([("second", "Time in stay", clock)] if clock else [])]
    for style, name, points in series:
        plot.line([point[:2] for point in points], style)
        for alerts, caught, _ in points:
            tip = f"{name}: {per_100_days(alerts)} alerts catch {percent(caught)}%"
            plot.dot((alerts, caught), tip, style)
    alerts, caught, threshold = max(model, key=lambda point: point[1])
    caption = (
        f"The most is {percent(caught)}%, from a risk of {rate(threshold)}, with "
        f"{per_100_days(alerts)} alerts per 100 patient-days."
    )
    return plot.figure(
        f"Episodes caught within {days([horizon['days']])}",
        caption,
        [(level, f"{level:g}") for level in levels],
        ("Alerts per 100 patient-days", "Episodes caught"),
        [(style, name) for style, name, _ in series],
    )
