"""The baseline that knows only how long the stay has lasted.

It is a kernel smoother over the ranks of that time, so it can follow any rise and fall, and is
finest where most landmarks are. Its width is chosen by cross-validation over subjects.
"""

import numpy as np

from ehrpipe.evaluation.censoring import Floats, Integers, Outcomes

MOST_CELLS = 512
FOLDS = 5
WIDTHS = (0.003, 0.01, 0.03, 0.1, 0.3)  # as shares of the landmarks


def clock_risks(stay_days: Floats, known: Outcomes, person: Integers, at_days: Floats) -> Floats:
    """Fitted to the landmarks that the first three describe, and read at `at_days` into a stay."""
    weights = known.weights
    if not weights.any():
        return np.zeros(len(at_days))
    edges = np.quantile(stay_days, np.arange(MOST_CELLS) / MOST_CELLS, method="lower")
    cell = np.searchsorted(np.unique(edges), stay_days, side="right") - 1
    sizes = np.bincount(cell)
    ranks = (np.cumsum(sizes) - sizes / 2) / len(cell)
    everyone, cases = (  # (folds, cells)
        np.bincount(person % FOLDS * len(sizes) + cell, own, FOLDS * len(sizes)).reshape(FOLDS, -1)
        for own in (weights, weights * known.is_case)
    )
    crude = cases.sum() / everyone.sum()

    def smoothed(cases: Floats, everyone: Floats, width: float) -> Floats:
        kernel = np.exp(-0.5 * (np.subtract.outer(ranks, ranks) / width) ** 2)
        return np.asarray((cases @ kernel + crude) / (everyone @ kernel + 1))

    def loss(width: float) -> float:
        others = cases.sum(axis=0) - cases, everyone.sum(axis=0) - everyone
        risks = smoothed(*others, width).clip(1e-9, 1 - 1e-9)
        return -float((cases * np.log(risks) + (everyone - cases) * np.log1p(-risks)).sum())

    risks = smoothed(cases.sum(axis=0), everyone.sum(axis=0), min(WIDTHS, key=loss))
    return np.interp(at_days, np.bincount(cell, stay_days) / sizes, risks)
