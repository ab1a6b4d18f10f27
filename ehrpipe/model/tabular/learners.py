"""From prepared shards and labels to a `linear` or `boosted` model.

Both are cross-validated alike. A model is fitted without each validation fold, and the family is
the mean of those models. Their scores on the folds that they did not see set the baseline hazard.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ehrpipe.evaluation.names import Learner
from ehrpipe.model.hazards import time_bins
from ehrpipe.model.tabular.examples import Examples, gather_examples
from ehrpipe.model.tabular.features import Features
from ehrpipe.model.tabular.fit_linear import fit_linear
from ehrpipe.model.tabular.linear import Coefficients
from ehrpipe.model.tabular.proportional import LOG_HAZARD_RANGE, ProportionalHazards
from ehrpipe.model.tabular.risk_sets import RiskSets
from ehrpipe.model.tabular.trees import Trees
from ehrpipe.tensors.labels import Prepared
from ehrpipe.tensors.vocabulary import Vocabulary

FEWEST_TO_FIT = 5  # subjects with a cause; with fewer, everyone gets its crude rate

Cause = tuple[int, int]  # an outcome, and 0 for itself or 1 for what competes with it


@dataclass(frozen=True, eq=False)
class FittedFamily:
    model: ProportionalHazards
    # Each fitted without one validation fold. The first has not seen `tuning`, which can judge it.
    by_fold: tuple[ProportionalHazards, ...]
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


def learn(learner: Learner, prepared: Prepared, seed: int = 0) -> FittedFamily:
    features = Features(Vocabulary.load(prepared.vocabulary), person_only=learner == "prior-use")
    examples = gather_examples(prepared, features)
    edges, landmarks = time_bins(prepared.horizons_days), examples.landmarks
    risk_sets = {
        (outcome, cause): RiskSets.of(
            landmarks.duration_days[:, outcome],
            landmarks.event[:, outcome] == cause + 1,
            examples.weights,
            edges,
        )
        for outcome, causes in enumerate(prepared.outcome_causes)
        for cause in range(causes)
    }
    cases = {key: len(np.unique(landmarks.subject[s.events > 0])) for key, s in risk_sets.items()}
    taken = _scores_taken(prepared, cases)
    fitted = sorted(set(taken.values()))
    scorers = _fit(learner, examples, [risk_sets[key] for key in fitted], features, seed)

    scores = np.array([scorer.scores(examples.matrix) for scorer in scorers])
    means = np.average(scores, axis=1, weights=examples.weights)
    scores -= means[:, None]
    scorers = [
        replace(scorer, columns=examples.columns[scorer.columns], intercepts=-mean)
        for scorer, mean in zip(scorers, means, strict=True)
    ]
    validated = np.isin(examples.fold, examples.validation_folds)
    unseen = scores[np.where(validated, examples.fold, 0), np.arange(len(landmarks))]

    shape = (len(prepared.outcomes), len(edges) - 1, prepared.causes)
    log_baseline = np.full(shape, LOG_HAZARD_RANGE[0])
    slopes = np.zeros((len(fitted), *shape))
    for (outcome, cause), sets in risk_sets.items():
        own, slope = np.zeros(len(landmarks)), np.zeros(shape[1])
        if (outcome, cause) in taken:
            index = fitted.index(taken[outcome, cause])
            own, per_case = unseen[:, index], np.count_nonzero(sets.events) / cases[outcome, cause]
            slopes[index, outcome, :, cause] = slope = sets.among(validated).slopes(own, per_case)
        log_baseline[outcome, :, cause] = sets.log_baseline(own, slope, edges)

    def model(scorer: Coefficients | Trees) -> ProportionalHazards:
        return ProportionalHazards(features, scorer, log_baseline, slopes)

    mean = type(scorers[0]).mean(scorers)  # type: ignore[arg-type]  # all are of one kind
    return FittedFamily(model(mean), tuple(map(model, scorers)), len(landmarks), examples.available)


def _fit(
    learner: Learner,
    examples: Examples,
    risk_sets: Sequence[RiskSets],
    features: Features,
    seed: int,
) -> Sequence[Coefficients | Trees]:
    if not (risk_sets and len(examples.columns)):
        nothing = np.zeros((len(risk_sets), 0))
        constant = Coefficients(np.empty(0, np.int32), nothing, np.zeros(len(risk_sets)))
        return [constant] * len(examples.validation_folds)
    if learner == "boosted":
        from ehrpipe.model.tabular.fit_trees import fit_boosted

        return fit_boosted(examples, risk_sets, seed, features.vocabulary.min_subjects or 1)
    return fit_linear(examples, risk_sets, features)
