"""Lets a command give its plan to the flow that it starts, so that it plans only once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ehrpipe.commands import predict as predict_command
from ehrpipe.commands.evaluate import PlannedEvaluation
from ehrpipe.engine.plan import Plan


@dataclass
class Handover:
    """What a command has already planned. It is no flow parameter, since Prefect stores those."""

    plan: Plan
    scoring: predict_command.PlannedScoring | None = None
    scores: predict_command.Scores | None = None  # left here by the flow
    evaluation: PlannedEvaluation | None = None


current_handover: ContextVar[Handover | None] = ContextVar("handover", default=None)


@contextmanager
def handing_over(
    plan: Plan, scoring: predict_command.PlannedScoring | None = None
) -> Iterator[Handover]:
    handover = Handover(plan, scoring)
    token = current_handover.set(handover)
    try:
        yield handover
    finally:
        current_handover.reset(token)
