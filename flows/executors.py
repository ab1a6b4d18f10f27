"""Chooses where a flow's jobs run: in its own process, or on a Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ehrpipe.engine.plan import Plan

from .extras import require_extras
from .tasks import TaskRunner


@contextmanager
def runner_for(
    plan: Plan, on_passed: Callable[[str], None] = lambda _: None
) -> Iterator[TaskRunner]:
    if not plan.config.execution.dask_address:
        yield TaskRunner(on_passed)
        return
    require_extras(plan.config.execution)
    from .cluster import connected

    with connected(plan, on_passed) as runner:
        yield runner
