"""How well scores order landmarks. In every measure here, a tie in score counts half.

Only landmarks of one fold are compared. A fold with many outcomes is scored by a model that saw
few, so pairs across folds would put a model with no skill below chance.
"""

import numpy as np
from numpy.typing import ArrayLike

from ehrpipe.evaluation.censoring import Floats, Integers, sums_after
from ehrpipe.evaluation.intervals import Sample, Statistic
from ehrpipe.indices import run_offsets
from ehrpipe.tensors.labels import CENSORED, COMPETING


def auc(score: ArrayLike, is_case: ArrayLike) -> float:
    """The chance that a case outscores a control; NaN unless there are both."""
    scores, cases = np.asarray(score, dtype=np.float64), np.asarray(is_case, dtype=bool)
    ours, controls = np.sort(scores[cases]), np.sort(scores[~cases])
    if not (pairs := len(ours) * len(controls)):
        return np.nan
    below, up_to = np.searchsorted(controls, ours), np.searchsorted(controls, ours, "right")
    return float((below + up_to).sum() / 2 / pairs)


def _rank(score: Floats) -> Integers:
    return np.unique(score, return_inverse=True)[1]


def _of_pairs(sample: Sample, terms: Floats, weighted: Floats) -> Statistic:
    """A sum over pairs, each of which is in the terms of both its landmarks."""
    known = sample.known
    sides = known.weights * known.is_case, known.weights * ~known.is_case
    influence = terms + known.influence_through_weights(weighted)
    # So many pairs share no subject, and are independent.
    return sample.statistic(terms.sum() / 2, influence, min(map(sample.count, sides)))


def weighted_auc(score: Floats, sample: Sample) -> Statistic:
    """The time-dependent AUC."""
    known, rank = sample.known, _rank(score)
    cases, controls = known.weights * known.is_case, known.weights * ~known.is_case
    fold = np.zeros(len(rank), np.int64) if known.fold is None else known.fold
    pairs = cases * np.bincount(fold, controls)[fold] + controls * np.bincount(fold, cases)[fold]
    won = _won(rank, cases, controls, fold).sum(axis=0)
    return _of_pairs(sample, won, won) / _of_pairs(sample, pairs, pairs)


def concordance(score: Floats, sample: Sample) -> Statistic:
    """Uno's concordance up to the horizon, with Wolbers' pairs for competing events.

    A case is compared with every landmark that outlasted it, which includes one censored at the
    same time, and with every landmark whose competing event came no later. Two cases at the same
    time are not compared.
    """
    known, rank = sample.known, _rank(score)
    days, case_days = known.duration_days, np.unique(known.duration_days[known.is_case])
    # Cases take the odd steps in order of time, and the others the even steps between them.
    tied_later = (known.event == CENSORED) & np.isin(days, case_days)
    step = 2 * (np.searchsorted(case_days, days) + tied_later) + known.is_case
    cases = known.weights * known.is_case
    competing = known.weights * ((known.event == COMPETING) & ~known.is_event_free)

    # Each is (won or all, as the case or as the other, landmarks).
    outlasting, rivalling = np.zeros((2, 2, 2, len(rank)))
    folds = [slice(None)] if known.fold is None else np.unique(known.fold)[:, None] == known.fold
    for rows in folds:
        ranks, steps, own = rank[rows], step[rows], cases[rows]
        outlasting[..., rows] = _pairs_in_order(ranks, steps, own**2, np.ones(len(own)))
        rivalling[..., rows] = _pairs_in_order(ranks, steps.max() - steps, own, competing[rows])

    def total(outlasting: Floats, rivalling: Floats) -> Statistic:
        terms = outlasting.sum(axis=0) + rivalling.sum(axis=0)
        # A case's weight counts twice against one that outlasted it, whose own does not count.
        return _of_pairs(sample, terms, 2 * outlasting[0] + rivalling.sum(axis=0))

    won, pairs = map(total, outlasting, rivalling)
    return won / pairs


def _won(rank: Integers, first: Floats, second: Floats, group: Integers) -> Floats:
    """(2, landmarks): the weight of the pairs that the first wins, for its first and its second.

    Any two landmarks of a group are a pair, which weighs one's `first` times the other's `second`.
    """
    span = rank.max(initial=0) + 1
    keys, cell = np.unique(group * span + rank, return_inverse=True)
    edges = run_offsets(keys // span)
    start, end = (np.repeat(own, np.diff(edges)) for own in (edges[:-1], edges[1:]))
    firsts, seconds = (np.append(0, np.cumsum(np.bincount(cell, own))) for own in (first, second))
    below = (seconds[:-1] + seconds[1:]) / 2 - seconds[start]
    above = firsts[end] - (firsts[:-1] + firsts[1:]) / 2
    return np.stack([first * below[cell], second * above[cell]])


def _pairs_in_order(
    rank: Integers, step: Integers, first: Floats, second: Floats
) -> tuple[Floats, Floats]:
    """As `_won`, of the pairs whose second has the later step; and the same for all such pairs.

    A later step has a 1 at the highest bit in which it differs from the earlier one. One sorted
    pass for each bit therefore meets each pair exactly once, in O(n log n) and not O(n^2).
    """
    last = int(step.max())
    if not second.any():
        return np.zeros((2, len(rank))), np.zeros((2, len(rank)))
    later, earlier = sums_after(step, second, last + 1), sums_after(last - step, first, last + 1)
    pairs = np.stack([first * later[step], second * earlier[last - step]])

    # Most landmarks outlast every case, and one pass serves for all of those.
    is_last = step == last
    won = _won(rank, first * ~is_last, second * is_last, np.zeros_like(step))
    rows = np.flatnonzero(~is_last & (first + second > 0))
    rank, step, first, second = rank[rows], step[rows], first[rows], second[rows]
    among_rest = np.zeros((2, len(rows)))
    for bit in range(int(step.max(initial=0)).bit_length()):
        is_later = (step >> bit) % 2 == 1
        among_rest += _won(rank, first * ~is_later, second * is_later, step >> bit + 1)
    won[:, rows] += among_rest
    return won, pairs
