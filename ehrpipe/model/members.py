"""Chooses the members of a blend: those that `tuning` cannot tell from the best."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ehrpipe.evaluation.landmarks import Landmarks
from ehrpipe.evaluation.names import MEMBERS
from ehrpipe.evaluation.outcomes import Floats, censoring_weights
from ehrpipe.tensors.labels import OCCURRED

FEWEST_TO_CHOOSE = 50  # subjects of `tuning` with an outcome; fewer tell no member from another
CLEAR_ERRORS = 2  # standard errors of the paired difference in loss


@dataclass(frozen=True)
class Choice:
    in_use: tuple[str, ...]
    reason: str  # one sentence: which model is in use, and why


def choose_members(
    risks: Mapping[str, Floats], tuning: Landmarks, horizons_days: Sequence[int]
) -> Choice:
    """`risks` are (landmarks, outcomes, horizons), from models that did not learn from `tuning`."""
    everyone = tuple(risks)
    cases = len(np.unique(tuning.person[(tuning.event == OCCURRED).any(axis=1)]))
    if cases < FEWEST_TO_CHOOSE:
        few = f"fewer than {FEWEST_TO_CHOOSE} subjects of tuning have an outcome"
        why = f"{few}, too few to choose by"
        return Choice(everyone, _sentence(everyone, why))

    losses = {name: _loss_by_subject(risk, tuning, horizons_days) for name, risk in risks.items()}
    best = min(losses.values(), key=np.sum)
    in_use = tuple(name for name in everyone if not _clearly_above_zero(losses[name] - best))
    if worse := [name for name in everyone if name not in in_use]:
        why = f"{_listed(worse)} did clearly worse on tuning"
    else:
        why = "tuning cannot tell them apart"
    return Choice(in_use, _sentence(in_use, why))


def as_asked(kind: str) -> Choice:
    return Choice((kind,), _sentence((kind,), f"model.kind is {kind}"))


def _loss_by_subject(risk: Floats, tuning: Landmarks, horizons_days: Sequence[int]) -> Floats:
    """The log loss of the risks that users get, weighted for censoring, over all horizons."""
    loss, risk = np.zeros(len(tuning)), risk.clip(1e-9, 1 - 1e-9)
    for outcome in range(risk.shape[1]):
        rows = tuning.at_risk(outcome)
        for days, own in zip(horizons_days, risk[rows, outcome].T, strict=True):
            known = tuning[rows].outcomes(outcome, days)
            weights = censoring_weights(known, known.once())[0]
            loss[rows] -= weights * np.log(np.where(known.is_case, own, 1 - own))
    return np.bincount(np.unique(tuning.person, return_inverse=True)[1], loss).astype(np.float64)


def _clearly_above_zero(differences: Floats) -> bool:
    return bool(differences.mean() > CLEAR_ERRORS * differences.std() / np.sqrt(len(differences)))


def _sentence(in_use: Sequence[str], why: str) -> str:
    model = f"the mean of {_listed(in_use)}" if len(in_use) > 1 else f"{_listed(in_use)} alone"
    return f"The model in use is {model}, because {why}."


def _listed(members: Sequence[str]) -> str:
    *others, last = (MEMBERS[name] for name in members)
    return f"{', '.join(others)} and {last}" if others else last
