"""What the linear and boosted families learn from: features, labels and folds, in bounded memory.

Nothing here depends on `held_out`, nor on how subjects fell into shards.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ehrpipe.errors import DataError
from ehrpipe.evaluation.censoring import Flags, Floats, Integers
from ehrpipe.evaluation.label_arrays import Landmarks, read_landmarks
from ehrpipe.indices import opens_run
from ehrpipe.model.tabular.chains import Steps
from ehrpipe.model.tabular.features import TREND_DAYS, Features, Matrix
from ehrpipe.tensors.folds import assign_folds
from ehrpipe.tensors.labels import OCCURRED, Prepared
from ehrpipe.tensors.shards import open_shard

MOST_ENTRIES = 60_000_000  # of the feature matrix, at 8 bytes each
CASE_PRIORITY = 5  # how much likelier a sample is to hold a landmark that has an outcome
TRENDS_IN_USE = 2
FEWEST_LANDMARKS = 5  # that a column must occur in


@dataclass(frozen=True, eq=False)
class Examples:
    features: Features
    matrix: Matrix
    columns: NDArray[np.int32]  # the feature that each column of the matrix holds
    landmarks: Landmarks
    weights: Floats  # 1, or how many landmarks each stands for in a sample, scaled to a mean of 1
    fold: Integers
    # A model is fitted without each of the first so many folds, and judged on it.
    validation_folds: int
    available: int  # landmarks that there were to draw from

    def held_back(self) -> list[Flags]:
        return [np.equal(self.fold, fold) for fold in range(self.validation_folds)]


def nothing_to_learn(prepared: Prepared) -> DataError:
    return DataError(
        f'The train split has no landmark for the task "{prepared.task}", so there is '
        "nothing to learn from. See the report's exclusions, or supply more subjects."
    )


def gather_examples(prepared: Prepared, features: Features) -> Examples:
    everyone = read_landmarks(prepared)
    if not everyone.in_split("train").any():
        raise nothing_to_learn(prepared)
    available = everyone[~everyone.in_split("held_out")]
    if not features.person_only:
        features = replace(features, trend_days=_trend_days(prepared, available))
    rows, matrix, chance = _sample(prepared, features, available)
    order = np.argsort(available.subject[rows], kind="stable")
    landmarks, matrix, weights = available[rows[order]], matrix[order], 1 / chance[order]

    fold, validated = assign_folds(landmarks.person, landmarks.in_split("tuning"), landmarks.event)
    # With a single fold, no model could be fitted on one part and judged on another.
    columns = _useful_columns(matrix) if fold.any() else np.empty(0, np.int32)
    return Examples(
        features=features,
        matrix=matrix[:, columns],
        columns=columns,
        landmarks=landmarks,
        weights=weights * len(weights) / max(weights.sum(), 1),
        fold=fold,
        validation_folds=validated,
        available=len(available),
    )


def _trend_days(prepared: Prepared, landmarks: Landmarks) -> tuple[float, ...]:
    """The shortest times that span two usual gaps between steps. With no gap there is no trend."""
    gaps = []
    for number, folder in enumerate(prepared.shards):
        shard = open_shard(folder)
        steps = Steps(shard, np.sort(landmarks.visit_index[landmarks.shard == number]))
        gaps.append(shard.gap_days[steps.index[~steps.is_partial]])
    gap_days = np.concatenate(gaps)
    if not (gap_days > 0).any():
        return ()
    shortest = min(2 * float(np.median(gap_days[gap_days > 0])), TREND_DAYS[-1])
    return tuple(days for days in TREND_DAYS if days >= shortest)[:TRENDS_IN_USE]


def _sample(
    prepared: Prepared, features: Features, landmarks: Landmarks
) -> tuple[Integers, Matrix, Floats]:
    """The rows that fit in `MOST_ENTRIES`, their features, and the chance that each had.

    A landmark is kept while its lot is below a cut, which falls by fixed steps. So where the cut
    ends does not depend on the order in which the shards were read.
    """
    priority = np.where((landmarks.event == OCCURRED).any(axis=1), CASE_PRIORITY, 1)
    lots, cut = landmark_lots(landmarks.subject) / priority, 1.0
    parts: list[tuple[Integers, Matrix]] = []
    for number, folder in enumerate(prepared.shards):
        wanted = np.flatnonzero((landmarks.shard == number) & (lots < cut))
        for places, block in features.blocks(open_shard(folder), landmarks.visit_index[wanted]):
            parts.append(_below(cut, lots, wanted[places], block))
            while sum(part.nnz for _, part in parts) > MOST_ENTRIES:
                cut *= 0.8
                for index, part in enumerate(parts):
                    parts[index] = _below(cut, lots, *part)
    rows = np.concatenate([np.empty(0, np.int64), *(rows for rows, _ in parts)])
    matrix = features.stacked([part for _, part in parts])
    return rows, matrix, np.minimum(cut * priority[rows], 1)


def _below(cut: float, lots: Floats, rows: Integers, matrix: Matrix) -> tuple[Integers, Matrix]:
    kept = np.flatnonzero(lots[rows] < cut)
    return (rows, matrix) if len(kept) == len(rows) else (rows[kept], matrix[kept])


def landmark_lots(subject: Integers) -> Floats:
    """Uniform between 0 and 1. Steps of the golden ratio spread a subject's landmarks evenly."""
    starts = np.flatnonzero(opens_run(subject))
    number = np.arange(len(subject)) - np.repeat(starts, np.diff(starts, append=len(subject)))
    return np.asarray((subject / 2.0**63 + number * (np.sqrt(5) - 1) / 2) % 1)


def _useful_columns(matrix: Matrix) -> NDArray[np.int32]:
    """Those that are not too rare, and of equal ones the first.

    With one result per code, its last, first and mean are one column. Copies would cost time, and
    weaken its penalty.
    """
    noise = np.random.default_rng(0).normal(size=matrix.shape[0])
    distinct = np.sort(np.unique(matrix.T @ noise, return_index=True)[1])
    counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    return distinct[counts[distinct] >= FEWEST_LANDMARKS].astype(np.int32)
