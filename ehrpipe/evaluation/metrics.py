"""The six metrics of a set of risks at one horizon, and its comparison with other risks."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from ehrpipe.durations import in_words
from ehrpipe.evaluation.bootstrap import bootstrap
from ehrpipe.evaluation.censoring import (
    Flags,
    Floats,
    Integers,
    Outcomes,
    censoring_weights,
    columns,
    count_subjects,
    cumulative_incidence,
    ratio,
    weighted_sums,
)
from ehrpipe.evaluation.ranking import concordance, weighted_auc
from ehrpipe.facts import CalibrationPoint, Estimate, Group, Scored, Standing
from ehrpipe.tensors.labels import CENSORED, COMPETING

# Counted in subjects: one death can be the outcome of dozens of landmarks.
FEWEST_SUBJECTS = 10
MOST_CALIBRATION_GROUPS = 10
CASES_PER_GROUP = 10


def shortfall(outcomes: Outcomes, subject: Integers) -> str | None:
    """Why these landmarks support no metric, if so."""
    days, few = in_words(outcomes.horizon_days), f"fewer than {FEWEST_SUBJECTS} subjects"
    if count_subjects(subject, outcomes.is_case) < FEWEST_SUBJECTS:
        return f"Too few events: the outcome occurs within {days} in {few}."
    # Until discharge, nearly every control has left alive, and nobody need be followed to the
    # horizon. Where more are censored than that, it is follow-up that is too short.
    controls, early = outcomes.is_event_free, ~outcomes.is_event_free
    competing = early & (outcomes.event == COMPETING)
    if competing.sum() > (early & (outcomes.event == CENSORED)).sum():
        controls = controls | competing
    if count_subjects(subject, controls) < FEWEST_SUBJECTS:
        return f"Too few controls: {few} are followed for {days} with no event."
    return None


def score_risks(
    risk: Floats, known: Outcomes, subject: Integers, rivals: Mapping[str, Floats], seed: int
) -> tuple[Scored, dict[str, Estimate | None]]:
    """With the metrics comes every estimate that was made on the way."""
    note = shortfall(known, subject)
    if not np.isfinite(risk).all():
        note = "The model gave risks that are not finite numbers."
    rng = np.random.default_rng(seed)
    found = {} if note else estimate_metrics(risk, known, subject, rng, rivals)
    scored = Scored(
        events=int(known.is_case.sum()),
        note=note,
        concordance=found.get("concordance"),
        auc=found.get("auc"),
        brier=found.get("brier"),
        brier_skill=found.get("brier_skill"),
        observed_expected=found.get("observed_expected"),
        calibration_slope=found.get("calibration_slope"),
    )
    return {**scored, **known.in_stays()}, found


def score_group(
    name: str, rows: Flags, risk: Floats, known: Outcomes, subject: Integers, seed: int
) -> Group:
    """A group has its own censoring weights."""
    scored, _ = score_risks(risk[rows], known[rows], subject[rows], {}, seed)
    return {"name": name, "landmarks": int(rows.sum()), **scored}


def verdict_of(auc_difference: Estimate | None) -> Standing | None:
    if auc_difference is None:
        return None
    if auc_difference["low"] > 0:
        return "better"
    return "worse" if auc_difference["high"] < 0 else "no clear difference"


def estimate_metrics(
    risk: Floats,
    outcomes: Outcomes,
    subject: Integers,
    rng: np.random.Generator,
    rivals: Mapping[str, Floats] | None = None,
) -> dict[str, Estimate | None]:
    """The metrics by name, and each rival's figures and differences as "rival/name"."""

    def statistic(rows: Integers, counts: Floats) -> dict[str, Floats]:
        others = {name: other[rows] for name, other in (rivals or {}).items()}
        return resampled_metrics(risk[rows], outcomes[rows], others, counts)

    return bootstrap(statistic, subject, outcomes.is_case, rng, thin=True)


def resampled_metrics(
    risk: Floats, outcomes: Outcomes, rivals: Mapping[str, Floats], counts: Floats
) -> dict[str, Floats]:
    """A landmark with a competing event is a control: its outcome can no longer occur."""
    is_case, log_odds = outcomes.is_case, logit(risk)
    (line,) = fit_lines(log_odds, is_case, censoring_weights(outcomes, outcomes.once()))
    ipcw = censoring_weights(outcomes, counts)
    weights = counts * ipcw
    landmarks = counts.sum(axis=1)
    observed = columns(weights, is_case).sum(axis=1) / landmarks
    brier = squared_error(risk, is_case, weights) / landmarks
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
        values[f"{name}/brier"] = squared_error(other, is_case, weights) / landmarks
        values[f"{name}/auc_difference"] = values["auc"] - values[f"{name}/auc"]
        values[f"{name}/brier_difference"] = brier - values[f"{name}/brier"]
        expected = weighted_sums(counts, other) / landmarks
        values[f"{name}/observed_expected"] = ratio(observed, expected)
    return values


def squared_error(risk: Floats, is_case: Flags, weights: Floats) -> Floats:
    return weighted_sums(weights, (is_case - risk) ** 2)


# Calibration: whether the risks are of the right size


def logit(risk: Floats) -> Floats:
    return np.asarray(special.logit(np.clip(risk, 1e-9, 1 - 1e-9)))


def fit_lines(
    log_odds: Floats, is_case: Flags, weights: Floats, start: ArrayLike = (0, 0)
) -> Floats:
    """(resamples, 2): intercept and slope of a logistic regression for each row of `weights`.

    The slope is infinite where the scores part cases from controls, and NaN where all are equal.
    """

    def reaches_below(lower: Flags, upper: Flags) -> Flags:
        least = np.where(lower & (weights > 0), log_odds, np.inf).min(axis=1)
        most = np.where(upper & (weights > 0), log_odds, -np.inf).max(axis=1)
        return np.asarray(least < most)

    falls, rises = reaches_below(is_case, ~is_case), reaches_below(~is_case, is_case)
    lines = np.full((len(weights), 2), start, np.float64)
    unsettled, ends = np.flatnonzero(falls & rises), [log_odds.min(), log_odds.max()]
    for _ in range(100):
        if not len(unsettled):
            break
        steps = _newton_steps(lines[unsettled], log_odds, is_case, weights[unsettled])
        # A full step overshoots where a few scores lie far out, so no fitted value may leap.
        leaps = np.abs(steps[:, :1] + steps[:, 1:] * ends).max(axis=1)
        lines[unsettled] += steps / np.maximum(1, leaps / 5)[:, None]
        unsettled = unsettled[leaps > 1e-4]
    lines[unsettled] = lines[~(falls & rises)] = np.nan
    lines[rises & ~falls, 1], lines[falls & ~rises, 1] = np.inf, -np.inf
    return lines


def _newton_steps(lines: Floats, log_odds: Floats, is_case: Flags, weights: Floats) -> Floats:
    fitted = special.expit(lines[:, :1] + lines[:, 1:] * log_odds)
    error, spread = weights * (is_case - fitted), weights * fitted * (1 - fitted)
    pull_0, pull_1 = (weighted_sums(error, log_odds**power) for power in range(2))
    curve_00, curve_01, curve_11 = (weighted_sums(spread, log_odds**power) for power in range(3))
    determinant = curve_00 * curve_11 - curve_01**2
    intercept = ratio(curve_11 * pull_0 - curve_01 * pull_1, determinant)
    slope = ratio(curve_00 * pull_1 - curve_01 * pull_0, determinant)
    return np.stack([intercept, slope], axis=1)


def group_by_risk(risk: Floats, outcomes: Outcomes, most: int) -> Integers:
    """Each landmark's group, by quantile of risk. Few cases give few groups."""
    groups = int(np.clip(outcomes.is_case.sum() // CASES_PER_GROUP, 2, most))
    return np.searchsorted(np.quantile(risk, np.arange(1, groups) / groups), risk)


def calibration_groups(risk: Floats, outcomes: Outcomes) -> list[CalibrationPoint]:
    """Mean predicted and Aalen-Johansen risk by quantile of risk. Equal risks share a group."""
    group = group_by_risk(risk, outcomes, MOST_CALIBRATION_GROUPS)
    points: list[CalibrationPoint] = []
    for index in np.unique(group):
        rows = group == index
        observed = cumulative_incidence(
            outcomes.duration_days[rows], outcomes.event[rows], outcomes.horizon_days
        )
        points.append(
            {
                "predicted": float(risk[rows].mean()),
                "observed": float(observed),
                "landmarks": int(rows.sum()),
            }
        )
    return points
