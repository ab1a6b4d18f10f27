"""Estimates that are shares of some landmarks, and the sums that they are made of."""

import numpy as np

from ehrpipe.evaluation.bootstrap import Estimate
from ehrpipe.evaluation.outcomes import Flags, Floats, Integers, columns, running_sum


def count_subjects(subject: Integers, rows: Flags) -> int:
    return len(np.unique(subject[rows]))


def running_sums(weights: Floats, order: Integers, lengths: Integers) -> Floats:
    """(resamples, lengths): the weight of the first so many landmarks of `order`."""
    return columns(running_sum(weights, order), lengths)


def as_share(estimate: Estimate | None, subjects: int) -> Estimate | None:
    """Keeps an interval within 0 and 1.

    Where none or all of the subjects count, so do they in every resample, which would claim
    certainty. The exact binomial limit stands in.
    """
    if estimate is None:
        return None
    value, reach = abs(estimate["value"]), 1 - 0.025 ** (1 / max(subjects, 1))
    low = 1 - reach if value == 1 else max(estimate["low"], 0.0)
    high = reach if value == 0 else min(estimate["high"], 1.0)
    return Estimate(value=value, low=round(low, 10), high=round(high, 10))
