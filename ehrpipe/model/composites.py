"""An `any` outcome has a score of its own, and must still be as likely as each of its parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ehrpipe.config.task import Task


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


def raised_to_parts(
    risks: NDArray[np.float64], contained: Mapping[int, Sequence[int]]
) -> NDArray[np.float64]:
    """`risks` is (landmarks, outcomes, days)."""
    raised = risks.copy()
    for whole, parts in contained.items():
        raised[:, whole] = risks[:, parts].max(axis=1)
    return raised
