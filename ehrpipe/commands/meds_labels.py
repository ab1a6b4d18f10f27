"""Which landmarks become MEDS labels.

These cannot be censored, and an event is seen sooner than its absence. So keeping every landmark
whose fate is known would overstate the rate. Which are kept must not depend on what follows them.
"""

from datetime import date

import numpy as np
import polars as pl

from ehrpipe.evaluation.outcomes import Outcomes, censoring_weights
from ehrpipe.tensors.labels import CENSORED, OCCURRED

_TIME, _DAYS, _EVENT = pl.col("prediction_time"), pl.col("duration_days"), pl.col("event")


def _last_day(landmarks: pl.DataFrame, days: int) -> date | None:
    """The day on which nobody is followed any further, if that cuts some landmark short."""
    end = (_TIME + pl.duration(days=_DAYS)).dt.date()
    cut_short = (_EVENT == CENSORED) & (days > _DAYS) & (end == end.max())
    found: date | None = landmarks.filter(_DAYS > 0).select(end.filter(cut_short).max()).item()
    return found


def _thinned(landmarks: pl.DataFrame, days: int) -> pl.DataFrame:
    """Where subjects are lost one by one, nobody knows when the dead would have been.

    So the landmarks with an event are left out at even steps, as often as the others were lost.
    """
    rows = landmarks.sort(_EVENT, _DAYS, "subject_id", _TIME)
    known = Outcomes(rows["duration_days"].to_numpy(), rows["event"].to_numpy(), days)
    weights = censoring_weights(known, known.once())[0]
    chance = weights / weights.max(initial=1)
    is_drawn = np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0
    return rows.filter(pl.Series(is_drawn | (chance == 1)))


def uncensored(
    landmarks: pl.DataFrame, days: int, stated_end: date, *, until_discharge: bool
) -> pl.DataFrame:
    """The landmarks of one outcome that make labels at this horizon, with `boolean_value`."""
    last_day = min(_last_day(landmarks, days) or date.max, stated_end)
    needed_days = pl.min_horizontal(days, _DAYS.max()) if until_discharge else days
    reached = landmarks.filter((last_day - _TIME.dt.date()).dt.total_days() >= needed_days)
    happened = (_EVENT == OCCURRED) & (days >= _DAYS)
    return _thinned(reached, days).with_columns(boolean_value=happened)
