"""The six metrics of a set of risks at one horizon, and its comparison with other risks."""

from collections.abc import Mapping

import numpy as np

from ehrpipe.durations import in_words
from ehrpipe.evaluation.calibration_fit import calibration_slope
from ehrpipe.evaluation.censoring import Flags, Floats, Integers, Outcomes, count_subjects
from ehrpipe.evaluation.intervals import Sample, Statistic
from ehrpipe.evaluation.ranking import concordance, weighted_auc
from ehrpipe.facts import Estimate, Group, Scored, Standing
from ehrpipe.tensors.labels import CENSORED, COMPETING

# Counted in subjects: one death can be the outcome of dozens of landmarks.
FEWEST_SUBJECTS = 10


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
