"""The members' weights in a blend, from risks for `tuning` by fits that did not learn from it.

The weights are the likeliest under a normal prior around the usual shares. So a few dozen events
hardly move them, and some hundreds decide them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy  # which loads its slow optimisers only when they are used
from scipy import special

from ehrpipe.evaluation.censoring import Flags, Floats, count_subjects
from ehrpipe.evaluation.label_arrays import Landmarks
from ehrpipe.model.families import FAMILIES

# Prior standard deviations: of a weight around its share, and of an outcome's around that weight.
SPREAD, OUTCOME_SPREAD = 0.25, 0.1
FEWEST_FOR_OWN = 50  # subjects of `tuning` with an outcome, for it to get weights of its own
LEAST_CHANGE = 0.05  # from the common weights, for those to be worth stating
LEAST_WEIGHT = 0.03  # a smaller one is not worth the time that its member takes to score


@dataclass(frozen=True)
class Choice:
    weights: dict[str, float]  # of every member, adding up to 1
    why: str
    by_outcome: dict[str, dict[str, float]] = field(default_factory=dict)  # where they differ

    @property
    def in_use(self) -> list[str]:
        return [name for name, weight in self.weights.items() if weight]

    @property
    def reason(self) -> str:
        """Which model is in use, and why."""
        parts = [f"{FAMILIES[name].title} ({self.weights[name]:.0%})" for name in self.in_use]
        alone = f"{FAMILIES[self.in_use[0]].title} alone"
        model = f"a blend of {_listed(parts)}" if len(parts) > 1 else alone
        text = f"The model in use is {model}, because {self.why}."
        if unused := [FAMILIES[name].title for name in self.weights if name not in self.in_use]:
            text += f" It gives no weight to {_listed(unused)}."
        if self.by_outcome:
            own = [
                f"{outcome} ({', '.join(f'{weights[name]:.0%}' for name in self.in_use)})"
                for outcome, weights in self.by_outcome.items()
            ]
            text += f" Weights of their own, in that order, go to {_listed(own)}."
        return text


@dataclass(frozen=True, eq=False)
class _Evidence:
    """Of one outcome, with a column for each landmark and horizon.

    A blend is a mean of hazards' logits, and the log odds of its risk are nearly the same mean.
    """

    log_odds: Floats  # (members, columns)
    is_case: Flags
    counts: Floats  # for censoring, and so that a subject with the outcome counts once in all
    cases: int  # subjects

    @classmethod
    def of(
        cls, risks: Floats, tuning: Landmarks, outcome: int, horizons_days: Sequence[float]
    ) -> "_Evidence":
        """`risks` is (members, horizons, landmarks)."""
        rows = tuning.at_risk(outcome)
        at_risk = tuning[rows]
        known = [at_risk.outcomes(outcome, days) for days in horizons_days]
        is_case = np.array([own.is_case for own in known])
        cases = count_subjects(at_risk.person, np.flatnonzero(is_case.any(axis=0)))
        counts = np.concatenate([own.weights for own in known])
        counts *= cases / max(counts[is_case.ravel()].sum(), 1)
        log_odds = special.logit(risks[..., rows].clip(1e-9, 1 - 1e-9)).reshape(len(risks), -1)
        return cls(log_odds, is_case.ravel(), counts, cases)

    def loss(self, weights: Floats) -> tuple[float, Floats]:
        """The log loss and its gradient, after the best offset, which calibration will supply."""
        log_odds = np.einsum("m,mc->c", weights, self.log_odds)
        for _ in range(20):
            risks = special.expit(log_odds)
            excess = self.counts * (risks - self.is_case)
            step = excess.sum() / ((self.counts * risks * (1 - risks)).sum() + 1e-9)
            if abs(step) < 1e-6:
                break
            log_odds -= np.clip(step, -1, 1)
        losses = np.logaddexp(0, log_odds) - self.is_case * log_odds
        return (self.counts * losses).sum(), np.einsum("mc,c->m", self.log_odds, excess)


def weigh_members(
    risks: Mapping[str, Floats],
    shares: Mapping[str, float],
    tuning: Landmarks,
    outcome_horizons: Mapping[str, Sequence[float]],
) -> Choice:
    """`risks` are (landmarks, outcomes, horizons), and `shares` hold where there is no evidence."""
    all_days, evidence = sorted(set().union(*outcome_horizons.values())), {}
    for number, (outcome, days) in enumerate(outcome_horizons.items()):
        own = np.array([risk[:, number, np.isin(all_days, days)].T for risk in risks.values()])
        if (found := _Evidence.of(own, tuning, number, sorted(days))).cases:
            evidence[outcome] = found

    def by_name(weights: Floats) -> dict[str, float]:
        return dict(zip(risks, (weights / weights.sum()).tolist(), strict=True))

    usual = np.array([shares[name] for name in risks]) / sum(shares[name] for name in risks)
    if not evidence:
        return Choice(by_name(usual), "no subject of tuning has an outcome to weigh the members by")
    common = _likeliest([*evidence.values()], usual, SPREAD)
    by_outcome = {}
    for outcome, found in evidence.items():
        if len(evidence) > 1 and found.cases >= FEWEST_FOR_OWN:
            weights = _likeliest([found], common, OUTCOME_SPREAD)
            if np.abs(weights - common).max() > LEAST_CHANGE:
                by_outcome[outcome] = by_name(weights)
    return Choice(by_name(common), "the evidence of tuning favours that", by_outcome)


def _likeliest(evidence: Sequence[_Evidence], prior: Floats, spread: float) -> Floats:
    """In whole percent, none below 0, adding up to about 1. A prior of 0 stays."""
    scale = sum(own.cases for own in evidence) + spread**-2  # brings the curvature near 1

    def objective(weights: Floats) -> tuple[float, Floats]:
        losses, gradients = zip(*(own.loss(weights) for own in evidence), strict=True)
        away = (weights - prior) / spread
        loss = float(sum(losses) + away @ away / 2)
        return loss / scale, (sum(gradients) + away / spread) / scale

    found = scipy.optimize.minimize(
        objective,
        prior,
        jac=True,
        method="SLSQP",
        bounds=[(0, float(share > 0)) for share in prior],
        constraints=scipy.optimize.LinearConstraint(np.ones(len(prior)), 1, 1),
        tol=1e-7,
    )
    return np.where(found.x >= LEAST_WEIGHT, found.x.round(2), 0)


def _listed(words: Sequence[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
