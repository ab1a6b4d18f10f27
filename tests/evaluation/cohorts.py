"""Landmarks with a known risk."""

import numpy as np

from ehrpipe.evaluation.label_arrays import Landmarks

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
