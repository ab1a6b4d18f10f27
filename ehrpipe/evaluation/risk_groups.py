"""What became of the landmarks with low and with high risks: an incidence curve for each group."""

from typing import Any

import numpy as np

from ehrpipe.evaluation.bootstrap import Estimate, Statistic, bootstrap
from ehrpipe.evaluation.calibration_measures import group_by_risk
from ehrpipe.evaluation.outcomes import Floats, Integers, Outcomes, censoring_weights, ratio
from ehrpipe.evaluation.proportions import as_share, count_subjects, running_sums

MOST_GROUPS = 4
CURVE_STEPS = 60
# Where all follow-up ends early, as at discharge, so does the curve's axis.
_SHORTER_SPANS_DAYS = (6, 12, 30, 60, 120, 180, 360, 720, 1800)


def observed_curve(
    known: Outcomes, subject: Integers, days: Floats, seed: int
) -> list[Estimate | None]:
    """The Aalen-Johansen risk by each of `days`, none of which lies past the horizon."""

    def statistic_of(rows: Integers) -> Statistic:
        outcomes = known[rows]
        cases = np.flatnonzero(outcomes.is_case)
        order = cases[np.argsort(outcomes.duration_days[cases])]
        so_far = np.searchsorted(outcomes.duration_days[order], days, side="right")

        def statistic(counts: Floats) -> dict[str, Floats]:
            weights = counts * censoring_weights(outcomes, counts)
            risks = ratio(running_sums(weights, order, so_far), counts.sum(axis=1, keepdims=True))
            return {str(step): risk for step, risk in enumerate(risks.T)}

        return statistic

    found = bootstrap(statistic_of, subject, known.is_case, np.random.default_rng(seed))
    subjects = len(np.unique(subject))
    return [as_share(estimate, subjects) for estimate in found.values()]


def risk_groups(risk: Floats, known: Outcomes, subject: Integers, seed: int) -> dict[str, Any]:
    """Groups of equal size, lowest first. Equal risks share one, and each has its own censoring."""
    group = group_by_risk(risk, known, MOST_GROUPS)
    spans = (span for span in _SHORTER_SPANS_DAYS if span >= known.duration_days.max())
    days, found = np.linspace(0, min([known.horizon_days, *spans]), CURVE_STEPS + 1), []
    for index in np.unique(group):
        rows = group == index
        durations = np.sort(known.duration_days[rows])
        found.append(
            {
                "landmarks": len(durations),
                "subjects": count_subjects(subject, rows),
                "events": int(known.is_case[rows].sum()),
                "predicted": float(risk[rows].mean()),
                "at_risk": (len(durations) - np.searchsorted(durations, days)).tolist(),
                "observed": observed_curve(known[rows], subject[rows], days, seed),
            }
        )
    return {"horizon_days": int(known.horizon_days), "days": days.tolist(), "groups": found}
