"""The six metrics of a set of risks at one horizon, and its comparison with other risks."""

from collections.abc import Mapping

import numpy as np

from ehrpipe.evaluation.bootstrap import Estimate, Statistic, bootstrap
from ehrpipe.evaluation.calibration_measures import fit_lines, logit
from ehrpipe.evaluation.outcomes import (
    Flags,
    Floats,
    Integers,
    Outcomes,
    censoring_weights,
    columns,
    ratio,
    weighted_sums,
)
from ehrpipe.evaluation.ranking import concordance, weighted_auc
from ehrpipe.tensors.labels import CENSORED, COMPETING

METRICS = ("concordance", "auc", "brier", "brier_skill", "observed_expected", "calibration_slope")
COMPARISONS = ("auc", "brier", "observed_expected", "auc_difference", "brier_difference")
# Counted in subjects: one death can be the outcome of dozens of landmarks.
FEWEST_SUBJECTS = 10


def shortfall(outcomes: Outcomes, subject: Integers) -> str | None:
    """Why these landmarks support no metric, if so."""
    days = f"{outcomes.horizon_days:g} days"
    if (found := len(np.unique(subject[outcomes.is_case]))) < FEWEST_SUBJECTS:
        return (
            f"Too few events: the outcome occurs within {days} in {found} of the subjects, "
            f"and {FEWEST_SUBJECTS} are needed."
        )
    # Until discharge, nearly every control has left alive, and nobody need be followed to the
    # horizon. Where more are censored than that, it is follow-up that is too short.
    controls, early = outcomes.is_event_free, ~outcomes.is_event_free
    competing = early & (outcomes.event == COMPETING)
    if competing.sum() > (early & (outcomes.event == CENSORED)).sum():
        controls = controls | competing
    if (found := len(np.unique(subject[controls]))) < FEWEST_SUBJECTS:
        return (
            f"Too few controls: {found} of the subjects are followed for {days} with no event, "
            f"and {FEWEST_SUBJECTS} are needed."
        )
    return None


def estimate_metrics(
    risk: Floats,
    outcomes: Outcomes,
    subject: Integers,
    rng: np.random.Generator,
    rivals: Mapping[str, Floats] | None = None,
) -> dict[str, Estimate | None]:
    """`METRICS` by name, and `COMPARISONS` with each rival as "rival/name"."""

    def statistic_of(rows: Integers) -> Statistic:
        others = {name: other[rows] for name, other in (rivals or {}).items()}
        return metrics_statistic(risk[rows], outcomes[rows], others)

    return bootstrap(statistic_of, subject, outcomes.is_case, rng)


def metrics_statistic(risk: Floats, outcomes: Outcomes, rivals: Mapping[str, Floats]) -> Statistic:
    """A landmark with a competing event is a control: its outcome can no longer occur."""
    is_case, log_odds = outcomes.is_case, logit(risk)
    (line,) = fit_lines(log_odds, is_case, censoring_weights(outcomes, outcomes.once()))

    def statistic(counts: Floats) -> dict[str, Floats]:
        ipcw = censoring_weights(outcomes, counts)
        weights = counts * ipcw
        landmarks = counts.sum(axis=1)
        observed = columns(weights, is_case).sum(axis=1) / landmarks
        brier = _squared_error(risk, is_case, weights) / landmarks
        values = {
            "concordance": concordance(risk, outcomes, counts, ipcw),
            "auc": weighted_auc(risk, is_case, weights),
            "brier": brier,
            "brier_skill": 1 - ratio(brier, observed * (1 - observed)),
            "observed_expected": ratio(observed, weighted_sums(counts, risk) / landmarks),
            "calibration_slope": fit_lines(log_odds, is_case, weights, line)[:, 1],
        }
        for name, other in rivals.items():
            values[f"{name}/auc"] = weighted_auc(other, is_case, weights)
            values[f"{name}/brier"] = _squared_error(other, is_case, weights) / landmarks
            values[f"{name}/auc_difference"] = values["auc"] - values[f"{name}/auc"]
            values[f"{name}/brier_difference"] = brier - values[f"{name}/brier"]
            expected = weighted_sums(counts, other) / landmarks
            values[f"{name}/observed_expected"] = ratio(observed, expected)
        return values

    return statistic


def _squared_error(risk: Floats, is_case: Flags, weights: Floats) -> Floats:
    return weighted_sums(weights, (is_case - risk) ** 2)
