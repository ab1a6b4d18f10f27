"""Risks as an alarm on a ward: how often it rings, which episodes it catches, and how early.

docs/alarms.md defines the figures. Landmarks come by subject and then time.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ehrpipe.evaluation.bootstrap import as_share, bootstrap
from ehrpipe.evaluation.censoring import (
    Flags,
    Floats,
    Integers,
    Outcomes,
    censoring_weights,
    columns,
    count_distinct,
    count_subjects,
    ratio,
)
from ehrpipe.evaluation.decisions import default_thresholds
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


def _medians(ordered: Floats, counts: Floats) -> Floats:
    """One for each row of `counts`, which says how often each of the rising values occurs."""
    running, half = np.cumsum(counts, axis=1), counts.sum(axis=1, keepdims=True) / 2
    padded = np.append(ordered, np.nan)  # where a resample has none of them
    lower, upper = padded[(running < half).sum(axis=1)], padded[(running <= half).sum(axis=1)]
    return np.asarray((lower + upper) / 2)


@dataclass(frozen=True, eq=False)
class _Ward:
    """The landmarks inside stays. `person` counts from 0."""

    known: Outcomes
    stays: Stays
    episode: Integers
    person: Integers
    weights: Floats  # for censoring
    silence_days: float | None

    def by_person(self, rows: Integers | slice, values: Floats | None = None) -> Floats:
        sums = np.bincount(self.person[rows], values, self.person.max() + 1)
        return sums.astype(np.float64)

    def first_of_episodes(self, rows: Integers) -> Integers:
        rows = rows[self.episode[rows] >= 0]
        return np.asarray(rows[opens_run(self.episode[rows])])


class _Rung:
    """What one threshold gave."""

    def __init__(self, ward: _Ward, risk: Floats, threshold: float) -> None:
        self.ward, self.threshold = ward, threshold
        self.alerts = alerts_of(risk >= threshold, ward.stays, ward.silence_days)
        self.right = self.alerts[ward.known.is_case[self.alerts]]
        first = ward.first_of_episodes(self.right)
        self.catches = first[np.argsort(ward.known.duration_days[first])]
        self.sums = np.column_stack(
            [
                ward.by_person(self.alerts),
                ward.by_person(self.catches),
                *(ward.by_person(rows, ward.weights[rows]) for rows in (self.right, self.alerts)),
            ]
        )

    def resampled(self, counts: Floats, days: Floats, episodes: Floats) -> dict[str, Floats]:
        """`counts` has a column for each person."""
        alerts, caught, right, judged = np.einsum("rp,ps->sr", counts, self.sums)
        leads = self.ward.known.duration_days[self.catches]
        return {
            "rate": 100 * ratio(alerts, days),
            "caught": ratio(caught, episodes),
            "right": ratio(right, judged),
            "lead": _medians(leads, columns(counts, self.ward.person[self.catches])),
        }

    def figures(self, found: dict[str, Estimate | None], name: str, cases: int) -> AlarmFigures:
        """`cases` are the people with an episode."""
        alerted, helped = (count_subjects(self.ward.person, r) for r in (self.alerts, self.catches))
        rate, right, lead = (found[f"{name}/{key}"] for key in ("rate", "right", "lead"))
        return {
            "threshold": self.threshold,
            "alerts": len(self.alerts),
            "right_alerts": len(self.right),
            "stays_alerted": count_distinct(self.ward.stays.stay[self.alerts]),
            "episodes_caught": len(self.catches),
            "alerts_per_100_days": rate and {**rate, "low": max(rate["low"], 0.0)},
            "caught": as_share(found[f"{name}/caught"], cases),
            "right": as_share(right, alerted) if alerted >= FEWEST_SUBJECTS else None,
            "lead_days": lead if helped >= FEWEST_SUBJECTS else None,
        }


def as_alarm(
    risk: Floats,
    clock: Floats | None,
    known: Outcomes,
    stays: Stays,
    person: Integers,
    thresholds: Sequence[float],
    silence_days: float | None,
    seed: int,
) -> Alarms:
    """All of these landmarks lie inside stays. `clock` is the risk from time in the stay alone."""
    assert known.episode is not None
    weights = censoring_weights(known, known.once())[0]
    person = np.unique(person, return_inverse=True)[1]
    ward = _Ward(known, stays, known.episode, person, weights, silence_days)
    days = ward.by_person(slice(None), stays.watched_days)
    if clock is not None:
        # All stays share the clock's risks, so a threshold would ring in all of them or in none.
        # Breaking those ties by person lets it ring as often as the model does.
        clock = clock + _TIE_BREAK * person / len(days)
    episodes = ward.by_person(ward.first_of_episodes(np.arange(len(risk))))

    def at(threshold: float) -> Alarm:
        rung = {"model": _Rung(ward, risk, threshold)}
        if clock is not None and (alerts := len(rung["model"].alerts)):
            level = matching_threshold(clock, stays, silence_days, alerts)
            rung["clock"] = _Rung(ward, clock, level)

        def statistic(people: Integers, drawn: Floats) -> dict[str, Floats]:
            counts = np.zeros((len(drawn), len(days)))
            counts[:, people] = drawn
            totals = [np.einsum("rp,p->r", counts, own) for own in (days, episodes)]
            values = {
                f"{name}/{key}": value
                for name, each in rung.items()
                for key, value in each.resampled(counts, *totals).items()
            }
            if "clock" in rung:
                values["difference"] = values["model/caught"] - values["clock/caught"]
            return values

        rng, cases = np.random.default_rng(seed), int(np.count_nonzero(episodes))
        found = bootstrap(statistic, np.arange(len(days)), episodes > 0, rng)
        return {
            **rung["model"].figures(found, "model", cases),
            "clock": rung["clock"].figures(found, "clock", cases) if "clock" in rung else None,
            "caught_difference": found.get("difference"),
        }

    return {
        "silence_days": silence_days,
        "stays": count_distinct(stays.stay),
        "episodes": int(episodes.sum()),
        "patient_days": round(float(days.sum())),
        "thresholds": [at(threshold) for threshold in thresholds],
    }
