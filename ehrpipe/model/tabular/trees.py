"""The `boosted` family: sums over decision trees. LightGBM fits them, and they are kept as arrays.

Every tree is complete and of one depth. Node 0 is its root, and the children of node i are
2i + 1 and 2i + 2. Where the fitted tree ended sooner, all the leaves below hold the same value.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ehrpipe.errors import UsageError
from ehrpipe.evaluation.censoring import Flags, Floats
from ehrpipe.indices import Indices, opens_run
from ehrpipe.model.tabular.examples import Examples
from ehrpipe.model.tabular.features import Matrix
from ehrpipe.model.tabular.risk_sets import RiskSets
from ehrpipe.progress import progress
from ehrpipe.threads import in_threads

if TYPE_CHECKING:
    import lightgbm

NO_LIGHTGBM = "LightGBM cannot be imported here. Install it with `pip install lightgbm`."
ROWS_PER_BLOCK = 2_048
CELLS_PER_BLOCK = 200_000  # landmarks times trees or splits: small enough to stay in the cache
MOST_TREES = 1500
PATIENCE = 2  # trees without a gain, times the learning rate
# Each fold draws so many landmarks without the event for each that has it, within these limits.
DRAWN_PER_CASE, FEWEST_DRAWN, MOST_DRAWN = 8, 12_000, 150_000
QUICK_RATE = 0.1  # of learning, with more landmarks than `FEWEST_DRAWN`
# For many landmarks that hold over this share of the columns, as hourly measurements do.
DENSE_SHARE = 0.2
DENSE_PARAMETERS = {
    "learning_rate": 0.05,
    "max_depth": 6,
    "num_leaves": 24,
    "lambda_l2": 20,
    "force_row_wise": False,
    "force_col_wise": True,
    "feature_fraction": 0.15,
    "feature_fraction_bynode": 1,
}
MOST_AT_ONCE = 4  # scores, each in a thread with its own copy of the features
FEWEST_EVENTS = 5  # observed or expected, among the landmarks that hold a column
PARAMETERS = {
    "max_depth": 4,
    "num_leaves": 8,
    "learning_rate": 0.05,
    "extra_trees": True,  # thresholds at random make smoother curves from few events
    "feature_fraction_bynode": 0.3,
    "min_data_in_leaf": 20,
    "min_sum_hessian_in_leaf": 1,
    "lambda_l2": 10,
    "max_bin": 63,
    "use_missing": False,
    "metric": "None",
    "deterministic": True,
    "force_row_wise": True,  # several times quicker on thousands of sparse columns
    "num_threads": 1,  # so that the trees do not depend on the machine
    "verbosity": -1,
}

Node = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Trees:
    columns: NDArray[np.int32]  # the features in use
    splits: NDArray[np.int32]  # (trees, nodes) into `columns`
    thresholds: NDArray[np.float64]  # (trees, nodes) a larger value goes to the second child
    leaves: NDArray[np.float64]  # (trees, nodes + 1)
    targets: NDArray[np.int64]  # (trees,) the score that each adds to
    intercepts: NDArray[np.float64]  # (scores,)

    @property
    def parameters(self) -> int:
        return self.leaves.size

    def scores(self, features: Matrix) -> NDArray[np.float64]:
        """(landmarks, scores)."""
        used = features[:, self.columns]
        scores = np.tile(self.intercepts[:, None], used.shape[0])
        for start in range(0, used.shape[0], ROWS_PER_BLOCK):
            rows = slice(start, start + ROWS_PER_BLOCK)
            answers = self._answers(used[rows])
            step = max(CELLS_PER_BLOCK // (8 * answers.shape[1]), 1)
            for score, own in enumerate(scores[:, rows]):
                trees, total = np.flatnonzero(self.targets == score), np.zeros(8 * answers.shape[1])
                for first in range(0, len(trees), step):
                    reached = self._leaves_reached(answers, trees[first : first + step])
                    reached[0] += total  # tree by tree, so that no sum depends on the step
                    total = reached.sum(axis=0)
                own += total[: len(own)]
        return scores.T

    @classmethod
    def mean(cls, models: Sequence["Trees"]) -> "Trees":
        features = np.concatenate([model.columns[model.splits] for model in models])
        columns, splits = np.unique(features, return_inverse=True)
        return cls(
            columns=columns,
            splits=splits.reshape(features.shape).astype(np.int32),
            thresholds=np.concatenate([model.thresholds for model in models]),
            leaves=np.concatenate([model.leaves for model in models]) / len(models),
            targets=np.concatenate([model.targets for model in models]),
            intercepts=np.mean([model.intercepts for model in models], axis=0),
        )

    @cached_property
    def _questions(self) -> tuple[Indices, NDArray[np.float32], Indices]:
        """The columns and thresholds of the distinct splits, and which of them each node asks."""
        limits = self.thresholds.astype(np.float32)  # rounded down, which parts float32 alike
        limits = np.where(limits > self.thresholds, np.nextafter(limits, -np.inf), limits)
        packed = self.splits.astype(np.int64) << 32 | limits.view(np.uint32)
        distinct, asked = np.unique(packed, return_inverse=True)
        thresholds = distinct.astype(np.uint32).view(np.float32)
        return distinct >> 32, thresholds, asked.reshape(packed.shape)

    def _answers(self, used: Matrix) -> NDArray[np.uint8]:
        """(distinct splits, bytes): a bit for each landmark, which is 1 for the second child."""
        (columns, thresholds, _), by_column = self._questions, used.toarray("F").T
        step = max(CELLS_PER_BLOCK // used.shape[0], 1)
        parts = (slice(start, start + step) for start in range(0, len(columns), step))
        return np.concatenate(
            [np.packbits(by_column[columns[p]] > thresholds[p, None], axis=1) for p in parts]
        )

    def _leaves_reached(self, answers: NDArray[np.uint8], trees: Indices) -> NDArray[np.float64]:
        """(trees, landmarks padded to whole bytes). Each operation on a byte serves eight."""
        asked, turns = self._questions[2][trees], list[NDArray[np.uint8]]()
        leaf = np.zeros((len(trees), 8 * answers.shape[1]), np.uint8)
        for level in range(asked.shape[1].bit_length()):
            options = answers[asked[:, 2**level - 1 : 2 ** (level + 1) - 1].T]
            for turn in turns:  # each leaves the half of this level's nodes that lies below it
                first, second = options[: len(options) // 2], options[len(options) // 2 :]
                options = first ^ ((first ^ second) & turn)
            turns.append(options[0])
            leaf += leaf
            leaf += np.unpackbits(options[0], axis=1)
        return np.asarray(self.leaves.take(leaf + trees[:, None] * self.leaves.shape[1]))


def can_boost() -> bool:
    """A GPU image may lack LightGBM."""
    try:
        import_module("torch")  # it brings the OpenMP library that LightGBM needs
        import_module("lightgbm")
    except (ImportError, OSError):
        return False
    return True


def fit_boosted(examples: Examples, risk_sets: Sequence[RiskSets], seed: int) -> list[Trees]:
    if not can_boost():
        raise UsageError(NO_LIGHTGBM)
    import lightgbm

    columns = _splittable(examples, risk_sets)
    matrix, count = sparse.csr_matrix(examples.matrix[:, columns]), len(examples.landmarks)
    folds = examples.held_back()

    parameters: dict[str, Any] = PARAMETERS | {"seed": seed % 2**31}
    if count > FEWEST_DRAWN:
        is_dense = matrix.nnz > DENSE_SHARE * count * len(columns)
        parameters |= DENSE_PARAMETERS if is_dense else {"learning_rate": QUICK_RATE}

    def boost(sets: RiskSets, advance: Callable[[int], None]) -> list[list[Node]]:
        # A row's label is its number, by which the objective finds its follow-up.
        dataset = lightgbm.Dataset(matrix, np.arange(count), params=parameters).construct()
        if not any(dataset.feature_num_bin(column) > 1 for column in range(len(columns))):
            # No column parts two leaves' worth of landmarks, which LightGBM takes for an error.
            return [[{"leaf_value": 0}]] * len(folds)
        return _boost(dataset, sets, folds, parameters, advance)

    at_once = min(os.cpu_count() or 1, MOST_AT_ONCE)
    with progress("Fitting the boosted trees", "trees") as advance:
        by_score = list(in_threads([partial(boost, sets, advance) for sets in risk_sets], at_once))
    depth = parameters["max_depth"]
    models = [as_arrays(by_fold, columns, depth) for by_fold in zip(*by_score, strict=True)]
    used = np.unique(np.concatenate([model.columns for model in models]))
    by_column = matrix[:, np.searchsorted(columns, used)].tocsc()
    ends = np.zeros((len(examples.columns), 2))
    subjects = np.flatnonzero(opens_run(examples.landmarks.subject))
    min_subjects = examples.features.vocabulary.min_subjects or 1
    for place, column in enumerate(used):
        ends[column] = inner_range(by_column[:, [place]].toarray().ravel(), subjects, min_subjects)
    return [thresholds_within(model, ends) for model in models]


def inner_range(values: Floats, subjects: Indices, min_subjects: int) -> tuple[float, float]:
    """So many subjects reach down to the first, and so many up to the second.

    `subjects` has each one's first row.
    """
    lowest, highest = (np.sort(end.reduceat(values, subjects)) for end in (np.minimum, np.maximum))
    rank = min(min_subjects, len(subjects))
    return lowest[rank - 1], highest[-rank]


def thresholds_within(trees: Trees, ends: Floats) -> Trees:
    """Drops each split that sets a few subjects apart, as one with many landmarks can cause."""
    low, high = np.moveaxis(ends[trees.columns[trees.splits]], -1, 0)
    conditions = [trees.thresholds >= high, trees.thresholds < low]
    return replace(trees, thresholds=np.select(conditions, [np.inf, -np.inf], trees.thresholds))


def _splittable(examples: Examples, risk_sets: Sequence[RiskSets]) -> NDArray[np.int32]:
    """The columns that could make a leaf worth having. The others would only cost time."""
    expected = (sets.loss(np.zeros(len(sets.weights)))[1] for sets in risk_sets)
    by_landmark = np.array([*(sets.events for sets in risk_sets), *expected])
    events = (by_landmark @ examples.matrix.astype(bool)).max(axis=0)
    return np.flatnonzero(events >= min(FEWEST_EVENTS, events.max())).astype(np.int32)


def _chance_of_draw(sets: RiskSets) -> Floats:
    """By landmark. Where events are rare, most of the others add time and little else."""
    cases = int(sets.is_event.sum())
    others = min(max(DRAWN_PER_CASE * cases, FEWEST_DRAWN), MOST_DRAWN)
    return np.where(sets.is_event, 1, min(others / max(len(sets.is_event) - cases, 1), 1))


def _boost(
    dataset: "lightgbm.Dataset",
    risk_sets: RiskSets,
    folds: list[Flags],
    parameters: dict[str, Any],
    advance: Callable[[int], None],
) -> list[list[Node]]:
    """Each fold's trees. The folds stop together, when their summed loss no longer falls."""
    import lightgbm

    chance, rng = _chance_of_draw(risk_sets), np.random.default_rng(parameters["seed"])
    drawn = replace(risk_sets, weights=risk_sets.weights / chance)
    parts = [
        (np.flatnonzero(~fold & (rng.random(len(fold)) < chance)), np.flatnonzero(fold))
        for fold in folds
    ]
    known: dict[int, RiskSets] = {}

    def sets_of(part: lightgbm.Dataset, whole: RiskSets) -> RiskSets:
        if id(part) not in known:
            known[id(part)] = whole[np.asarray(part.get_label(), np.int64)]
        return known[id(part)]

    def objective(scores: Floats, part: lightgbm.Dataset) -> tuple[Floats, Floats]:
        sets = sets_of(part, drawn)
        expected = sets.loss(scores)[1]
        return expected - sets.events, expected

    def loss(scores: Floats, part: lightgbm.Dataset) -> tuple[str, float, bool]:
        return "loss", sets_of(part, risk_sets).loss(scores)[0], False

    result: Any = lightgbm.cv(
        parameters | {"objective": objective},
        dataset,
        MOST_TREES,
        parts,
        feval=loss,
        callbacks=[
            lightgbm.early_stopping(round(PATIENCE / parameters["learning_rate"]), verbose=False),
            lambda _: advance(len(folds)),
        ],
        return_cvbooster=True,
    )
    trees = int(np.argmin(result["valid loss-mean"])) + 1
    return [
        [tree["tree_structure"] for tree in booster.dump_model(trees)["tree_info"]]
        for booster in result["cvbooster"].boosters
    ]


def as_arrays(by_score: Sequence[Sequence[Node]], given: NDArray[np.int32], depth: int) -> Trees:
    roots, nodes = [root for trees in by_score for root in trees], 2**depth - 1
    splits = np.zeros((len(roots), nodes), np.int32)
    thresholds, leaves = np.zeros(splits.shape), np.zeros((len(roots), nodes + 1))

    def fill(tree: int, place: int, node: Node) -> None:
        if place >= nodes:
            leaves[tree, place - nodes] = node["leaf_value"]
            return
        if "threshold" in node:
            splits[tree, place], thresholds[tree, place] = node["split_feature"], node["threshold"]
        fill(tree, 2 * place + 1, node.get("left_child", node))
        fill(tree, 2 * place + 2, node.get("right_child", node))

    for tree, root in enumerate(roots):
        fill(tree, 0, root)
    columns, used = np.unique(splits, return_inverse=True)
    return Trees(
        columns=given[columns],
        splits=used.reshape(splits.shape).astype(np.int32),
        thresholds=thresholds,
        leaves=leaves,
        targets=np.repeat(np.arange(len(by_score)), [len(trees) for trees in by_score]),
        intercepts=np.zeros(len(by_score)),
    )
