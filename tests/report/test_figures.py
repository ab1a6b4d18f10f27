import re
import statistics
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ehrpipe.facts import Histogram
from ehrpipe.report.figures import curves, histograms
from ehrpipe.report.figures.svg import Figure
from tests.report.summaries import horizon, page, trained, validated


def tallies(largest: int) -> st.SearchStrategy[list[tuple[int, int]]]:
    counts = st.dictionaries(st.integers(0, largest), st.integers(1, 10**7), min_size=1)
    return counts.map(lambda found: sorted(found.items()))


def marks_lie_inside(figure: Figure) -> bool:
    svg = ElementTree.fromstring(figure.svg)
    width, height = map(float, svg.attrib["viewBox"].split()[2:])
    points = [(m.attrib["x"], m.attrib["y"]) for m in svg.iter("rect")]
    points += [(m.attrib["cx"], m.attrib["cy"]) for m in svg.iter("circle")]
    for line in svg.iter("polyline"):
        points += re.findall(r"(\S+),(\S+)", line.attrib["points"])
    return bool(points) and all(0 < float(x) < width and 0 < float(y) < height for x, y in points)


@settings(deadline=None, max_examples=60)
@given(tallies(80) | tallies(10**6), st.integers(4, 5000))
def test_bars_lose_nobody_and_none_straddles_the_window(sizes: Histogram, window: int) -> None:
    bars = histograms.size_bars(sizes, window)
    assert sum(bar.count for bar in bars) == sum(count for _, count in sizes)
    assert all(one.last + 1 == other.first for one, other in pairwise(bars))
    assert window in [bar.last for bar in bars]
    assert len(bars) <= 81


@settings(deadline=None, max_examples=60)
@given(tallies(30) | tallies(12 * 9999))
def test_periods_lose_no_visit_and_stay_few(months: Histogram) -> None:
    bars = histograms.period_bars(months)
    assert sum(bar.count for bar in bars) == sum(count for _, count in months)
    assert len(bars) <= 64


def test_a_lone_visit_is_dated_no_closer_than_its_year() -> None:
    busy = [(2020 * 12 + month, 500) for month in range(24)]
    assert {bar.last - bar.first + 1 for bar in histograms.period_bars(busy)} == {1}
    with_lone = [(2019 * 12 + 6, 1), *busy]
    assert {bar.last - bar.first + 1 for bar in histograms.period_bars(with_lone)} == {12}
    text = page(validated(histograms={"visits_per_month": with_lone})).text
    assert "2019: 1 visit" in text and "Jul" not in text


@pytest.mark.parametrize("values", [[3], [1, 2], [1, 1, 9], [1, 1, 4, 4], [2, 2, 2, 50]])
def test_the_median_of_a_histogram_is_that_of_its_values(values: list[int]) -> None:
    histogram = [(value, values.count(value)) for value in sorted(set(values))]
    assert histograms.median(histogram) == statistics.median(values)


def test_a_sequence_as_long_as_the_window_fits_it() -> None:
    assert "Longer than the window: 3 of 32 subjects (9.4%)." in page(validated()).text


@settings(deadline=None, max_examples=25)
@given(tallies(3) | tallies(80) | tallies(10**5))
def test_any_histogram_is_drawn_inside_its_frame(sizes: Histogram) -> None:
    drawn = histograms.shapes(validated(histograms=dict.fromkeys(validated().histograms, sizes)))
    assert len(drawn) == 4 and all(map(marks_lie_inside, drawn))


@pytest.mark.parametrize(
    "risks",
    [
        {"outcome": [0, 0, 0]},
        {"outcome": [0, 1, 1]},
        {"outcome": [0, 0, 0.1], "competing": [0, 0, 0.9]},
    ],
)
def test_incidence_is_drawn_inside_its_frame(risks: dict[str, Any]) -> None:
    figure = curves.incidence({"days": [0, 15, 30], "at_risk": [9, 5, 1], **risks}, "death", None)
    assert figure and marks_lie_inside(figure)
    assert figure.svg.count("<polyline") == len(risks)


def test_incidence_stops_where_nobody_is_left_at_risk() -> None:
    risks = {"days": [0, 10, 20, 30], "at_risk": [4, 0, 0, 0], "outcome": [0, 0.25, 0.25, 0.25]}
    figure = curves.incidence(risks, None, None)
    assert figure and "25.0% of landmarks by day 10 " in figure.caption


def test_a_single_epoch_and_a_single_group_are_drawn_inside_their_frames() -> None:
    drawn = [
        *curves.learning_curves(trained().model),
        curves.calibration(horizon(30)),
    ]
    assert len(drawn) == 3 and all(map(marks_lie_inside, drawn))


def test_every_picture_is_described_for_a_screen_reader() -> None:
    pictures = [a for tag, a in page(trained(horizon(30, ages="worse"))).elements if tag == "svg"]
    assert len(pictures) == 9
    assert all(picture["role"] == "img" and picture["aria-label"] for picture in pictures)
