"""From the logits that every family gives to the risks that users get. It needs no torch.

softplus of a logit is one cause's cumulative hazard over one time bin. A bin's edges are in days.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ehrpipe.config.task import Task

Logits = NDArray[np.floating[Any]]  # (landmarks, outcomes, bins, causes)
Risks = NDArray[np.float64]  # (landmarks, outcomes, days)

# Hazards change fastest just after a visit.
FIRST_YEAR_EDGES_DAYS = (3, 7, 14, 30, 60, 90, 180, 270)
FIRST_EDGES_DAYS = (1 / 24, 3 / 24, 6 / 24, 12 / 24, 1, 2)  # where a horizon is in hours
YEARS_WITH_EDGES = (*range(1, 11), 12, 15, 20, 25, 30, 40, 50, 75)


def time_bins(horizons_days: Sequence[float]) -> tuple[float, ...]:
    """The bins' edges. Every horizon is one, and displaces a usual edge close beside it."""
    longest = max(horizons_days)
    in_hours = min((days for days in horizons_days if days % 1), default=math.inf)
    usual = (
        *(edge for edge in FIRST_EDGES_DAYS if edge >= in_hours / 2),
        *FIRST_YEAR_EDGES_DAYS,
        *(365 * years for years in YEARS_WITH_EDGES),
    )
    kept = (
        edge
        for edge in usual
        if edge < longest and all(abs(edge - h) > min(edge, 365) / 10 for h in horizons_days)
    )
    return tuple(sorted({0, *kept, *horizons_days}))


def incidence_by_cause(logits: Logits) -> NDArray[np.float64]:
    """The probability of each cause by the end of each bin, in the shape of the logits."""
    hazards = np.logaddexp(0, logits.astype(np.float64))
    total = hazards.sum(axis=-1, keepdims=True)
    event_free = np.exp(total - total.cumsum(axis=-2))  # at the bin's start
    share = hazards / np.maximum(total, np.finfo(np.float64).tiny)
    return np.asarray((event_free * -np.expm1(-total) * share).cumsum(axis=-2).clip(max=1))


def logits_of_hazards(hazards: NDArray[np.float64]) -> NDArray[np.float64]:
    """The inverse of softplus."""
    return np.asarray(hazards + np.log(-np.expm1(-hazards)))


def as_one_cause(logits: Logits) -> Logits:
    """Logits that give each outcome the same incidence with nothing competing."""
    if logits.shape[-1] == 1:
        return logits
    so_far = -np.log1p(-incidence_by_cause(logits)[..., :1].clip(max=1 - 1e-12))
    hazards = np.diff(so_far, axis=-2, prepend=0)
    return logits_of_hazards(hazards.clip(1e-13)).astype(logits.dtype)


def risks_of(logits: Logits, edges: Sequence[float], days: Sequence[float]) -> Risks:
    """Each outcome's cumulative incidence by each of these days, all of which are edges."""
    return incidence_by_cause(logits)[..., 0][..., [edges.index(day) - 1 for day in days]]


def contained_outcomes(task: Task) -> dict[int, list[int]]:
    """By position: for each `any` outcome, those that cannot occur without it, itself included.

    A part counts only for as long as the whole does, so `until` must agree. Whether it recurs
    decides only who is at risk.
    """
    events = [
        {replace(part, recurrent=False) for part in task.parts(name)} for name in task.outcome_names
    ]
    return {
        whole: [number for number, own in enumerate(events) if own <= events[whole]]
        for whole, outcome in enumerate(task.all_outcomes.values())
        if outcome.any
    }


def raised_to_parts(risks: Risks, contained: Mapping[int, Sequence[int]]) -> Risks:
    """An `any` outcome has a score of its own, and must still be as likely as each of its parts."""
    raised = risks.copy()
    for whole, parts in contained.items():
        raised[:, whole] = risks[:, parts].max(axis=1)
    return raised
