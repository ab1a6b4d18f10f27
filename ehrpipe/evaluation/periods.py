"""Metrics by calendar period, which show a model that ages."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ehrpipe.evaluation.evaluate import score_risks
from ehrpipe.evaluation.landmarks import Landmarks
from ehrpipe.evaluation.outcomes import Flags, Floats, Outcomes

MOST_PERIODS = 12
_LENGTHS_MONTHS = (3, 12, 24, 60, 120, 300, 1200, 12_000)


def calendar_periods(times: NDArray[np.datetime64]) -> Iterator[tuple[str, Flags]]:
    """Quarters, years or longer: the shortest of which there are few enough. None is empty."""
    months = times.astype("datetime64[M]").astype(np.int64) + 1970 * 12
    length = next(n for n in _LENGTHS_MONTHS if len(np.unique(months // n)) <= MOST_PERIODS)
    for period in np.unique(months // length):
        year, month = divmod(int(period) * length, 12)
        names = {3: f"{year} Q{month // 3 + 1}", 12: str(year)}
        yield names.get(length, f"{year} to {year + length // 12 - 1}"), months // length == period


def by_period(
    landmarks: Landmarks, known: Outcomes, risk: Floats, times: NDArray[np.datetime64], seed: int
) -> list[dict[str, Any]]:
    """Each has the shape of a group's result. A landmark goes by its prediction time."""
    return [
        {
            "name": name,
            "landmarks": int(rows.sum()),
            **score_risks(landmarks[rows], known[rows], risk[rows], {}, seed)[0],
        }
        for name, rows in calendar_periods(times)
    ]
