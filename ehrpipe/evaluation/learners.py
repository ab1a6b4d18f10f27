"""The baselines' classifiers, from scikit-learn. Import this late: a GPU image may lack it.

Each predicts "the outcome within the horizon" from landmarks whose status is known, weighted for
censoring, with competing events among the controls. That estimates the cumulative incidence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from ehrpipe.evaluation.calibration import fit_line
from ehrpipe.evaluation.features import BASIC_COLUMNS, Matrix
from ehrpipe.evaluation.outcomes import Flags, Floats

LogOdds = Callable[[Matrix], Floats]

INVERSE_PENALTIES = (0.1, 0.001, 10.0)
TREE_LEAVES = (4, 16)
UNTUNED_TREES = 50
# On less, threads wait for each other longer than they work.
CELLS_WORTH_THREADS = 20_000_000


@dataclass(frozen=True, eq=False)
class Examples:
    features: Matrix
    is_case: Flags
    weights: Floats


def fit_logistic(train: Examples, tuning: Examples | None) -> LogOdds:
    """On age, sex and prior use alone."""
    scaler = StandardScaler().fit(_basic(train.features))
    scaled = scaler.transform(_basic(train.features))

    def fit(inverse_penalty: float) -> LogOdds:
        model = LogisticRegression(C=inverse_penalty, solver="newton-cholesky")
        model.fit(scaled, train.is_case, sample_weight=train.weights)
        return lambda features: _log_odds(model, scaler.transform(_basic(features)))

    with threadpool_limits(1):
        return _best(list(map(fit, INVERSE_PENALTIES[: None if tuning else 1])), tuning)


def fit_boosting(train: Examples, tuning: Examples | None, longer: LogOdds | None) -> LogOdds:
    """`longer` is the fit for a longer horizon. It saw more events, so rescaled it often wins."""
    threads = None if train.features.size > CELLS_WORTH_THREADS else 1

    def fit(leaves: int) -> LogOdds:
        model = HistGradientBoostingClassifier(
            max_iter=500 if tuning else UNTUNED_TREES,
            max_leaf_nodes=leaves,
            learning_rate=0.15,
            max_bins=100,  # one for each year of age
            min_samples_leaf=40,
            l2_regularization=10,
            early_stopping=tuning is not None,
            n_iter_no_change=10,
            random_state=0,
        )
        validation = tuning and {
            "X_val": tuning.features,
            "y_val": tuning.is_case,
            "sample_weight_val": tuning.weights,
        }
        model.fit(train.features, train.is_case, sample_weight=train.weights, **(validation or {}))

        def score(features: Matrix) -> Floats:
            with threadpool_limits(threads):
                return _log_odds(model, features)

        return score

    with threadpool_limits(threads):
        # Large trees need many events; a shorter horizon gets them through `longer`.
        sizes = TREE_LEAVES if tuning and not longer else TREE_LEAVES[:1]
        candidates = [fit(leaves) for leaves in sizes]
    if longer and tuning:
        intercept, slope = fit_line(longer(tuning.features), tuning.is_case, tuning.weights)
        if slope > 0:
            candidates.append(lambda features: intercept + slope * longer(features))
    return _best(candidates, tuning)


def _best(candidates: Sequence[LogOdds], tuning: Examples | None) -> LogOdds:
    """By log loss on `tuning`; without it, the first."""
    if tuning is None:
        return candidates[0]
    sign = np.where(tuning.is_case, -1, 1)
    return min(
        candidates,
        key=lambda score: np.average(
            np.logaddexp(0, sign * score(tuning.features)), 0, tuning.weights
        ),
    )


def _basic(features: Matrix) -> Floats:
    return features[:, :BASIC_COLUMNS].astype(np.float64)


def _log_odds(model: Any, features: Matrix | Floats) -> Floats:
    return np.asarray(model.decision_function(features), dtype=np.float64)
