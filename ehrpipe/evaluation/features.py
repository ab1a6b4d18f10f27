"""What the baselines know of a landmark. Every column uses only the visits up to it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ehrpipe.evaluation.landmarks import Landmarks
from ehrpipe.evaluation.outcomes import Floats, Integers
from ehrpipe.tensors.prepared import Prepared
from ehrpipe.tensors.shards import SEXES, Shard, open_shard
from ehrpipe.tensors.vocabulary import Vocabulary

Matrix = NDArray[np.float32]

AGE_KNOTS_YEARS = (18, 50, 65, 80)
# The first columns of a feature matrix are about age, sex and prior use.
BASIC_COLUMNS = 7 + len(AGE_KNOTS_YEARS)

FEWEST_CODE_COLUMNS = 48
MOST_CODE_COLUMNS = 256
CLEAR_STRENGTH = 2  # about two standard errors


@dataclass(frozen=True)
class CodeColumns:
    history: Integers  # code IDs counted over all visits up to and including the landmark's
    current: Integers  # code IDs looked for in the landmark's own visit


NO_CODES = CodeColumns(np.empty(0, np.int64), np.empty(0, np.int64))


def choose_codes(prepared: Prepared, landmarks: Landmarks, residual: Floats) -> CodeColumns:
    """The code columns that go most strongly with `residual`, the outcome less its expectation.

    Boosting needs a dense matrix, which a whole vocabulary would not fit. This is a score test.
    Adding the average square to a code's own keeps rare codes from ranking high by luck.
    """
    size = len(Vocabulary.load(prepared.vocabulary))
    total, squares, count = np.zeros((3, 2, size))
    for shard, rows in _by_shard(prepared, landmarks):
        visits = len(shard.visit_offsets) - 1
        own = np.zeros(visits)
        own[landmarks.visit_index[rows]] = residual[rows]
        # A token is in the history of each of its subject's landmarks from its own visit on.
        running = np.concatenate([[0], np.cumsum(own)])
        record_end = np.repeat(shard.subject_offsets[1:], np.diff(shard.subject_offsets))
        onward = running[record_end] - running[:-1]
        # Sums are squared subject by subject, since a subject's landmarks go together.
        visit = np.repeat(np.arange(visits), np.diff(shard.visit_offsets))
        in_use = np.isin(record_end, record_end[landmarks.visit_index[rows]])
        tokens = np.flatnonzero(in_use[visit])
        visit = visit[tokens]
        pairs, pair = np.unique(record_end[visit] * size + shard.codes[tokens], return_inverse=True)
        codes = pairs % size
        count += np.bincount(codes, minlength=size)
        for kind, by_visit in enumerate((onward, own)):
            by_pair = np.bincount(pair, by_visit[visit])
            total[kind] += np.bincount(codes, by_pair, size)
            squares[kind] += np.bincount(codes, by_pair**2, size)

    average_square = squares.sum(axis=1) / np.maximum(count.sum(axis=1), 1)
    strength = (total**2 / np.maximum(squares + count * average_square[:, None], 1e-12)).ravel()
    columns = np.clip(np.sum(strength > CLEAR_STRENGTH), FEWEST_CODE_COLUMNS, MOST_CODE_COLUMNS)
    best = np.argsort(-strength, kind="stable")[:columns]
    best = np.sort(best[strength[best] > 0])
    return CodeColumns(history=best[best < size], current=best[best >= size] - size)


def feature_matrix(prepared: Prepared, landmarks: Landmarks, codes: CodeColumns) -> Matrix:
    """(landmarks, columns): `BASIC_COLUMNS`, two counts of tokens, then the codes."""
    width = BASIC_COLUMNS + 2 + len(codes.history) + len(codes.current)
    matrix = np.empty((len(landmarks), width), dtype=np.float32, order="F")
    for shard, rows in _by_shard(prepared, landmarks):
        for index, column in enumerate(_columns(shard, landmarks[rows], codes)):
            matrix[rows, index] = column
    return matrix


def _columns(
    shard: Shard, landmarks: Landmarks, codes: CodeColumns
) -> Iterator[NDArray[np.generic]]:
    visit = landmarks.visit_index
    first = shard.subject_offsets[np.searchsorted(shard.subject_offsets, visit, "right") - 1]
    gap_days = np.nan_to_num(shard.gap_days).astype(np.float64)
    # Whole seconds add up exactly, so that no record's rounding depends on the records before it.
    clock = np.cumsum(np.rint(gap_days * 86_400).astype(np.int64))
    year_start = np.maximum(np.searchsorted(clock, clock[visit] - 365 * 86_400), first)

    yield landmarks.age_years
    yield from (np.maximum(landmarks.age_years - knot, 0) for knot in AGE_KNOTS_YEARS)
    yield from (landmarks.sex == SEXES.index(sex) for sex in ("female", "male"))
    yield visit == first
    yield np.log1p(visit - first)
    yield np.log1p(visit - year_start)
    yield np.log1p(gap_days[visit])

    record_start, visit_start, visit_end = shard.visit_offsets[[first, visit, visit + 1]]
    yield visit_end - record_start
    yield visit_end - visit_start
    tokens = np.flatnonzero(np.isin(shard.codes, np.union1d(codes.history, codes.current)))
    # Sorted by code, then place: the tokens of one code in a span of the shard are one range.
    key = np.sort(shard.codes[tokens].astype(np.int64) << 32 | tokens)
    for wanted, start in ((codes.history, record_start), (codes.current, visit_start)):
        for code in wanted:
            low, high = np.searchsorted(key, [code << 32, code + 1 << 32])
            places = key[low:high] & 0xFFFFFFFF
            yield np.searchsorted(places, visit_end) - np.searchsorted(places, start)


def _by_shard(prepared: Prepared, landmarks: Landmarks) -> Iterator[tuple[Shard, slice]]:
    bounds = np.searchsorted(landmarks.shard, np.arange(len(prepared.shards) + 1))
    for folder, start, stop in zip(prepared.shards, bounds[:-1], bounds[1:], strict=True):
        if start < stop:
            yield open_shard(folder), slice(start, stop)
