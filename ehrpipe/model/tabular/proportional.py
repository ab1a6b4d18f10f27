"""What `linear` and `boosted` share: scores that multiply a baseline hazard, and how it is learnt.

Each cause of each outcome has a score, which it may share, unless it had too few events. A model is
fitted without each validation fold, and the family is the mean of those models. Their scores on the
folds that they did not see set the baseline hazard.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from scipy import sparse

from ehrpipe.evaluation.censoring import Floats
from ehrpipe.evaluation.label_arrays import read_landmarks
from ehrpipe.indices import Indices
from ehrpipe.model.risks import logits_of_hazards, time_bins
from ehrpipe.model.tabular.examples import Examples, gather_examples
from ehrpipe.model.tabular.features import Features, Matrix
from ehrpipe.model.tabular.linear import Coefficients
from ehrpipe.model.tabular.risk_sets import RiskSets, time_at_risk
from ehrpipe.tensors.labels import COMPETING, OCCURRED, Prepared
from ehrpipe.tensors.shards import Shard

# A bin's cumulative hazard stays between these, which are as good as never and as certain.
LOG_HAZARD_RANGE = (-30.0, 5.0)
FEWEST_TO_FIT = 5  # subjects with a cause; with fewer, everyone gets its crude rate
# Landmarks with an outcome. Proportional hazards get the most out of fewer. With more, it matters
# that they are not quite true, so the fit aims at the risks themselves.
MANY_EVENTS = 2_000

Cause = tuple[int, int]  # an outcome, and 0 for itself or 1 for what competes with it


class Scores(Protocol):
    """A dataclass of arrays, two of which are `columns`, the features in use, and `intercepts`."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def columns(self) -> NDArray[np.int32]: ...
    @property
    def parameters(self) -> int: ...
    def scores(self, features: Matrix) -> Floats: ...
    @classmethod
    def mean(cls, models: Sequence[Self]) -> Self: ...


# From risk sets and a seed, a model for each validation fold, on the examples' own columns.
Fit = Callable[[Examples, Sequence[RiskSets], int], Sequence[Scores]]


@dataclass(frozen=True, eq=False)
class ProportionalHazards:
    features: Features
    terms: Scores
    log_baseline: NDArray[np.float64]  # (outcomes, bins, causes) of each bin's cumulative hazard
    slopes: NDArray[np.float64]  # (scores, outcomes, bins, causes) each score's effect on its log

    def logits(self, shard: Shard, visit_index: Indices) -> NDArray[np.float32]:
        """(landmarks, outcomes, bins, causes)."""
        return logits_of_each([self], shard, visit_index)[0]

    def logits_of_rows(self, rows: Matrix) -> Floats:
        effects = self.terms.scores(rows) @ self._sparse_slopes
        log_hazards = self.log_baseline + effects.reshape(-1, *self.log_baseline.shape)
        return logits_of_hazards(np.exp(np.clip(log_hazards, *LOG_HAZARD_RANGE)))

    @cached_property
    def _sparse_slopes(self) -> sparse.csr_array:
        """Each cause takes one score, however many there are."""
        return sparse.csr_array(self.slopes.reshape(len(self.slopes), self.log_baseline.size))

    @property
    def parameters(self) -> int:
        return self.terms.parameters + self.log_baseline.size

    def to_bytes(self) -> bytes:
        arrays = {field.name: getattr(self.terms, field.name) for field in fields(self.terms)}
        arrays |= {"log_baseline": self.log_baseline, "slopes": self.slopes}
        return safetensors.numpy.save({k: np.ascontiguousarray(a) for k, a in arrays.items()})

    @classmethod
    def from_bytes(cls, stored: bytes, features: Features, kinds: Iterable[type[Scores]]) -> Self:
        """The names of its arrays tell which of the `kinds` it holds."""
        arrays = safetensors.numpy.load(stored)
        log_baseline, slopes = arrays.pop("log_baseline"), arrays.pop("slopes")
        [kind] = (kind for kind in kinds if {f.name for f in fields(kind)} == arrays.keys())
        return cls(features, kind(**arrays), log_baseline, slopes)


def logits_of_each(
    models: Sequence[ProportionalHazards], shard: Shard, visit_index: Indices
) -> list[NDArray[np.float32]]:
    """Models with one vocabulary share their rows, which are most of the work."""
    logits = [np.empty((len(visit_index), *m.log_baseline.shape), np.float32) for m in models]
    if models:
        features = models[0].features.filling(np.concatenate([m.terms.columns for m in models]))
        for places, rows in features.blocks(shard, visit_index):
            for own, model in zip(logits, models, strict=True):
                own[places] = model.logits_of_rows(rows)
    return logits


@dataclass(frozen=True, eq=False)
class FittedFamily:
    model: ProportionalHazards
    without_tuning: ProportionalHazards  # the first fold's, which `tuning` can judge
    folds: int
    landmarks: int  # that it learnt from
    available: int  # more, where memory held only a sample


def _scores_taken(prepared: Prepared, cases: Mapping[Cause, int]) -> dict[Cause, Cause]:
    """Whose score each cause takes. Death may compete with every outcome, and is fitted only once.

    It is fitted where it is an outcome, or else where most subjects have it. A cause that takes
    another's score still has its own slopes and baseline.
    """
    enough = [cause for cause, count in cases.items() if count >= FEWEST_TO_FIT]
    fitted: dict[str, Cause] = {}
    for cause in sorted(enough, key=lambda cause: (cause[1], -cases[cause])):
        fitted.setdefault(prepared.cause_name(*cause), cause)
    return {cause: fitted[prepared.cause_name(*cause)] for cause in enough}


def too_rare_to_fit(prepared: Prepared) -> list[str]:
    """The outcomes for which these families give everyone the crude rate."""
    landmarks = read_landmarks(prepared)
    known = landmarks[~landmarks.in_split("held_out")]
    cases = (len(np.unique(known.subject[is_case])) for is_case in known.event.T == OCCURRED)
    return [name for name, n in zip(prepared.outcomes, cases, strict=True) if n < FEWEST_TO_FIT]


def _risk_sets(prepared: Prepared, examples: Examples) -> dict[Cause, RiskSets]:
    """If an outcome has many events and more that compete, incidence is fitted directly.

    The errors of two hazards would add up. Every outcome then has a single cause.
    """
    edges, landmarks, weights = (
        time_bins(prepared.horizons_days),
        examples.landmarks,
        examples.weights,
    )
    occurred, competing = (landmarks.event == event for event in (OCCURRED, COMPETING))
    is_outweighed = weights @ competing > weights @ occurred
    is_direct = (is_outweighed & (occurred.sum(axis=0) >= MANY_EVENTS)).any()
    lots, risk_sets = np.random.default_rng(0).random(len(weights)), {}
    for outcome, causes in enumerate(prepared.outcome_causes):
        known = landmarks.outcomes(outcome, max(prepared.horizons_of(outcome)))
        days = time_at_risk(known, weights, lots) if is_direct else known.duration_days
        for cause in range(1 if is_direct else causes):
            risk_sets[outcome, cause] = RiskSets.of(days, known.event == cause + 1, weights, edges)
    return risk_sets


def _aimed(sets: RiskSets, horizons_days: tuple[float, ...]) -> RiskSets:
    """An early event bears on the risk at every horizon, and a late one only on the last."""
    return (
        replace(sets, horizons_days=horizons_days) if sets.is_event.sum() >= MANY_EVENTS else sets
    )


def learn(fit: Fit, prepared: Prepared, features: Features, seed: int = 0) -> FittedFamily:
    examples = gather_examples(prepared, features)
    landmarks, risk_sets = examples.landmarks, _risk_sets(prepared, examples)
    cases = {key: len(np.unique(landmarks.subject[s.events > 0])) for key, s in risk_sets.items()}
    taken = _scores_taken(prepared, cases)
    fitted = sorted(set(taken.values()))
    if fitted and len(examples.columns):
        aimed = [_aimed(risk_sets[key], prepared.horizons_of(key[0])) for key in fitted]
        by_fold = fit(examples, aimed, seed)
    else:
        nothing = np.empty(0, np.int32), np.zeros((len(fitted), 0)), np.zeros(len(fitted))
        by_fold = [Coefficients(*nothing)] * examples.validation_folds

    scores = np.array([own.scores(examples.matrix) for own in by_fold])
    means = np.average(scores, axis=1, weights=examples.weights)
    scores -= means[:, None]
    by_fold = [
        replace(own, columns=examples.columns[own.columns], intercepts=-mean)
        for own, mean in zip(by_fold, means, strict=True)
    ]
    validated = examples.fold < examples.validation_folds
    unseen = scores[np.where(validated, examples.fold, 0), np.arange(len(landmarks))]

    causes = 1 + max(cause for _, cause in risk_sets)
    shape = (len(prepared.outcomes), len(risk_sets[0, 0].edges) - 1, causes)
    log_baseline = np.full(shape, LOG_HAZARD_RANGE[0])
    slopes = np.zeros((len(fitted), *shape))
    for (outcome, cause), sets in risk_sets.items():
        score, slope = np.zeros(len(landmarks)), np.zeros(shape[1])
        if (outcome, cause) in taken:
            index = fitted.index(taken[outcome, cause])
            score = unseen[:, index]
            per_case = np.count_nonzero(sets.events) / cases[outcome, cause]
            slopes[index, outcome, :, cause] = slope = sets.among(validated).slopes(score, per_case)
        log_baseline[outcome, :, cause] = sets.log_baseline(score, slope)

    def model(terms: Scores) -> ProportionalHazards:
        return ProportionalHazards(features, terms, log_baseline, slopes)

    mean = type(by_fold[0]).mean(by_fold)
    return FittedFamily(
        model(mean), model(by_fold[0]), len(by_fold), len(landmarks), examples.available
    )
