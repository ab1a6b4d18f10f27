"""Folds a histogram of whole numbers into few enough bars to read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

# Each is a value and how often it occurs, in order of value.
Histogram = Sequence[Sequence[int]]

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
    middle = [
        next(value for (value, _), seen in zip(histogram, running, strict=True) if seen > rank)
        for rank in ((running[-1] - 1) // 2, running[-1] // 2)
    ]
    return sum(middle) / 2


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
