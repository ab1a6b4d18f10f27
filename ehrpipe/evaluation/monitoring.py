"""Holds risks that were issued over time against what then happened, and against limits.

`rows` have a row for each landmark, outcome and horizon: `subject_id`, `prediction_time`,
`outcome`, `days`, `risk`, `model` and `held_out_auc`, with the label's `duration_days` and `event`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime
from typing import Literal

import numpy as np
import polars as pl

from ehrpipe.durations import as_timedelta, in_words
from ehrpipe.engine.request import Limits
from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS, shortfall
from ehrpipe.evaluation.ranking import weighted_auc
from ehrpipe.facts import Estimate
from ehrpipe.tensors.labels import CENSORED, OCCURRED

State = Literal["within", "outside", "undecided"]

_TIME, _DURATION = pl.col("prediction_time"), pl.col("duration_days")
_SECOND = 1 / 86_400  # in days; the data's end is known no better
# A stretch that has both grows no further, so that a model that was replaced is let go.
_LONGEST_DAYS, _MOST_MIN_EVENTS = 365, 8
_SHORTEST_SHARE = 0.25  # of the horizon, or too few landmarks would reach it beside the newer ones
_MOST_PERIODS = 26
_FEWEST_EXPECTED = 5  # outcomes, for a period to have figures
_PERIODS = {"day": "1d", "week": "1w", "month": "1mo", "quarter": "1q", "year": "1y"}
_PERIODS |= {f"{years} years": f"{years}y" for years in (2, 5, 10)}
_UPPER_COUNT_OF_NONE = -math.log(0.025)  # Poisson's 95% limit, where no outcome was seen


@dataclass(frozen=True)
class Stretch:
    """The landmarks from one day to another."""

    first: date
    last: date
    landmarks: int
    outcomes: int
    auc: Estimate | None
    observed_expected: Estimate | None
    least_auc: float


@dataclass(frozen=True)
class Finding:
    state: State
    stretch: Stretch  # that decided it, or else the longest


@dataclass(frozen=True)
class Watched:
    """One outcome at one horizon. With too few outcomes to judge by, it has no findings."""

    outcome: str
    days: float
    judged_until: datetime | None  # the last landmark that has reached the horizon
    auc: Finding | None
    observed_expected: Finding | None
    period: str
    periods: list[Stretch]

    @property
    def name(self) -> str:
        return f"{self.outcome} at {in_words(self.days)}"

    def breaches(self, limits: Limits) -> Iterator[str]:
        def told(stretch: Stretch, found: Estimate | None, places: int) -> str:
            assert found
            figure = "{value:.{0}f} ({low:.{0}f} to {high:.{0}f})".format(places, **found)
            return f"{figure} in the landmarks since {stretch.first}"

        if self.auc and self.auc.state == "outside":
            own = self.auc.stretch
            yield f"{self.name}: the AUC is {told(own, own.auc, 3)}, below {own.least_auc:.3f}."
        if self.observed_expected and self.observed_expected.state == "outside":
            own = self.observed_expected.stretch
            low, high = limits.min_observed_expected, limits.max_observed_expected
            is_low = own.observed_expected and own.observed_expected["value"] < low
            yield (
                f"{self.name}: observed over expected is {told(own, own.observed_expected, 2)}, "
                f"outside {low:g} to {high:g}."
                + (" Check that outcomes are still delivered, and in time." if is_low else "")
            )


def _censored(rows: pl.DataFrame, end: datetime, days: float) -> pl.DataFrame:
    """Oldest first. `expected` and `observed` count only landmarks that reached the horizon.

    One episode can be the outcome of many landmarks. So it is observed once, and a risk is
    expected only up to the subject's next landmark.
    """
    left = (end - _TIME) / as_timedelta(1) + _SECOND
    rows = rows.filter(end >= _TIME).sort(_TIME, "subject_id")
    rows = rows.with_columns(
        pl.min_horizontal(_DURATION, left),
        event=pl.when(left >= _DURATION).then("event").otherwise(CENSORED),
        is_mature=left >= days,
    )
    share = (-_TIME.diff(-1).over("subject_id") / as_timedelta(days)).clip(0, 1).fill_null(1)
    is_case = (pl.col("event") == OCCURRED) & (days >= _DURATION)
    minute = (_TIME.dt.epoch("s") / 60 + _DURATION * 1440).round()
    is_first = pl.struct("subject_id", is_case, minute).is_first_distinct()
    is_settled = (pl.col("event") != CENSORED) | (days <= _DURATION)
    return rows.with_columns(
        expected=pl.when("is_mature", is_settled).then(pl.col("risk") * share).otherwise(0),
        observed=is_case & is_first & pl.col("is_mature"),
    )


def _measure(rows: pl.DataFrame, days: float, limits: Limits) -> Stretch:
    known = Outcomes(rows["duration_days"].to_numpy(), rows["event"].to_numpy(), days)
    subject, risk = rows["subject_id"].rank("dense").to_numpy(), rows["risk"].to_numpy()
    sample, expected = Sample(known, subject), float(rows["expected"].sum())
    auc = ratio = None
    # Not where a few are observed, or the periods that have figures would be the unlucky ones.
    if expected >= _FEWEST_EXPECTED or max(expected, rows["observed"].sum()) >= limits.min_events:
        auc = None if shortfall(known, subject) else weighted_auc(risk, sample).as_chance()
        ratio = (sample.weighted(known.is_case) / sample.total(risk)).as_positive()
        if not known.is_case.any():
            ratio = Estimate(value=0, low=0, high=_UPPER_COUNT_OF_NONE / expected)
    held_out = rows.select(pl.mean("held_out_auc")).item() or 0
    least = max(limits.min_auc, held_out - limits.max_auc_drop)
    first, last = (rows["prediction_time"][at].date() for at in (0, -1))
    return Stretch(first, last, len(rows), int(known.is_case.sum()), auc, ratio, least)


def _stretches(rows: pl.DataFrame, days: float, limits: Limits) -> Iterator[Stretch]:
    """The newest landmarks that hold `min_events` outcomes, then twice as many, and so on."""
    mature = rows.filter("is_mature").reverse()
    counts = mature.select(pl.max_horizontal(pl.col("expected", "observed").cum_sum())).to_series()
    if mature.is_empty() or counts[-1] < limits.min_events:
        return
    times, wanted, size = mature["prediction_time"], limits.min_events, 0
    while size < len(rows):
        start = times[min(int(np.searchsorted(counts, wanted)), len(times) - 1)]
        start = min(start, times[0] - as_timedelta(_SHORTEST_SHARE * days))
        if len(own := rows.filter(start <= _TIME)) > size:
            yield _measure(own, days, limits)
        if (
            times[0] - start
        ).days >= _LONGEST_DAYS and wanted >= _MOST_MIN_EVENTS * limits.min_events:
            return
        wanted, size = 2 * wanted, len(own)


def _state(found: Estimate | None, low: float, high: float) -> State:
    if found and (found["high"] < low or found["low"] > high):
        return "outside"
    return "within" if found and low <= found["low"] and found["high"] <= high else "undecided"


def _findings(rows: pl.DataFrame, days: float, limits: Limits) -> list[Finding | None]:
    """Of the AUC and of observed over expected. The newest stretch that can tell decides each.

    So a good year does not hide a late decay, and a bad one does not hide a recovery.
    """
    found: list[Finding | None] = [None, None]
    allowed = limits.min_observed_expected, limits.max_observed_expected
    for own in _stretches(rows, days, limits):
        states = _state(own.auc, own.least_auc, 1), _state(own.observed_expected, *allowed)
        found = [
            earlier if earlier and earlier.state != "undecided" else Finding(state, own)
            for earlier, state in zip(found, states, strict=True)
        ]
        if all(one and one.state != "undecided" for one in found):
            break
    return found


def _period(rows: pl.DataFrame) -> str:
    """The shortest of which there are few, with outcomes enough for figures in most."""
    most = np.clip(float(rows["expected"].sum()) / (2 * FEWEST_SUBJECTS), 6, _MOST_PERIODS)
    first, last = (rows["prediction_time"][at].date() for at in (0, -1))
    counts = {
        n: len(pl.date_range(first, last, every, eager=True)) for n, every in _PERIODS.items()
    }
    return next((name for name, count in counts.items() if count <= most), "10 years")


def watch(rows: pl.DataFrame, end: datetime, limits: Limits) -> list[Watched]:
    """Nothing that happened after `end` counts."""
    watched = []
    groups = rows.filter(end >= _TIME).partition_by("outcome", "days", as_dict=True)
    for (outcome, days), own in sorted(groups.items(), key=lambda group: group[0]):
        own = _censored(own, end, days)
        auc, ratio = _findings(own, days, limits)
        until = own.filter("is_mature")["prediction_time"][-1] if ratio else None
        period = _period(own)
        by_period = own.group_by(_TIME.dt.truncate(_PERIODS[period]), maintain_order=True)
        periods = [_measure(part, days, limits) for _, part in by_period]
        watched.append(Watched(outcome, days, until, auc, ratio, period, periods))
    return watched


@dataclass(frozen=True)
class Monitored:
    """What one look of the monitor found. It holds no patient's values."""

    task: str
    run: str  # of the evaluation that gave the labels
    at: str
    limits: Limits
    data_end: datetime | None
    is_of_issued: bool  # or else of risks that the current model gave just now
    not_delivered: int  # landmarks with an issued risk, which the delivery lacks
    models: list[tuple[str, date, date, int]]  # each with its first and last landmark, and count
    watched: list[Watched]
    overdue_days: int  # since a new landmark was last judged, beyond the shortest horizon

    @property
    def is_judged(self) -> bool:
        return any(one.judged_until for one in self.watched)

    @property
    def failure(self) -> list[str]:
        """A headline, and then the reasons and the remedy. Empty if all is well."""
        limits = self.limits
        if breaches := [line for one in self.watched for line in one.breaches(limits)]:
            return ["The model is outside its limits.", *breaches, "Retrain or recalibrate it."]
        if self.overdue_days <= limits.max_unjudged_days:
            return []
        why = f"There are fewer than {limits.min_events} outcomes to judge by."
        return [
            f"The model has not been judged for {self.overdue_days:,} days beyond its shortest "
            "horizon.",
            "No newer landmark has reached a horizon." if self.is_judged else why,
            "Check that the delivery is refreshed, holds outcomes and is scored. Otherwise lower "
            "min_events or raise max_unjudged_days.",
        ]

    @property
    def headline(self) -> str:
        if self.failure:
            return self.failure[0]
        if self.is_judged:
            return "No figure is outside its limits."
        return f"Fewer than {self.limits.min_events} outcomes so far, so the model was not judged."
