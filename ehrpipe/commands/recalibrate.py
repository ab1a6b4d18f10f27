"""`recalibrate`: a new zip with the same model, and the rates of some labelled tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ehrpipe.commands.evaluate import planned_in, scored_with_outcomes
from ehrpipe.commands.predict import work_folder
from ehrpipe.commands.recording import Recording, ending
from ehrpipe.commands.share import refuse_rare, write_model
from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.engine.plan import Plan, Planned
from ehrpipe.engine.request import RecalibrateRequest
from ehrpipe.errors import DataError, UsageError
from ehrpipe.graphs import serving
from ehrpipe.model.archive import list_files, refuse_unwritable
from ehrpipe.model.fit_site_rates import FEWEST_TO_RESCALE
from ehrpipe.model.site_rates import SiteRates
from ehrpipe.registry.model_copy import ModelCopy, find_model
from ehrpipe.results.summary import Summary
from ehrpipe.stages.recalibrate import RecalibrateFacts
from ehrpipe.store.entries import digest_of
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
        planned_in(work, request) as (plan, model),
    ):
        refuse_rare(model, allow_rare=request.allow_rare)
        yield Planned(plan, partial(_recalibrate, to, plan, work, model))


def _write(
    to: Path, plan: Plan, work: Folder, model: ModelCopy, fit: RecalibrateFacts
) -> dict[str, Any]:
    """Gives what a summary says of the new model."""
    folder = model.frozen.folder
    # The risks that were fitted to had any earlier site's factors in them.
    earlier = SiteRates.load(folder)
    factors = np.array(fit.factors) * (earlier.factors if earlier else 1)
    SiteRates(plan.config.task.horizons_days, factors).save(folder)
    address = f"recalibrate/{digest_of(list_files(folder))[:24]}"
    new = replace(model, address=address, about=model.about | {"site_rates": fit.gain})
    return write_model(new, to, work.file_mode) | {"folder": to.name}


def _recalibrate(to: Path, plan: Plan, work: Folder, model: ModelCopy, runner: Runner) -> Summary:
    """It leaves nothing but the zip, so a delivery's faults are told by the error alone."""
    config = plan.config
    summary = Summary.begin(model.about["run"], "recalibrate", config)
    run = Recording(summary, Executor(work, runner, workers=config.execution.workers))
    with ending(run, lambda _: None, None):
        fit = serving.recalibrating(run.executor, plan, scored_with_outcomes(run, plan, model))
        if not any(fit.gain.values()):
            raise DataError(
                f"Too few outcomes to recalibrate. At one horizon at least, {FEWEST_TO_RESCALE} "
                "subjects must have the outcome, and some must be followed to its end without it. "
                "Landmarks that the model learnt from do not count. Use more subjects or a longer "
                "period."
            )
        run.summary = replace(run.summary, model=_write(to, plan, work, model, fit))
    return run.summary
