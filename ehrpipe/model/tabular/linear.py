"""The `linear` family: a weighted sum of a landmark's features.

No such sum can say which of two conditions came first. So each pair of a few codes adds a column,
which is 1 or -1 by their order, and 0 unless both were seen, first in different visits.

It is fitted by ridge regression on the partial likelihood, twice. The first fit treats all codes
alike, which suits many small effects. The second penalises most the codes in which the first found
least, which suits a few large ones. Validation picks the penalty of each, and the better fit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ehrpipe.evaluation.censoring import Floats
from ehrpipe.indices import Indices
from ehrpipe.model.tabular.chains import Numbers
from ehrpipe.model.tabular.descent import minimise
from ehrpipe.model.tabular.examples import Examples
from ehrpipe.model.tabular.features import Matrix
from ehrpipe.model.tabular.risk_sets import RiskSets
from ehrpipe.progress import progress

PENALTIES = tuple(10_000 / 3**step for step in range(9))
# Prior standard deviations, against that of a code's value. Age nearly always matters.
SCALES = {"age": 10.0, "female": 2.0, "male": 2.0, "count": 0.5}
GENERAL_SCALE = 2.0
ORDER_SCALE = 0.5
MOST_ORDERED_CODES = 16  # the strongest, by a rough fit. Their order counts if validation gains
SCREENING_PENALTIES = (100,)


@dataclass(frozen=True, eq=False)
class Coefficients:
    columns: NDArray[np.int32]  # the features in use
    weights: NDArray[np.float64]  # (scores, columns + pairs) log hazard ratios
    intercepts: NDArray[np.float64]  # (scores,)
    # (codes, 2) into `columns`: "seen" and "early onset" of the codes whose order counts
    ordered: NDArray[np.int32] = field(default_factory=lambda: np.empty((0, 2), np.int32))

    @property
    def parameters(self) -> int:
        return self.weights.size

    def scores(self, features: Matrix) -> NDArray[np.float64]:
        """(landmarks, scores)."""
        used = with_orders(features[:, self.columns], self.ordered)
        return np.asarray(used @ self.weights.T + self.intercepts)

    @classmethod
    def mean(cls, models: Sequence["Coefficients"]) -> "Coefficients":
        """Of models with the same columns."""
        return cls(
            models[0].columns,
            np.mean([model.weights for model in models], axis=0),
            np.mean([model.intercepts for model in models], axis=0),
            models[0].ordered,
        )


def with_orders(matrix: Matrix, ordered: NDArray[np.int32]) -> Matrix:
    """The matrix, and then a column for each pair of the `ordered` codes."""
    if len(ordered) < 2:
        return matrix
    seen, early_onset = matrix[:, ordered[:, 0]], matrix[:, ordered[:, 1]]
    earliness = early_onset + (seen - seen * early_onset.sign())  # 1 is the first visit
    first, second = np.triu_indices(len(ordered), 1)
    orders = (earliness[:, first] - earliness[:, second]).sign() * seen[:, first] * seen[:, second]
    return sparse.hstack([matrix, orders], "csr")


@dataclass(frozen=True, eq=False)
class _Path:
    """For each score, the best fit along a path of penalties."""

    weights: Floats  # (scores, folds, columns)
    losses: Floats  # (scores,) on validation
    steps: Indices  # (scores,) into the penalties


def fit_linear(examples: Examples, risk_sets: Sequence[RiskSets], seed: int) -> list[Coefficients]:
    """All scores and folds are fitted together, so that they share each pass over the matrix."""
    names = [examples.features.names[column] for column in examples.columns]
    scales = np.array([SCALES.get(name, 1 if code else GENERAL_SCALE) for code, name in names])
    group = np.unique([code or name for code, name in names], return_inverse=True)[1]

    problem = _Problem(examples, examples.matrix, risk_sets)
    ordered = _codes_with_onsets(names)
    if len(ordered) > 1:
        rough = problem.follow_path(scales, SCREENING_PENALTIES)
        strength = np.bincount(group, (rough.weights**2).sum(axis=(0, 1)))[group[ordered[:, 0]]]
        ordered = ordered[np.argsort(-strength, kind="stable")[:MOST_ORDERED_CODES]]
        pairs = math.comb(len(ordered), 2)
        wider = _Problem(examples, with_orders(examples.matrix, ordered), risk_sets)
        wider_scales = np.append(scales, np.full(pairs, ORDER_SCALE))
        if wider.follow_path(wider_scales, SCREENING_PENALTIES).losses.sum() < rough.losses.sum():
            problem, scales = wider, wider_scales
            group = np.append(group, group.max() + 1 + np.arange(pairs))
        else:
            ordered = ordered[:0]

    with progress("Fitting the linear model", "penalties") as advance:
        even = problem.follow_path(scales, advance=advance)
        relevance = _relevance(even.weights / scales, group)
        adapted = problem.follow_path(scales * relevance, after=even, advance=advance)
    weights = np.where((adapted.losses < even.losses)[:, None, None], adapted.weights, even.weights)
    columns = np.arange(len(names), dtype=np.int32)
    return [Coefficients(columns, w, np.zeros(len(w)), ordered) for w in weights.swapaxes(0, 1)]


def _codes_with_onsets(names: Sequence[tuple[str, str]]) -> NDArray[np.int32]:
    """(codes, 2): the columns that tell when a code arose, where it does not always come first."""
    place = {name: column for column, name in enumerate(names)}
    found = [
        (place[code, "seen"], column)
        for (code, name), column in place.items()
        if name == "early onset" and (code, "seen") in place
    ]
    return np.array(found, np.int32).reshape(-1, 2)


def _relevance(weights: Floats, group: Indices) -> Floats:
    """A column's new scale: from its own weight and those of its code, around a mean of 1."""
    squares = weights**2
    by_group = np.apply_along_axis(lambda row: np.bincount(group, row), 2, squares)
    squares = (squares + (by_group / np.bincount(group))[..., group]) / 2
    return np.asarray(np.sqrt(squares / (squares.mean(axis=2, keepdims=True) + 1e-30)))


class _Problem:
    def __init__(self, examples: Examples, matrix: Matrix, risk_sets: Sequence[RiskSets]) -> None:
        folds = examples.held_back()
        self.shape = (len(risk_sets), len(folds), matrix.shape[1])
        self._fitted = [[sets.among(~fold) for fold in folds] for sets in risk_sets]
        self._held_back = [[sets.among(fold) for fold in folds] for sets in risk_sets]
        self._scores, self._sums = partial(_product, matrix), partial(_product, matrix.T)
        # Of the loss at the start, along each column. Scaling by it evens the optimiser's work.
        expected = np.array([sets.loss(np.zeros(len(sets.weights)))[1] for sets in risk_sets])
        squares = expected @ matrix.power(2)
        centring = self._sums(expected) ** 2 / expected.sum(axis=1, keepdims=True)
        self._curvature = np.maximum(squares - centring, 0)[:, None]

    def follow_path(
        self,
        scales: Floats,
        penalties: Sequence[float] = PENALTIES,
        after: _Path | None = None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> _Path:
        """Each score goes on to weaker penalties for as long as it gains on validation.

        It starts from where the path that it comes `after` ended, at a stronger penalty than that.
        """
        scores, scales = self.shape[0], np.broadcast_to(scales, self.shape)
        start = after.weights.copy() if after else np.zeros(self.shape)
        best = _Path(start, np.full(scores, np.inf), np.zeros(scores, np.int64))
        active, step = np.arange(scores), (after.steps - 1).clip(0) if after else best.steps.copy()
        while len(active):
            spread = scales[active] / np.sqrt(np.take(penalties, step))[:, None, None]
            weights = self._fit(active, best.weights[active], spread)
            losses = np.array(
                [
                    sum(
                        sets.loss(row)[0]
                        for sets, row in zip(self._held_back[score], rows, strict=True)
                    )
                    for score, rows in zip(active, self._scores(weights), strict=True)
                ]
            )
            advance(1)
            gains = losses < best.losses[active]
            active, step = active[gains], step[gains]
            best.weights[active], best.losses[active] = weights[gains], losses[gains]
            best.steps[active] = step
            goes_on = step + 1 < len(penalties)
            active, step = active[goes_on], step[goes_on] + 1
        return best

    def _fit(self, active: Indices, start: Floats, spread: Floats) -> Floats:
        """The weights at the optimum, under a normal prior with these standard deviations."""
        fitted = [sets for score in active for sets in self._fitted[score]]
        unit = (1 / np.sqrt(self._curvature[active] * spread**2 + 1)).reshape(len(fitted), -1)
        weight_unit = spread.reshape(unit.shape) * unit

        def objective(problems: Indices, points: Floats) -> tuple[Floats, Floats]:
            standard = points * unit[problems]
            losses, rows = (
                (standard**2).sum(axis=1) / 2,
                self._scores(points * weight_unit[problems]),
            )
            for index, problem in enumerate(problems):
                loss, expected = fitted[problem].loss(rows[index])
                losses[index] += loss
                np.subtract(expected, fitted[problem].events, out=rows[index], casting="same_kind")
            return losses, self._sums(rows) * weight_unit[problems] + standard * unit[problems]

        points = minimise(objective, start.reshape(unit.shape) / (weight_unit + 1e-30))
        return np.asarray((points * weight_unit).reshape(start.shape))


def _product(matrix: Matrix, vectors: Floats) -> Floats:
    """With each vector along the last axis. In float32, or SciPy would copy the matrix."""
    sums = matrix @ _transposed(vectors.reshape(-1, vectors.shape[-1]))
    return _transposed(sums).reshape(*vectors.shape[:-1], -1)


def _transposed(array: Floats, tile: int = 512) -> Floats:
    """Tile by tile, which stays in the cache."""
    flipped: Numbers = np.empty(array.shape[::-1], np.float32)
    for row, column in product(*(range(0, size, tile) for size in array.shape)):
        rows, columns = slice(row, row + tile), slice(column, column + tile)
        flipped[columns, rows] = array[rows, columns].T
    return flipped
