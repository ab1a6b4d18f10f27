"""What a decision rests on: what follows from an alert, and what became of each risk group."""

from collections.abc import Sequence

import numpy as np

from ehrpipe.evaluation.censoring import Floats, Integers, Outcomes, count_subjects
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS, group_by_risk
from ehrpipe.facts import Estimate, Followed, RiskGroup, RiskGroups, Threshold

ALERTED_BY_DEFAULT = (0.5, 0.2, 0.1, 0.05, 0.02)
CURVE_POINTS = 25
MOST_RISK_GROUPS = 4
CURVE_STEPS = 60
# Where all follow-up ends early, as at discharge, so does the curve's axis.
_SHORTER_SPANS_DAYS = (6, 12, 30, 60, 120, 180, 360, 720, 1800)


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
    risk: Floats, known: Outcomes, subject: Integers, thresholds: Sequence[float]
) -> list[Threshold]:
    """A risk equal to the threshold alerts. An alert before a competing event is a false one."""
    sample, sides = Sample(known, subject), (known.is_case, ~known.is_case)
    everyone, (all_true, all_false) = sample.total(), map(sample.weighted, sides)
    cases, others = (count_subjects(subject, rows) for rows in sides)

    def at(threshold: float) -> Threshold:
        alerts, odds = risk >= threshold, threshold / (1 - threshold)
        true, false = (sample.weighted(alerts & rows) for rows in sides)
        alerted = count_subjects(subject, alerts)
        ppv = (true / (true + false)).as_share(alerted)
        return {
            "threshold": threshold,
            "alerts": int(alerts.sum()),
            "events": int((alerts & known.is_case).sum()),
            "alerted": (sample.total(alerts) / everyone).as_share(sample.subjects),
            "sensitivity": (true / all_true).as_share(cases),
            "specificity": ((all_false - false) / all_false).as_share(others),
            "ppv": ppv if alerted >= FEWEST_SUBJECTS else None,
            "net_benefit": ((true - false * odds) / everyone).as_number(),
            "net_benefit_of_all": ((all_true - all_false * odds) / everyone).as_number(),
        }

    return [at(threshold) for threshold in thresholds]


def observed_curve(known: Outcomes, subject: Integers, days: Floats) -> list[Estimate | None]:
    """The Aalen-Johansen risk by each of `days`, none of which lies past the horizon."""
    sample = Sample(known, subject)
    everyone = sample.total()
    cases = (sample.weighted(known.is_case & (known.duration_days <= day)) for day in days)
    return [(so_far / everyone).as_share(sample.subjects) for so_far in cases]


def size_of(known: Outcomes, subject: Integers) -> Followed:
    events, subjects = int(known.is_case.sum()), count_subjects(subject)
    return {"landmarks": len(known), "subjects": subjects, "events": events, **known.in_stays()}


def risk_groups(risk: Floats, known: Outcomes, subject: Integers) -> RiskGroups:
    """Groups of equal size, lowest first. Equal risks share one, and each has its own censoring."""
    group = group_by_risk(risk, known, MOST_RISK_GROUPS)
    spans = (span for span in _SHORTER_SPANS_DAYS if span >= known.duration_days.max())
    days = np.linspace(0, min([known.horizon_days, *spans]), CURVE_STEPS + 1)
    found: list[RiskGroup] = []
    for index in np.unique(group):
        rows = group == index
        own, whose = known[rows], subject[rows]
        left = np.searchsorted(np.sort(own.duration_days), days)
        found.append(
            {
                **size_of(own, whose),
                "predicted": float(risk[rows].mean()),
                "at_risk": (len(own) - left).tolist(),
                "observed": observed_curve(own, whose, days),
            }
        )
    return {"horizon_days": known.horizon_days, "days": days.tolist(), "groups": found}
