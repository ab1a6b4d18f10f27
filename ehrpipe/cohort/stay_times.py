"""The times into each stay at which a task predicts. They are counted before they are made."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

from ehrpipe.config.task import Landmarks
from ehrpipe.durations import as_timedelta
from ehrpipe.errors import UsageError
from ehrpipe.indices import Indices
from ehrpipe.sources.cells.times import TIME
from ehrpipe.tables.moments import END, NEVER, START

MAX_LANDMARKS = 20_000_000
INSTANT = timedelta(microseconds=1)


def is_stale(data_end: datetime | None) -> pl.Expr:
    """A stay that has been open for too long was never closed, and tells nobody's whereabouts."""
    return ((END.time == NEVER) & (pl.col("stale_at") < pl.lit(data_end, TIME))).fill_null(False)


def count_landmarks(
    stays: pl.DataFrame, landmarks: Landmarks, data_end: datetime | None
) -> Indices:
    """For each stay, how many of the times lie before its end, or else within the data."""
    open_until = pl.min_horizontal(pl.lit(data_end, TIME), "stale_at")
    last = pl.when(END.time == NEVER).then(open_until).otherwise(END.time - INSTANT)
    lengths, stale = stays.select(length=last - START.latest, stale=is_stale(data_end))
    if not landmarks.every_days:
        offsets = np.array(landmarks.times_into_stay, "timedelta64[us]")
        return np.asarray(np.searchsorted(offsets, lengths.to_numpy(), side="right"))
    step = np.timedelta64(as_timedelta(landmarks.every_days), "us")
    counts: Indices = lengths.to_numpy() // step
    # A stale stay's landmarks are all left out later. One is enough for the cohort flow to tell.
    return np.where(stale.to_numpy(), counts.clip(0, 1), counts.clip(0))


def times_into_stay(landmarks: Landmarks, numbers: Indices) -> pl.Series:
    """Of the landmarks with these places in their stays, from 0."""
    if landmarks.every_days:
        return pl.Series((numbers + 1) * np.timedelta64(as_timedelta(landmarks.every_days), "us"))
    return pl.Series(landmarks.times_into_stay, dtype=pl.Duration("us")).gather(numbers)


def refuse_too_many_landmarks(count: int, landmarks: Landmarks) -> None:
    if count > MAX_LANDMARKS:
        remedy = "Choose a longer `every`" if landmarks.every else "List fewer times"
        raise UsageError(
            f"task.landmarks: the stays would have {count:,} landmarks, and the limit is "
            f"{MAX_LANDMARKS:,}. {remedy}, or keep fewer stays with source.visits.where."
        )
