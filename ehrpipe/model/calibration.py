"""What makes a model's mean risk the observed one, and how that is fitted.

Training adds an offset to the logits. It matches events to time at risk, which need not make the
risk at a horizon right, and a mean of logits runs low. Both faults lie in the model's form, so the
landmarks that it learnt from show them, and those hold several times the events of `tuning` alone.
A pretrained network has seen the futures of `train`, so with one only `tuning` serves.

`recalibrate` adds a site's factor k, which turns a risk r into 1 - (1 - r)^k, as if the hazard were
k times as high. That keeps the order of the risks exactly, which an offset on the logits of several
bins and causes would not.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy  # which loads its slow optimisers only when they are used
from numpy.typing import ArrayLike

from ehrpipe.engine.stage import stage
from ehrpipe.evaluation.censoring import Flags, Floats, Outcomes, cumulative_incidence
from ehrpipe.evaluation.label_arrays import Landmarks, predicted_risks, read_landmarks
from ehrpipe.evaluation.metrics import estimate_metrics, shortfall
from ehrpipe.facts import SiteRate
from ehrpipe.model.risks import Logits, Risks, raised_to_parts, risks_of
from ehrpipe.model.stored_files import CALIBRATION, SITE_RATES
from ehrpipe.model.tabular.examples import landmark_lots
from ehrpipe.store.documents import to_json
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.folds import FOLDS

# Subjects with the outcome. With fewer, the incidence's own error is over 14% and over 20%.
FEWEST_TO_SHIFT, FEWEST_TO_RESCALE = 50, 25
SCORED_LANDMARKS = 30_000  # enough for a mean risk
LARGEST_OFFSET, LARGEST_LOG_FACTOR = 3.0, 20.0


@dataclass(frozen=True, eq=False)
class Calibration:
    horizons_days: tuple[float, ...]  # rising
    offsets: Floats  # (outcomes, causes)
    note: str = ""  # on the offsets
    factors: Floats | None = None  # (outcomes, horizons), once a site has added them

    def risks(
        self,
        logits: Logits,
        edges: Sequence[float],
        days: Sequence[float],
        contained: Mapping[int, Sequence[int]],
    ) -> Risks:
        risks = raised_to_parts(risks_of(logits + self.offsets[:, None], edges, days), contained)
        if self.factors is None:
            return risks
        # Each outcome has its own factor, which can undo their order.
        return raised_to_parts(rescaled(risks, days, self.factors, self.horizons_days), contained)

    def at_site(self, factors: ArrayLike) -> Self:
        """The risks that these were fitted to had any earlier site's factors in them."""
        earlier = 1 if self.factors is None else self.factors
        return replace(self, factors=np.asarray(factors, np.float64) * earlier)

    def save(self, folder: Path) -> None:
        own = {"offsets": self.offsets.tolist(), "note": self.note}
        (folder / CALIBRATION).write_text(to_json(own), encoding="utf-8")
        if self.factors is not None:
            site = {"horizons_days": self.horizons_days, "factors": self.factors.tolist()}
            (folder / SITE_RATES).write_text(to_json(site), encoding="utf-8")

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], horizons_days: tuple[float, ...]) -> Self:
        document = json.loads(files[CALIBRATION])
        own = cls(horizons_days, np.array(document["offsets"], np.float64), document["note"])
        return own.at_site(json.loads(files[SITE_RATES])["factors"]) if SITE_RATES in files else own


def scaled(risks: Floats, factors: ArrayLike) -> Floats:
    with np.errstate(divide="ignore"):  # a risk of 1 stays 1
        return np.asarray(-np.expm1(np.log1p(-risks) * factors))


def rescaled(
    risks: Risks, days: Sequence[float], factors: Floats, horizons_days: Sequence[float]
) -> Risks:
    """Between horizons the factor is interpolated."""
    risks = scaled(risks, [np.interp(days, horizons_days, own) for own in factors])
    horizons = np.isin(days, horizons_days)
    # Where the factors differ, a risk must still never fall with time. The days between
    # horizons give way, so that a horizon's risk does not depend on which days were asked for.
    risks[..., horizons] = np.maximum.accumulate(risks[..., horizons], axis=-1)
    ceilings = np.where(horizons, risks, 1)[..., ::-1]
    ceilings = np.minimum.accumulate(ceilings, axis=-1)[..., ::-1]
    return np.asarray(np.maximum.accumulate(np.minimum(risks, ceilings), axis=-1))


def _has_enough(known: Outcomes, landmarks: Landmarks, fewest: int) -> bool:
    cases = len(np.unique(landmarks.person[known.is_case]))
    return cases >= fewest and not shortfall(known, landmarks.person)


def _matching(known: Outcomes, risks_at: Callable[[float], Floats], most: float) -> float:
    """Within `most` of 0, where the mean of the risks, which rise, is nearest to the incidence."""
    observed = cumulative_incidence(known.duration_days, known.event, known.horizon_days)

    def excess(shift: float) -> float:
        return float(risks_at(shift).mean() - observed)

    if excess(-most) > 0:
        return -most
    return most if excess(most) <= 0 else float(scipy.optimize.brentq(excess, -most, most))


# Training's offsets.


def worth_scoring(landmarks: Landmarks) -> Flags:
    """All of them, or a sample that is spread over as many subjects as it can be."""
    return np.less(landmark_lots(landmarks.subject) * len(landmarks), SCORED_LANDMARKS)


def calibrate(
    landmarks: Landmarks,
    scored: Landmarks,
    logits: Logits,
    edges: Sequence[float],
    outcome_horizons: Sequence[Sequence[float]],
    splits: str,
) -> Calibration:
    """`logits` are those of `scored`. An outcome goes by its longest horizon with enough events."""
    offsets, fitted = np.zeros((logits.shape[1], logits.shape[3])), []
    for outcome in range(len(offsets)):
        at_risk, own = landmarks[landmarks.at_risk(outcome)], scored.at_risk(outcome)
        for days in sorted(outcome_horizons[outcome], reverse=True) if own.any() else ():
            known = at_risk.outcomes(outcome, days)
            if _has_enough(known, at_risk, FEWEST_TO_SHIFT):
                offsets[outcome, 0] = _offset(logits[own, outcome, None], edges, days, known)
                fitted.append(outcome)
                break
    too_few = f"fewer than {FEWEST_TO_SHIFT} subjects of {splits} have, or too few outlast"
    if not fitted:
        note = f"Skipped for an outcome that {too_few}."
    elif len(fitted) < len(offsets):
        note = f"Fitted on {splits}, except for an outcome that {too_few}."
    else:
        note = f"Fitted on {splits}."
    return Calibration(tuple(sorted(set().union(*outcome_horizons))), offsets, note)


def _offset(logits: Logits, edges: Sequence[float], days: float, known: Outcomes) -> float:
    own_cause = np.arange(logits.shape[3]) == 0
    offset = _matching(
        known, lambda shift: risks_of(logits + shift * own_cause, edges, [days]), LARGEST_OFFSET
    )
    return round(offset, 4)


# A site's factors.


@dataclass(frozen=True)
class OutcomeRates:
    factors: list[float]  # by horizon; all 1 where no horizon can be fitted
    gain: list[SiteRate]  # by horizon; empty likewise


def _lenders(landmarks: Landmarks, known: Sequence[Outcomes]) -> list[int]:
    """For each horizon, the nearest one that can be fitted. Empty if none can."""
    fitted = [n for n, own in enumerate(known) if _has_enough(own, landmarks, FEWEST_TO_RESCALE)]
    columns = range(len(known)) if fitted else ()
    return [min(fitted, key=lambda other: abs(other - column)) for column in columns]


def _factor(risk: Floats, known: Outcomes) -> float:
    return float(np.exp(_matching(known, lambda x: scaled(risk, np.exp(x)), LARGEST_LOG_FACTOR)))


def fit_outcome(
    landmarks: Landmarks, risks: Floats, outcome: int, horizons_days: tuple[float, ...]
) -> OutcomeRates:
    """`risks` is (landmarks, horizons). All of these landmarks are at risk of the outcome."""
    known = [landmarks.outcomes(outcome, days) for days in horizons_days]
    lenders = _lenders(landmarks, known)
    if not lenders:
        return OutcomeRates([1.0] * len(known), [])

    def factors(rows: Any) -> list[float]:
        own = {n: _factor(risks[rows, n], known[n][rows]) for n in set(lenders)}
        return [own[lender] for lender in lenders]

    # Each subject's new risks come from factors that were fitted to the other folds.
    fold, after = landmarks.person % FOLDS, np.empty_like(risks)
    for number in range(FOLDS):
        own, others = risks[fold == number, None], np.array([factors(fold != number)])
        after[fold == number] = rescaled(own, horizons_days, others, horizons_days)[:, 0]

    final, gain = factors(slice(None)), list[SiteRate]()
    for n, days in enumerate(horizons_days):
        note = shortfall(known[n], landmarks.person)
        before = {"before": risks[:, n]}
        found = (
            {} if note else estimate_metrics(after[:, n], known[n], landmarks.person, rivals=before)
        )
        gain.append(
            {
                "days": days,
                "factor": final[n],
                "fitted_at_days": horizons_days[lenders[n]],
                "observed_expected_before": found.get("before/observed_expected"),
                "observed_expected_after": found.get("observed_expected"),
                "brier_before": found.get("before/brier"),
                "brier_after": found.get("brier"),
                "brier_difference": found.get("before/brier_difference"),
            }
        )
    return OutcomeRates(final, gain)


@dataclass(frozen=True)
class RecalibrateFacts:
    factors: list[list[float]]  # (outcomes, horizons)
    gain: dict[str, list[SiteRate]]  # by outcome; empty for one with too few events


@stage(version=4)
def recalibrate(folder: Path, data: TrainingData, predictions: Entry[Any]) -> RecalibrateFacts:
    prepared = data.prepared
    landmarks = read_landmarks(prepared)
    risks, factors, gain = predicted_risks(predictions, prepared, landmarks), [], {}
    for outcome, name in enumerate(prepared.outcomes):
        rows = landmarks.at_risk(outcome) & landmarks.in_split("held_out")
        horizons = prepared.horizons_of(outcome)
        own = risks[rows, outcome][:, np.isin(prepared.horizons_days, horizons)]
        fitted = fit_outcome(landmarks[rows], own, outcome, horizons)
        factors.append(np.interp(prepared.horizons_days, horizons, fitted.factors).tolist())
        gain[name] = fitted.gain
    return RecalibrateFacts(factors, gain)
