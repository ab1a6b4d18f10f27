"""Landmarks inside stays: the stay that each is in, and the episode of an outcome that follows it.

Landmarks come by subject and then time, as in the label files. Times are in microseconds.
"""

from dataclasses import dataclass, fields

import numpy as np

from ehrpipe.evaluation.censoring import Flags, Floats, Integers
from ehrpipe.indices import opens_run
from ehrpipe.tensors.labels import OCCURRED

DAY = 86_400_000_000
# A stay's length is stored in single precision, and a duration in double precision.
_START_ERROR, _ONSET_ERROR = 30_000_000, 1_000


@dataclass(frozen=True, eq=False)
class Stays:
    """A row for each landmark."""

    time: Integers
    stay: Integers  # rises from stay to stay; -1 outside a stay
    stay_days: Floats  # since the stay's start; 0 outside a stay
    watched_days: Floats  # the patient time that the landmark stands for

    def __getitem__(self, rows: Flags | Integers) -> "Stays":
        return Stays(*(getattr(self, field.name)[rows] for field in fields(self)))


def microseconds(days: Floats | float) -> Integers:
    return np.asarray(np.round(np.multiply(days, DAY)), np.int64)


def find_stays(
    subject: Integers, time: Integers, stay_days: Floats, every_days: float | None
) -> Stays:
    """`stay_days` is NaN outside a stay. It needs no ID of a visit, which a source may lack.

    A landmark opens a stay if that stay began after the landmark before it. It stands for one step
    of the grid or, with no grid, for the time since that landmark or else since the stay's start.
    """
    inside = np.flatnonzero(~np.isnan(stay_days))
    days, since_last = stay_days[inside], np.diff(time[inside], prepend=0)
    opens = opens_run(subject[inside]) | (since_last > microseconds(days) + _START_ERROR)
    stay, watched_days = np.full(len(time), -1), np.zeros(len(time))
    stay[inside] = np.cumsum(opens) - 1
    watched_days[inside] = every_days or np.where(opens, days, since_last / DAY)
    return Stays(time, stay, np.nan_to_num(stay_days), watched_days)


def find_episodes(
    subject: Integers, time: Integers, duration_days: Floats, event: Integers
) -> Integers:
    """A rising number for the occurrence of the outcome that a landmark's label tells of, or -1."""
    rows = np.flatnonzero(event == OCCURRED)
    onset = time[rows] + microseconds(duration_days[rows])
    earlier = np.roll(onset, 1)
    # An outcome with no hour counts at the close of its day, but is whole days from earlier days.
    closes_that_day = onset == (earlier // DAY + 1) * DAY - 1
    has_passed = (earlier <= time[rows] + _ONSET_ERROR) & (onset > earlier + _ONSET_ERROR)
    episode = np.full(len(time), -1)
    episode[rows] = np.cumsum(opens_run(subject[rows]) | (has_passed & ~closes_that_day)) - 1
    return episode
