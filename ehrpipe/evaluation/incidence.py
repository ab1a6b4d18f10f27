"""The Aalen-Johansen estimate of the risk of one cause in the presence of the others."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def cumulative_incidence(
    duration_days: ArrayLike, event: ArrayLike, at_days: ArrayLike, cause: int = 1
) -> NDArray[np.float64]:
    """The risk of `cause` up to and including each of `at_days`; `event` 0 is censoring.

    A row censored at the time of an event was at risk of it. Past the last duration the curve
    stays level, and with no rows it is 0.
    """
    event = np.asarray(event)
    times, slot, leaving = np.unique(duration_days, return_inverse=True, return_counts=True)
    at_risk = np.cumsum(leaving[::-1])[::-1]
    any_cause = np.bincount(slot[event != 0], minlength=len(times)) / at_risk
    this_cause = np.bincount(slot[event == cause], minlength=len(times)) / at_risk
    free_before = np.concatenate([[1.0], np.cumprod(1 - any_cause)])[:-1]
    curve = np.concatenate([[0.0], np.cumsum(free_before * this_cause)])
    return np.asarray(curve[np.searchsorted(times, np.asarray(at_days), side="right")])
