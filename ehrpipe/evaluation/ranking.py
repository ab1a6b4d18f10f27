"""How well scores order landmarks. In every measure here, a tie in score counts half."""

import numpy as np
from numpy.typing import ArrayLike

from ehrpipe.evaluation.censoring import (
    Flags,
    Floats,
    Integers,
    Outcomes,
    columns,
    ratio,
    running_sum,
)
from ehrpipe.tensors.labels import CENSORED, COMPETING


def auc(score: ArrayLike, is_case: ArrayLike) -> float:
    """The chance that a case outscores a control; NaN unless there are both."""
    cases = np.asarray(is_case, dtype=bool)
    scores = np.asarray(score, dtype=np.float64)
    return float(weighted_auc(scores, cases, np.ones((1, len(cases))))[0])


def weighted_auc(score: Floats, is_case: Flags, weights: Floats) -> Floats:
    """One AUC per row of `weights`. With censoring weights it is the time-dependent AUC."""
    cases, controls = columns(weights, is_case), weights * ~is_case
    outscored = _weight_below(score, controls, score[is_case])
    return ratio((cases * outscored).sum(axis=1), cases.sum(axis=1) * controls.sum(axis=1))


def concordance(score: Floats, outcomes: Outcomes, counts: Floats, ipcw: Floats) -> Floats:
    """Uno's concordance up to the horizon, with Wolbers' pairs for competing events.

    A case is compared with every landmark that outlasted it, which includes one censored at the
    same time, and with every landmark whose competing event came no later. Two cases at the same
    time are not compared.
    """
    cases = np.flatnonzero(outcomes.is_case)
    case_times, case_step = np.unique(outcomes.duration_days[cases], return_inverse=True)
    # A landmark outlasted the case at step k if and only if outlasted > k.
    outlasted = np.where(
        outcomes.event == CENSORED,
        np.searchsorted(case_times, outcomes.duration_days, side="right"),
        np.searchsorted(case_times, outcomes.duration_days, side="left"),
    )
    rank = np.unique(score, return_inverse=True)[1]
    case_ipcw = columns(ipcw, cases)
    case_weights = columns(counts, cases) * case_ipcw

    # Most landmarks outlast every case, and for those the order of time plays no part.
    last = outlasted == len(case_times)
    below, total = _weight_after(
        outlasted[~last], rank[~last], columns(counts, ~last), case_step, rank[cases]
    )
    last_counts = counts * last
    below += _weight_below(rank, last_counts, rank[cases])
    total += last_counts.sum(axis=1, keepdims=True)
    below *= case_ipcw
    total *= case_ipcw

    rivals = np.flatnonzero((outcomes.event == COMPETING) & ~last)
    if len(rivals):
        # Time runs backwards here, so that "after" finds the competing events that came no later.
        rivals_below, rivals_total = _weight_after(
            len(case_times) - outlasted[rivals],
            rank[rivals],
            columns(counts, rivals) * columns(ipcw, rivals),
            len(case_times) - 1 - case_step,
            rank[cases],
        )
        below += rivals_below
        total += rivals_total
    return ratio((case_weights * below).sum(axis=1), (case_weights * total).sum(axis=1))


def _weight_below(values: Floats | Integers, weights: Floats, queries: Floats | Integers) -> Floats:
    """(resamples, queries): the weight of smaller values, plus half that of equal ones."""
    order = np.argsort(values)
    running, ordered = running_sum(weights, order), values[order]
    left, right = np.searchsorted(ordered, queries), np.searchsorted(ordered, queries, "right")
    return (columns(running, left) + columns(running, right)) / 2


def _weight_after(
    step: Integers, rank: Integers, weights: Floats, query_step: Integers, query_rank: Integers
) -> tuple[Floats, Floats]:
    """Among rows with a later step than each query: the weight ranked below it, and all of it.

    A later step has a 1 at the highest bit in which it differs from the query's. One sorted pass
    per bit therefore meets each such pair exactly once, in O(n log n) and not O(n^2).
    """
    below = np.zeros((len(weights), len(query_step)))
    span = max(rank.max(initial=0), query_rank.max(initial=0)) + 1
    for bit in range(int(step.max(initial=0)).bit_length()):
        rows = np.flatnonzero(step >> bit & 1)
        key = (step[rows] >> bit + 1) * span + rank[rows]
        order = np.argsort(key)
        running, key = running_sum(weights, rows[order]), key[order]
        group = (query_step >> bit + 1) * span
        asking = ~query_step >> bit & 1  # the other queries read the sum of no rows
        start = np.searchsorted(key, group) * asking
        left = np.searchsorted(key, group + query_rank) * asking
        right = np.searchsorted(key, group + query_rank, "right") * asking
        below += (columns(running, left) + columns(running, right)) / 2 - columns(running, start)
    # Even against odd: no step ties with a query, so none counts half.
    return below, _weight_below(-2 * step, weights, -2 * query_step - 1)
