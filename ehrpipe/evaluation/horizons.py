"""Judges risks against labels, for each outcome and horizon. docs/evaluation.md has the result.

It sees no model: all risks come as arrays of (landmarks, outcomes, horizons).
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ehrpipe.durations import horizon_key
from ehrpipe.evaluation.alarms import as_alarm
from ehrpipe.evaluation.attributes import Attribute, against_score, by_attribute
from ehrpipe.evaluation.calibration_fit import calibration_groups
from ehrpipe.evaluation.censoring import Flags, Floats, Integers, count_distinct, count_subjects
from ehrpipe.evaluation.decisions import (
    at_thresholds,
    curve_thresholds,
    default_thresholds,
    risk_groups,
)
from ehrpipe.evaluation.importance import Inputs, importance
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.evaluation.label_arrays import Landmarks
from ehrpipe.evaluation.metrics import score_group, score_risks, shortfall, verdict_of
from ehrpipe.evaluation.stays import Stays, find_episodes
from ehrpipe.facts import (
    Alarms,
    ComparedModel,
    ExtraFigures,
    Group,
    Horizon,
    Metrics,
    OutcomeMetrics,
)
from ehrpipe.indices import opens_run
from ehrpipe.progress import progress
from ehrpipe.tensors.shards import SEXES

SEX_GROUPS = {"female": "female", "male": "male", "unknown": "unknown sex"}
AGE_BANDS_YEARS = {0: "age 0-17", 18: "age 18-44", 45: "age 45-64", 65: "age 65-79", 80: "age 80+"}
MOST_PERIODS = 12
_LENGTHS_MONTHS = (3, 12, 24, 60, 120, 300, 1200, 12_000)
SAMPLED_LANDMARKS = 5_000  # bounds the search for what matters most
CLOCK = "time in the stay"  # the baseline that is also judged as an alarm


@dataclass(frozen=True, eq=False)
class Rival:
    """A model whose risks are compared with those under evaluation, landmark by landmark."""

    name: str
    role: Literal["members", "baselines"]  # the list of the result that it goes in
    risks: Floats | None  # None if it was left out, and `note` says why
    note: str | None = None

    def __getitem__(self, index: Any) -> "Rival":
        return self if self.risks is None else replace(self, risks=self.risks[index])


@dataclass(frozen=True, eq=False)
class Watch:
    """How the risks of landmarks inside stays are judged as an alarm."""

    stays: Stays
    thresholds: Mapping[tuple[int, float], Sequence[float]]  # by outcome and horizon
    silence_days: float | None = None

    def __getitem__(self, rows: Flags) -> "Watch":
        return replace(self, stays=self.stays[rows])


@dataclass(frozen=True, eq=False)
class Extras:
    """What the figures behind a decision need, beyond the risks and the labels."""

    inputs_of: Callable[[Landmarks], Inputs]
    thresholds: Sequence[float] = ()
    groups: Sequence[Attribute] = ()
    scores: Sequence[Attribute] = ()
    times: NDArray[np.datetime64] | None = None  # of prediction; with them come calendar periods

    def __getitem__(self, rows: Flags) -> "Extras":
        groups, scores = ([each[rows] for each in own] for own in (self.groups, self.scores))
        times = None if self.times is None else self.times[rows]
        return replace(self, groups=groups, scores=scores, times=times)


def measure(
    landmarks: Landmarks,
    risks: Floats,
    outcomes: Sequence[str],
    horizons_days: Sequence[float],
    rivals: Sequence[Rival] = (),
    extras: Extras | None = None,
    *,
    outcome_horizons: Sequence[Sequence[float]] = (),
    watch: Watch | None = None,
    fold: Integers | None = None,
) -> Metrics:
    """Each outcome is scored on the landmarks that are at risk of it, at its own horizons."""
    if risks.shape != (shape := (len(landmarks), len(outcomes), len(horizons_days))):
        raise ValueError(f"risks has shape {risks.shape}, and the labels need {shape}")
    outcome_horizons = outcome_horizons or [horizons_days] * len(outcomes)
    sampled = extras and _Sampled(landmarks, extras.inputs_of)

    def of_outcome(outcome: int, advance: Callable[[int], None]) -> OutcomeMetrics:
        rows = landmarks.at_risk(outcome)
        at_risk, own = landmarks[rows], extras and extras[rows]
        subjects = count_subjects(at_risk.subject)
        found = OutcomeMetrics(landmarks=len(at_risk), subjects=subjects, horizons={})
        own_days = outcome_horizons[outcome]
        followed, watched = at_risk.outcomes(outcome, max(own_days)), watch and watch[rows]
        if fold is not None:
            followed = replace(followed, fold=fold[rows])
        if watched:
            labels = at_risk.subject, watched.stays.time, followed.duration_days, followed.event
            followed = replace(followed, stay=watched.stays.stay, episode=find_episodes(*labels))
            found = {**found, **followed.in_stays()}
        scored = {}
        for days in own_days:
            cell = rows, outcome, horizons_days.index(days)
            sample = Sample(replace(followed, horizon_days=days), at_risk.person)
            risk, others = risks[cell], [rival[cell] for rival in rivals]
            horizon = _horizon(at_risk, risk, sample, others, own)
            found["horizons"][horizon_key(days)] = horizon
            if not horizon["note"]:
                scored[days] = risk, sample
                if watched and (alarms := _alarms(risk, sample, others, watched, outcome)):
                    horizon["alarms"] = alarms
            advance(1)
        if sampled and scored:  # the longest horizon that has metrics stands for its outcome
            risk, sample = scored[max(scored)]
            some, inputs = sampled.among(rows)
            found["risk_groups"] = risk_groups(risk, sample)
            found["importance"] = importance(inputs, risk[some], sample[some])
        return found

    with progress("Evaluating", "horizons", sum(map(len, outcome_horizons))) as advance:
        by_outcome = {name: of_outcome(number, advance) for number, name in enumerate(outcomes)}
    first = by_outcome[outcomes[0]]["horizons"]
    metrics = Metrics(
        landmarks=len(landmarks),
        subjects=count_subjects(landmarks.subject),
        horizons=first,
        outcomes=by_outcome,
    )
    if watch:
        metrics["stays"] = count_distinct(watch.stays.stay)
    return metrics


class _Sampled:
    """The landmarks in which to search for what matters most. Outcomes share one sample."""

    def __init__(self, landmarks: Landmarks, inputs_of: Callable[[Landmarks], Inputs]) -> None:
        self._landmarks, self._inputs_of = landmarks, inputs_of
        # Evenly spaced in the order of the subjects' hashes, so the partitions play no part.
        places = np.linspace(0, len(landmarks) - 1, min(SAMPLED_LANDMARKS, len(landmarks)))
        order = np.argsort(landmarks.subject, kind="stable")
        self._rows = np.sort(order[places.round().astype(np.int64)])

    @cached_property
    def _inputs(self) -> Inputs:
        return self._inputs_of(self._landmarks[self._rows])

    def among(self, rows: Flags) -> tuple[Integers, Inputs]:
        """Their places among `rows`, and their inputs."""
        kept = rows[self._rows]
        if kept.mean() < 0.5:  # few are at risk of this outcome, so it gets a sample of its own
            own = _Sampled(self._landmarks[rows], self._inputs_of)
            return own._rows, own._inputs
        return np.cumsum(rows)[self._rows[kept]] - 1, self._inputs[kept]


def _horizon(
    landmarks: Landmarks, risk: Floats, sample: Sample, rivals: list[Rival], extras: Extras | None
) -> Horizon:
    known = sample.known
    others = {rival.name: rival.risks for rival in rivals if rival.risks is not None}
    overall, found = score_risks(risk, known, sample.subject, others)

    def compared(rival: Rival) -> ComparedModel:
        gain = found.get(f"{rival.name}/auc_difference")
        return {
            "name": rival.name,
            "note": overall["note"] or rival.note,
            "auc": found.get(f"{rival.name}/auc"),
            "brier": found.get(f"{rival.name}/brier"),
            "observed_expected": found.get(f"{rival.name}/observed_expected"),
            "auc_difference": gain,
            "brier_difference": found.get(f"{rival.name}/brier_difference"),
            "verdict": verdict_of(gain),
        }

    def by(groups: Iterable[tuple[str, Flags]]) -> list[Group]:
        return [score_group(name, rows, risk, sample) for name, rows in groups if rows.any()]

    more = ExtraFigures()
    if extras and not overall["note"]:
        more = _decisions(risk, sample, extras)
    if extras and extras.times is not None:
        more["periods"] = by(calendar_periods(extras.times))
    return {
        "days": known.horizon_days,
        **overall,
        "calibration": [] if overall["note"] else calibration_groups(risk, known),
        "groups": by(_groups(landmarks)),
        "members": [compared(rival) for rival in rivals if rival.role == "members"],
        "baselines": [compared(rival) for rival in rivals if rival.role == "baselines"],
        **more,
    }


def _decisions(risk: Floats, sample: Sample, extras: Extras) -> ExtraFigures:
    chosen = sorted(set(extras.thresholds)) or default_thresholds(risk)
    results = at_thresholds(risk, sample, [*chosen, *curve_thresholds(risk)])
    return {
        "thresholds": results[: len(chosen)],
        "decision_curve": results[len(chosen) :],
        "subgroups": {by.name: by_attribute(by, risk, sample) for by in extras.groups},
        "scores": [against_score(score, risk, sample) for score in extras.scores],
    }


def _alarms(
    risk: Floats, sample: Sample, rivals: Sequence[Rival], watch: Watch, outcome: int
) -> Alarms | None:
    """None where the landmarks inside stays are too few of them to support a metric."""
    rows = watch.stays.stay >= 0
    sample, stays = sample[rows], watch.stays[rows]
    if shortfall(sample.known, sample.subject):
        return None
    clock = next((rival[rows].risks for rival in rivals if rival.name == CLOCK), None)
    thresholds = watch.thresholds[outcome, sample.known.horizon_days]
    return as_alarm(risk[rows], clock, sample, stays, thresholds, watch.silence_days)


def _groups(landmarks: Landmarks) -> Iterator[tuple[str, Flags]]:
    yield "first landmark", opens_run(landmarks.subject)
    for sex, name in SEX_GROUPS.items():
        yield name, landmarks.sex == SEXES.index(sex)
    band = np.digitize(landmarks.age_years, list(AGE_BANDS_YEARS)) - 1
    for index, name in enumerate(AGE_BANDS_YEARS.values()):
        yield name, band == index


def calendar_periods(times: NDArray[np.datetime64]) -> Iterator[tuple[str, Flags]]:
    """Quarters, years or longer: the shortest of which there are few enough. None is empty."""
    months = times.astype("datetime64[M]").astype(np.int64) + 1970 * 12
    length = next(n for n in _LENGTHS_MONTHS if len(np.unique(months // n)) <= MOST_PERIODS)
    for period in np.unique(months // length):
        year, month = divmod(int(period) * length, 12)
        names = {3: f"{year} Q{month // 3 + 1}", 12: str(year)}
        yield names.get(length, f"{year} to {year + length // 12 - 1}"), months // length == period
