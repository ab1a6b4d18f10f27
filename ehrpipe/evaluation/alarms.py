"""Risks as an alarm on a ward: how often it rings, which episodes it catches, and how early.

docs/alarms.md defines the figures. Landmarks come by subject and then time.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from ehrpipe.evaluation.censoring import Flags, Floats, Integers, count_distinct
from ehrpipe.evaluation.decisions import default_thresholds
from ehrpipe.evaluation.intervals import TAIL, Sample, Statistic
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS
from ehrpipe.evaluation.stays import Stays, microseconds
from ehrpipe.facts import Alarm, AlarmFigures, Alarms, Estimate
from ehrpipe.indices import opens_run

_TIE_BREAK = 1e-10


def alarm_thresholds(risk: Floats, stay: Integers) -> list[float]:
    """Round risks that some stays reach and others do not. No outcome is looked at."""
    return default_thresholds(np.maximum.reduceat(risk, np.flatnonzero(opens_run(stay))))


def alerts_of(is_high: Flags, stays: Stays, silence_days: float | None) -> Integers:
    """The landmarks that ring: a stay's first high one, then each once the silence is over."""
    high = np.flatnonzero(is_high)
    stay, time = stays.stay[high], stays.time[high]
    opens = opens_run(stay)
    rings = opens.copy()
    if silence_days is not None:
        clock = np.cumsum(np.where(opens, 0, np.diff(time, prepend=0)))  # stays laid end to end
        following = np.searchsorted(clock, clock + microseconds(silence_days))
        following[np.append(stay, -1)[following] != stay] = -1
        latest = np.flatnonzero(opens)
        while len(latest := following[latest[following[latest] >= 0]]):
            rings[latest] = True
    return np.asarray(high[rings])


def matching_threshold(
    risk: Floats, stays: Stays, silence_days: float | None, alerts: int
) -> float:
    """The one that rings nearest to so many times. A higher threshold never rings more often."""

    def fewer_by(level: float) -> int:
        return alerts - len(alerts_of(risk >= level, stays, silence_days))

    levels = np.unique(risk)
    place = bisect_left(levels, 0, key=fewer_by)
    return float(min(levels[max(place - 1, 0) : place + 1], key=lambda at: abs(fewer_by(at))))


def _median_lead(catches: Integers, sample: Sample) -> Estimate:
    """Woodruff's interval: that of the share which lies below the median, read off in days."""
    catches = catches[np.argsort(sample.known.duration_days[catches], kind="stable")]
    own = sample[catches]
    leads = own.known.duration_days
    below = own.total(np.arange(len(leads)) < len(leads) / 2) / own.total()
    reach = min(math.prod(below.error()), 0.5)
    value, low, high = (
        np.quantile(leads, [0.5, 0.5 - reach, 0.5 + reach], method="hazen").round(10).tolist()
    )
    return Estimate(value=value, low=low, high=high)


def as_alarm(
    risk: Floats,
    clock: Floats | None,
    sample: Sample,
    stays: Stays,
    thresholds: Sequence[float],
    silence_days: float | None,
) -> Alarms:
    """All of these landmarks lie inside stays. `clock` is the risk from time in the stay alone."""
    known, episode = sample.known, sample.known.episode
    assert episode is not None
    if clock is not None:
        # All stays share the clock's risks, so a threshold would ring in all of them or in none.
        # Breaking those ties by person lets it ring as often as the model does.
        clock = clock + _TIE_BREAK * sample.subject / sample.subjects

    def first_of_episodes(rows: Integers) -> Integers:
        rows = rows[episode[rows] >= 0]
        return np.asarray(rows[opens_run(episode[rows])])

    def flags(rows: Integers) -> Flags:
        return np.bincount(rows, minlength=len(known)) > 0

    firsts = first_of_episodes(np.arange(len(known)))
    episodes, days = sample.total(flags(firsts)), sample.total(stays.watched_days)

    def ringing(score: Floats, threshold: float) -> tuple[AlarmFigures, Statistic]:
        alerts = alerts_of(score >= threshold, stays, silence_days)
        right = alerts[known.is_case[alerts]]
        catches = first_of_episodes(right)
        rung, helped = sample.total(flags(alerts)), sample.total(flags(catches))
        share_right = sample.weighted(flags(right)) / sample.weighted(flags(alerts))
        caught, rate = helped / episodes, (rung / days * 100).as_positive()
        if rate and not len(alerts):
            rate["high"] = -math.log(TAIL) / days.value * 100  # Poisson's limit
        figures = AlarmFigures(
            threshold=threshold,
            alerts=len(alerts),
            right_alerts=len(right),
            stays_alerted=count_distinct(stays.stay[alerts]),
            episodes_caught=len(catches),
            alerts_per_100_days=rate,
            caught=caught.as_share(),
            right=share_right.as_share() if rung.subjects >= FEWEST_SUBJECTS else None,
            lead_days=_median_lead(catches, sample) if helped.subjects >= FEWEST_SUBJECTS else None,
        )
        return figures, caught

    def at(threshold: float) -> Alarm:
        figures, caught = ringing(risk, threshold)
        if clock is None or not figures["alerts"]:
            return {**figures, "clock": None, "caught_difference": None}
        level = matching_threshold(clock, stays, silence_days, figures["alerts"])
        by_clock, its_caught = ringing(clock, level)
        gain = (caught - its_caught).as_number(-1, 1)
        return {**figures, "clock": by_clock, "caught_difference": gain}

    return {
        "silence_days": silence_days,
        "stays": count_distinct(stays.stay),
        "episodes": len(firsts),
        "patient_days": round(days.value),
        "thresholds": [at(threshold) for threshold in thresholds],
    }
