"""What a decision rests on: what follows from an alert, and what became of each risk group."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ehrpipe.evaluation.calibration_fit import group_by_risk
from ehrpipe.evaluation.censoring import Flags, Floats
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS
from ehrpipe.facts import Estimate, RiskGroup, RiskGroups, Threshold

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


def at_thresholds(risk: Floats, sample: Sample, thresholds: Sequence[float]) -> list[Threshold]:
    """A risk equal to the threshold alerts. An alert before a competing event is a false one."""
    is_case, everyone = sample.known.is_case, sample.total()
    cases, others = sample.weighted(is_case), sample.weighted(~is_case)

    def at(threshold: float) -> Threshold:
        alerts, odds = risk >= threshold, threshold / (1 - threshold)
        alerted, settled = sample.total(alerts), sample.weighted(alerts)
        true = sample.weighted(alerts & is_case)
        false = settled - true
        return {
            "threshold": threshold,
            "alerts": int(alerts.sum()),
            "events": int((alerts & is_case).sum()),
            "alerted": (alerted / everyone).as_share(),
            "sensitivity": (true / cases).as_share(),
            "specificity": ((others - false) / others).as_share(),
            "ppv": (true / settled).as_share() if alerted.subjects >= FEWEST_SUBJECTS else None,
            "net_benefit": ((true - false * odds) / everyone).as_number(-odds, 1),
            "net_benefit_of_all": ((cases - others * odds) / everyone).as_number(-odds, 1),
        }

    return [at(threshold) for threshold in thresholds]


def observed_curve(sample: Sample, days: Iterable[float]) -> list[Estimate | None]:
    """The Aalen-Johansen risk by each of `days`, none of which lies past the horizon."""
    known, everyone, known_until = sample.known, sample.total(), np.zeros(sample.subjects)
    np.maximum.at(known_until, sample.subject, np.where(known.weights, np.inf, known.duration_days))

    def by(day: float) -> Estimate | None:
        cases = sample.weighted(known.is_case & (known.duration_days <= day))
        # Where none has had the outcome, only those still followed vouch for that.
        return replace(cases / everyone, subjects=int((known_until >= day).sum())).as_share()

    return [by(day) for day in days]


def risk_groups(risk: Floats, sample: Sample) -> RiskGroups:
    """Groups of equal size, lowest first. Equal risks share one, and each has its own censoring."""
    known = sample.known
    group = group_by_risk(risk, known, MOST_RISK_GROUPS)
    spans = (span for span in _SHORTER_SPANS_DAYS if span >= known.duration_days.max())
    days = np.linspace(0, min([known.horizon_days, *spans]), CURVE_STEPS + 1)

    def followed(rows: Flags) -> RiskGroup:
        own = sample[rows]
        left = np.searchsorted(np.sort(own.known.duration_days), days)
        return {
            **own.size(),
            "predicted": float(risk[rows].mean()),
            "at_risk": (rows.sum() - left).tolist(),
            "observed": observed_curve(own, days),
        }

    groups = [followed(group == index) for index in np.unique(group)]
    return {"horizon_days": known.horizon_days, "days": days.tolist(), "groups": groups}
