"""What follows from an alert at some risk: who is alerted, who is found, and the net benefit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ehrpipe.evaluation.bootstrap import Statistic, bootstrap
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS
from ehrpipe.evaluation.outcomes import Floats, Integers, Outcomes, censoring_weights, ratio
from ehrpipe.evaluation.proportions import as_share, count_subjects, running_sums

ALERTED_BY_DEFAULT = (0.5, 0.2, 0.1, 0.05, 0.02)
CURVE_POINTS = 25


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
) -> list[dict[str, Any]]:
    """A risk equal to the threshold alerts. An alert before a competing event is a false one."""
    cuts = np.array(thresholds)
    odds = cuts / (1 - cuts)

    def statistic_of(rows: Integers) -> Statistic:
        outcomes, order = known[rows], np.argsort(-risk[rows])
        alerted = np.searchsorted(-risk[rows][order], -cuts, side="right")

        def statistic(counts: Floats) -> dict[str, Floats]:
            weights = counts * censoring_weights(outcomes, counts)
            cases, everyone = weights * outcomes.is_case, counts.sum(axis=1, keepdims=True)
            controls = weights - cases
            true, false, alerts = (
                running_sums(part, order, alerted) for part in (cases, controls, counts)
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

        return statistic

    found = bootstrap(statistic_of, subject, known.is_case, np.random.default_rng(seed))
    subject = np.unique(subject, return_inverse=True)[1]
    cases, others = (count_subjects(subject, rows) for rows in (known.is_case, ~known.is_case))
    everyone, results = int(subject.max()) + 1, []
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
