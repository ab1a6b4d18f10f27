"""The six metrics of a set of risks at one horizon, and its comparison with other risks."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from ehrpipe.durations import in_words
from ehrpipe.evaluation.censoring import (
    Flags,
    Floats,
    Integers,
    Outcomes,
    count_subjects,
    cumulative_incidence,
)
from ehrpipe.evaluation.intervals import Sample, Statistic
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
    risk: Floats, known: Outcomes, subject: Integers, rivals: Mapping[str, Floats]
) -> tuple[Scored, dict[str, Estimate | None]]:
    """With the metrics comes every estimate that was made on the way."""
    note = shortfall(known, subject)
    if not np.isfinite(risk).all():
        note = "The model gave risks that are not finite numbers."
    found = {} if note else estimate_metrics(risk, known, subject, rivals=rivals)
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


def score_group(name: str, rows: Flags, risk: Floats, sample: Sample) -> Group:
    """A group has its own censoring weights."""
    scored, _ = score_risks(risk[rows], sample.known[rows], sample.subject[rows], {})
    return {"name": name, "landmarks": int(rows.sum()), **scored}


def verdict_of(auc_difference: Estimate | None) -> Standing | None:
    if auc_difference is None:
        return None
    if auc_difference["low"] > 0:
        return "better"
    return "worse" if auc_difference["high"] < 0 else "no clear difference"


def estimate_metrics(
    risk: Floats,
    known: Outcomes,
    subject: Integers,
    rivals: Mapping[str, Floats] | None = None,
) -> dict[str, Estimate | None]:
    """The metrics by name, and each rival's figures and differences as "rival/name".

    A landmark with a competing event is a control: its outcome can no longer occur.
    """
    sample = Sample(known, subject)
    cases = sample.weighted(known.is_case)
    auc, brier = weighted_auc(risk, sample), brier_score(risk, sample)
    observed = cases / sample.total()
    spread = observed.value * (1 - observed.value)  # the Brier score of one risk for all
    unskilled = Statistic(spread, (1 - 2 * observed.value) * observed.influence, sample.subjects)
    found = {
        "concordance": concordance(risk, sample).as_chance(),
        "auc": auc.as_chance(),
        "brier": brier.as_chance(),
        "brier_skill": ((unskilled - brier) / unskilled).as_gain(lowest=1 - 1 / (spread or 1)),
        "observed_expected": (cases / sample.total(risk)).as_positive(),
        "calibration_slope": calibration_slope(risk, sample),
    }
    for name, other in (rivals or {}).items():
        its_auc, its_brier = weighted_auc(other, sample), brier_score(other, sample)
        found |= {
            f"{name}/auc": its_auc.as_chance(),
            f"{name}/brier": its_brier.as_chance(),
            f"{name}/auc_difference": (auc - its_auc).as_gain(),
            f"{name}/brier_difference": (brier - its_brier).as_gain(),
            f"{name}/observed_expected": (cases / sample.total(other)).as_positive(),
        }
    return found


def brier_score(risk: Floats, sample: Sample) -> Statistic:
    return sample.weighted((sample.known.is_case - risk) ** 2) / sample.total()


# Calibration: whether the risks are of the right size


def logit(risk: Floats) -> Floats:
    return np.asarray(special.logit(np.clip(risk, 1e-9, 1 - 1e-9), dtype=np.float64))


def fit_logistic(columns: Floats, sample: Sample, ridge: float = 0) -> list[Statistic]:
    """The coefficients of a weighted regression of being a case on (columns, landmarks)."""
    is_case, weights = sample.known.is_case, sample.known.weights
    beta, penalty = np.zeros(len(columns)), ridge * np.eye(len(columns))
    # `einsum` does without BLAS, whose threads cost 100 times the work on a busy machine.
    log_odds = np.zeros(len(weights))
    for _ in range(100):
        fitted = special.expit(log_odds)
        spread = weights * fitted * (1 - fitted)
        curve = np.einsum("al,bl->ab", columns * spread, columns) + penalty
        pull = np.einsum("cl,l->c", columns, weights * (is_case - fitted)) - penalty @ beta
        inverse = np.linalg.pinv(curve, hermitian=True)
        change = np.einsum("c,cl->l", inverse @ pull, columns)
        leap = np.abs(change).max()
        share = 1 / max(1, leap / 5)  # a full step overshoots where a few risks lie far out
        beta += share * inverse @ pull
        log_odds += share * change
        if leap < 1e-5:
            break
    pulls = np.einsum("ac,cl->al", inverse, columns)
    # A landmark draws the fit towards itself, which makes its own error look too small.
    leverage = spread * (pulls * columns).sum(axis=0)
    errors = (is_case - fitted) / np.sqrt(1 - leverage.clip(max=0.99))
    return [
        Statistic(float(value), sample.weighted(errors * own).influence)
        for value, own in zip(beta, pulls, strict=True)
    ]


def calibration_slope(risk: Floats, sample: Sample) -> Estimate | None:
    """None where the risks part cases from controls, or are all equal."""
    known, log_odds = sample.known, logit(risk)
    cases, controls = log_odds[known.is_case], log_odds[~known.is_case & (known.weights > 0)]
    if not (
        cases.min(initial=np.inf) < controls.max(initial=-np.inf)
        and controls.min(initial=np.inf) < cases.max(initial=-np.inf)
    ):
        return None
    spread = float(log_odds.std())
    columns = np.stack([np.ones(len(risk)), (log_odds - log_odds.mean()) / spread])
    return (fit_logistic(columns, sample)[1] * (1 / spread)).as_number()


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
