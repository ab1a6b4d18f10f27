"""Landmarks with a known risk."""

from functools import cache

import numpy as np
from scipy.special import expit

from ehrpipe.evaluation.horizons import CLOCK, Extras, Rival, Watch, measure
from ehrpipe.evaluation.importance import Inputs
from ehrpipe.evaluation.label_arrays import Landmarks
from ehrpipe.evaluation.stays import DAY, find_stays
from ehrpipe.indices import spans

METRICS = ("concordance", "auc", "brier", "brier_skill", "observed_expected", "calibration_slope")
COMPARISONS = ("auc", "brier", "observed_expected", "auc_difference", "brier_difference")


def landmarks_of(duration_days, event, subject=None, **columns):
    """`duration_days` and `event` are (landmarks,) or (landmarks, outcomes)."""
    count = len(event)
    zeros = np.zeros(count, np.int64)
    defaults = {"shard": zeros, "visit_index": zeros, "split": zeros, "age_years": zeros + 70}
    defaults |= {"sex": zeros + 1, "is_new_subject": zeros == 0}
    subject = np.arange(count) if subject is None else np.asarray(subject)
    return Landmarks(
        subject=subject,
        person=subject,
        duration_days=np.column_stack([duration_days]).astype(np.float64),
        event=np.column_stack([event]).astype(np.int8),
        **defaults | columns,
    )


def draw_landmarks(count, seed=0):
    """Two a subject, and their true risk at a year. A rival event and censoring each hide some."""
    rng = np.random.default_rng(seed)
    age, sex = (rng.integers(*ends, count // 2).repeat(2) for ends in ((30, 90), (1, 3)))
    rate = 0.2 * np.exp((age - 60) / 30) * np.where(rng.random(count) < 0.3, 5, 1)
    censoring, competing = rng.exponential(2, (2, count))
    years = np.stack([censoring.clip(max=1), rng.exponential(1 / rate), competing])
    landmarks = landmarks_of(
        365 * years.min(0), years.argmin(0), np.arange(count) // 2, age_years=age, sex=sex
    )
    return landmarks, (rate / (rate + 0.5) * -np.expm1(-(rate + 0.5)))[:, None, None]


@cache
def on_a_ward():
    """The metrics of 400 stays with hourly risks, which mostly rise before a quarter's sepsis."""
    rng = np.random.default_rng(0)
    lengths, is_septic = rng.integers(2, 30, 400), np.arange(400) % 4 == 0
    subject, hour = np.repeat(np.arange(400), lengths), spans(np.ones(400, int), lengths)
    left = (lengths[subject] + 1 - hour) / 24
    event = np.where(left > 1, 0, np.where(is_septic[subject], 1, 2))
    landmarks = landmarks_of(left.clip(max=1), event, subject)
    signal = rng.normal(size=len(hour)) + 2 * ((event == 1) & (left <= 0.25))
    risks = expit(signal[:, None, None] + [-3, -2])
    stays = find_stays(subject, hour * (DAY // 24), hour / 24, 1 / 24)
    clock = Rival(CLOCK, "baselines", np.broadcast_to(hour[:, None, None] / 100, risks.shape))
    watch = Watch(stays, {(0, 0.25): [0.3, 0.4, 0.8], (0, 1): [0.5, 0.7, 0.999]})
    extras = Extras(lambda some: Inputs([], np.zeros((len(some), 0)), some.age_years[:, None]))
    return measure(landmarks, risks, ["sepsis"], [0.25, 1], [clock], extras=extras, watch=watch)
