"""How far ahead the landmarks that a model learns from were followed. It can tell no further."""

import math
from collections.abc import Sequence

import numpy as np

from ehrpipe.errors import DataError
from ehrpipe.evaluation.incidence import cumulative_incidence
from ehrpipe.evaluation.landmarks import Landmarks
from ehrpipe.evaluation.metrics import FEWEST_SUBJECTS
from ehrpipe.tensors.labels import CENSORED

FEWEST_SHARE = 0.05  # of the subjects, where that is fewer than `FEWEST_SUBJECTS`
# Once so few are free of events, as when nearly all have left the hospital, little risk remains.
NEARLY_NONE = 0.1


def reach_days(landmarks: Landmarks, outcome: int) -> float:
    """The time for which enough subjects were followed. It is infinite if no more is needed."""
    at_risk = landmarks[landmarks.at_risk(outcome)]
    if not len(at_risk):
        return math.inf  # an empty split has an error of its own
    at_risk = at_risk[np.argsort(-at_risk.duration_days[:, outcome], kind="stable")]
    longest = at_risk[np.sort(np.unique(at_risk.subject, return_index=True)[1])]
    days, ended = longest.duration_days[:, outcome], longest.event[:, outcome] != CENSORED
    reach = float(days[min(FEWEST_SUBJECTS, math.ceil(FEWEST_SHARE * len(days))) - 1])
    return reach if 1 - cumulative_incidence(days, ended, reach) > NEARLY_NONE else math.inf


def refuse_unreached(landmarks: Landmarks, outcomes: Sequence[str], horizon_days: float) -> None:
    learnt = landmarks[~landmarks.in_split("held_out")]
    days, name = min((reach_days(learnt, number), name) for number, name in enumerate(outcomes))
    if days < horizon_days:
        raise DataError(
            f"task.horizons_days: too few subjects of train and tuning are followed for "
            f'{horizon_days:,} days, so that risk of "{name}" would be a guess. The longest '
            f"horizon that this data allows is {math.floor(days):,} days. Set task.horizons_days "
            "to no more than that, or use data with longer follow-up. Follow-up ends at "
            "source.follow_up_ends, and for training at any splits.held_out_from."
        )
