"""What a decision rests on: what follows from an alert, and what became of each risk group."""

from collections.abc import Sequence

import numpy as np

from ehrpipe.evaluation.bootstrap import as_share, bootstrap
from ehrpipe.evaluation.censoring import (
    Floats,
    Integers,
    Outcomes,
    censoring_weights,
    columns,
    count_subjects,
    ratio,
    running_sum,
)
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS, group_by_risk
from ehrpipe.facts import Estimate, RiskGroup, RiskGroups, Threshold

ALERTED_BY_DEFAULT = (0.5, 0.2, 0.1, 0.05, 0.02)
CURVE_POINTS = 25
MOST_RISK_GROUPS = 4
CURVE_STEPS = 60
# Where all follow-up ends early, as at discharge, so does the curve's axis.
_SHORTER_SPANS_DAYS = (6, 12, 30, 60, 120, 180, 360, 720, 1800)


def _running_sums(weights: Floats, order: Integers, lengths: Integers) -> Floats:
    """(resamples, lengths): the weight of the first so many landmarks of `order`."""
    return columns(running_sum(weights, order), lengths)


def _round(risk: float) -> float:
    return float(f"{risk:.1g}")


def default_thresholds(risk: Floats) -> list[float]:
    """Round risks that some landmarks reach and others do not, however rare the outcome is."""
    levels = np.quantile(risk, 1 - np.array(ALERTED_BY_DEFAULT))
    return sorted({min(max(_round(level), 1e-6), 0.9) for level in levels})


def curve_thresholds(risk: Floats) -> list[float]:
    """Evenly spaced, up to about the highest risks. Beyond them nobody is alerted."""
    step = _round(max(float(np.quantile(risk, 0.99)), 1e-5) / CURVE_POINTS)
    steps = (round(step * number, 10) for number in range(1, CURVE_POINTS + 1))
    return [threshold for threshold in steps if threshold < 1]


def at_thresholds(
    risk: Floats, known: Outcomes, subject: Integers, thresholds: Sequence[float], seed: int
) -> list[Threshold]:
    """A risk equal to the threshold alerts. An alert before a competing event is a false one."""
    cuts = np.array(thresholds)
    odds = cuts / (1 - cuts)

    def statistic(rows: Integers, counts: Floats) -> dict[str, Floats]:
        outcomes, order = known[rows], np.argsort(-risk[rows])
        alerted = np.searchsorted(-risk[rows][order], -cuts, side="right")
        weights = counts * censoring_weights(outcomes, counts)
        cases, everyone = weights * outcomes.is_case, counts.sum(axis=1, keepdims=True)
        controls = weights - cases
        true, false, alerts = (
            _running_sums(part, order, alerted) for part in (cases, controls, counts)
        )
        all_true, all_false = (part.sum(axis=1, keepdims=True) for part in (cases, controls))
        by_threshold = {
            "sensitivity": ratio(true, all_true),
            "specificity": 1 - ratio(false, all_false),
            "ppv": ratio(true, true + false),
            "alerted": alerts / everyone,
            "net_benefit": (true - odds * false) / everyone,
            "net_benefit_of_all": (all_true - odds * all_false) / everyone,
        }
        return {
            f"{number}/{name}": values[:, number]
            for name, values in by_threshold.items()
            for number in range(len(cuts))
        }

    found = bootstrap(statistic, subject, known.is_case, np.random.default_rng(seed))
    subject = np.unique(subject, return_inverse=True)[1]
    cases, others = (count_subjects(subject, rows) for rows in (known.is_case, ~known.is_case))
    everyone = int(subject.max()) + 1
    results: list[Threshold] = []
    for number, threshold in enumerate(thresholds):
        alerts = risk >= threshold
        alerted = count_subjects(subject, alerts)
        ppv = found[f"{number}/ppv"] if alerted >= FEWEST_SUBJECTS else None
        results.append(
            {
                "threshold": threshold,
                "alerts": int(alerts.sum()),
                "events": int((alerts & known.is_case).sum()),
                "alerted": as_share(found[f"{number}/alerted"], everyone),
                "sensitivity": as_share(found[f"{number}/sensitivity"], cases),
                "specificity": as_share(found[f"{number}/specificity"], others),
                "ppv": as_share(ppv, alerted),
                "net_benefit": found[f"{number}/net_benefit"],
                "net_benefit_of_all": found[f"{number}/net_benefit_of_all"],
            }
        )
    return results


def observed_curve(
    known: Outcomes, subject: Integers, days: Floats, seed: int
) -> list[Estimate | None]:
    """The Aalen-Johansen risk by each of `days`, none of which lies past the horizon."""

    def statistic(rows: Integers, counts: Floats) -> dict[str, Floats]:
        outcomes = known[rows]
        cases = np.flatnonzero(outcomes.is_case)
        order = cases[np.argsort(outcomes.duration_days[cases])]
        so_far = np.searchsorted(outcomes.duration_days[order], days, side="right")
        weights = counts * censoring_weights(outcomes, counts)
        risks = ratio(_running_sums(weights, order, so_far), counts.sum(axis=1, keepdims=True))
        return {str(step): risk for step, risk in enumerate(risks.T)}

    found = bootstrap(statistic, subject, known.is_case, np.random.default_rng(seed))
    subjects = len(np.unique(subject))
    return [as_share(estimate, subjects) for estimate in found.values()]


def risk_groups(risk: Floats, known: Outcomes, subject: Integers, seed: int) -> RiskGroups:
    """Groups of equal size, lowest first. Equal risks share one, and each has its own censoring."""
    group = group_by_risk(risk, known, MOST_RISK_GROUPS)
    spans = (span for span in _SHORTER_SPANS_DAYS if span >= known.duration_days.max())
    days = np.linspace(0, min([known.horizon_days, *spans]), CURVE_STEPS + 1)
    found: list[RiskGroup] = []
    for index in np.unique(group):
        rows = group == index
        durations = np.sort(known.duration_days[rows])
        found.append(
            {
                "landmarks": len(durations),
                "subjects": count_subjects(subject, rows),
                "events": int(known.is_case[rows].sum()),
                **known[rows].in_stays(),
                "predicted": float(risk[rows].mean()),
                "at_risk": (len(durations) - np.searchsorted(durations, days)).tolist(),
                "observed": observed_curve(known[rows], subject[rows], days, seed),
            }
        )
    return {"horizon_days": known.horizon_days, "days": days.tolist(), "groups": found}
