"""`recalibrate`: a new zip with the same model, and the rates of some labelled tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from ehrpipe.commands.evaluate import planned_in, scored_with_outcomes
from ehrpipe.commands.predict import work_folder
from ehrpipe.commands.recording import Recording, ending
from ehrpipe.commands.share import refuse_rare, write_recalibrated
from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.engine.plan import Plan, Planned
from ehrpipe.engine.request import RecalibrateRequest
from ehrpipe.errors import DataError, UsageError
from ehrpipe.graphs import serving
from ehrpipe.model.archive import refuse_unwritable
from ehrpipe.model.calibration import FEWEST_TO_RESCALE
from ehrpipe.registry.model_copy import find_model
from ehrpipe.results.summary import Summary
from ehrpipe.store.folder import Folder


@contextmanager
def planned(request: RecalibrateRequest) -> Iterator[Planned[Summary]]:
    to = request.to
    find_model(request.model)  # before any folder is made
    refuse_unwritable(to)
    if to.exists() and to.samefile(request.model):
        raise UsageError(f"--to {to}: that is the model itself. Choose another name.")
    with (
        work_folder(to.resolve(), request, "recalibrate") as work,
        planned_in(work, request) as plan,
    ):
        refuse_rare(plan.scorer, allow_rare=request.allow_rare)
        yield Planned(plan, partial(_recalibrate, to, plan, work))


def _recalibrate(to: Path, plan: Plan, work: Folder, runner: Runner) -> Summary:
    """It leaves nothing but the zip, so a delivery's faults are told by the error alone."""
    config, model = plan.config, plan.scorer
    summary = Summary.begin(model.about["run"], "recalibrate", config)
    run = Recording(summary, Executor(work, runner, workers=config.execution.workers))
    with ending(run, lambda _: None, None):
        fit = serving.recalibrating(run.executor, plan, scored_with_outcomes(run, plan))
        if not any(fit.gain.values()):
            raise DataError(
                f"Too few outcomes to recalibrate. At one horizon at least, {FEWEST_TO_RESCALE} "
                "subjects must have the outcome, and some must be followed to its end without it. "
                "Landmarks that the model learnt from do not count. Use more subjects or a longer "
                "period."
            )
        run.summary = replace(run.summary, model=write_recalibrated(model, fit, to, work.file_mode))
    return run.summary
