"""What a notebook shows of a run and of one subject. A subject's figures hold patient data."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import polars as pl

from ehrpipe.report import performance
from ehrpipe.report.figures.curves import percent_ticks
from ehrpipe.report.figures.standalone import standalone
from ehrpipe.report.figures.svg import Figure, Plot, Tick
from ehrpipe.report.first_page import first_page
from ehrpipe.report.formatting import percent
from ehrpipe.report.page import template
from ehrpipe.report.small_counts import notice, without_small_counts
from ehrpipe.results.summary import Summary

MOST_LANES = 15
_LONGEST_NAME = 30
_WIDTH, _LEFT = 720, 200


def run_html(summary: Summary) -> str:
    return template("notebook.html").render(
        summary=summary,
        first=first_page(summary),
        rounding=notice(summary.min_count),
        outcomes=performance.outcomes(without_small_counts(summary).metrics),
    )


def _days(time: datetime) -> float:
    return (time - datetime.min) / timedelta(days=1)


def _time_axis(times: Sequence[datetime]) -> tuple[tuple[float, float], list[Tick]]:
    first, span = min(times), max(times) - min(times)
    shape = "%F" if span > timedelta(days=4) else "%m-%d %H:%M"
    marks = dict.fromkeys(first + span * part / 4 for part in range(5))
    room = _days(first + span) / 40 - _days(first) / 40 or 1
    ends = _days(first) - room, _days(first + span) + room
    return ends, [(_days(mark), mark.strftime(shape)) for mark in marks]


def _timeline(events: pl.DataFrame, times: Sequence[datetime]) -> Figure:
    """A lane for each of the commonest codes, and one for all the others."""
    codes = events["code"].value_counts().sort("count", "code", descending=[True, False])["code"]
    names = dict(events.select("code", pl.coalesce("description", "code").alias("name")).rows())
    lanes = [names[code] for code in codes[:MOST_LANES]]
    if others := len(codes) - len(lanes):
        lanes.append(f"{others:,} other codes")
    short = (n if len(n) <= _LONGEST_NAME else f"{n[: _LONGEST_NAME - 1]}…" for n in lanes)
    labels = [(-float(lane), name) for lane, name in enumerate(short)][::-1]
    (ends, ticks), lane_of = _time_axis(times), {code: n for n, code in enumerate(codes)}
    plot = Plot(ends, [(-len(lanes), ""), *labels], _WIDTH, 70 + 17 * len(lanes), _LEFT)
    # Thousands of hourly results would fall on the same pixels.
    pixel = (pl.col("time").dt.epoch("s") / 86_400 / (ends[1] - ends[0]) * _WIDTH).round()
    shown = events.with_columns(pixel=pixel).unique(["code", "pixel"], maintain_order=True)
    for row in shown.iter_rows(named=True):
        result = row["value_text"] if row["value"] is None else f"{row['value']:g}"
        tip = " ".join(filter(None, [f"{row['time']:%F}", names[row["code"]], result, row["unit"]]))
        plot.dot((_days(row["time"]), -min(lane_of[row["code"]], MOST_LANES)), tip, "first")
    return plot.figure("Timeline", "", ticks, ("When it became known", ""))


def _risks(risks: pl.DataFrame, title: str, times: Sequence[datetime]) -> Figure:
    ends, ticks = _time_axis(times)
    plot = Plot(ends, percent_ticks(max(risks["risk"])), _WIDTH, 190, _LEFT)
    plot.line([(_days(time), risk) for time, risk in risks.rows()], "second thin")
    for time, risk in risks.rows():
        plot.dot((_days(time), risk), f"{time:%F %R}: {percent(risk)}%", "second")
    return plot.figure(title, "", ticks, ("Prediction time", "Risk"))


def subject_html(timeline: pl.DataFrame, risks: dict[str, pl.DataFrame]) -> str:
    """`risks` has, by title, a `prediction_time` and a `risk`. All share one axis of time."""
    events = timeline.drop_nulls("time")
    times = [*events["time"], *(time for own in risks.values() for time in own["prediction_time"])]
    figures = [_timeline(events, times)] if len(events) else []
    figures += [_risks(own, title, times) for title, own in risks.items() if len(own)]
    drawn = "".join(f"<div>{standalone(figure)}</div>" for figure in figures)
    return drawn or "<p>This subject has no dated event and no risk.</p>"
