"""`recalibrate`: a new zip with the same model, and the rates of some labelled tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ehrpipe.commands.evaluate import PlannedEvaluation, planned_in, scored_with_outcomes
from ehrpipe.commands.predict import work_folder
from ehrpipe.commands.recording import Recording, ending
from ehrpipe.commands.share import refuse_rare, write_model
from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.engine.request import Evaluating, Request
from ehrpipe.engine.scoring_plan import early_settings, scoring_layers
from ehrpipe.errors import DataError, UsageError
from ehrpipe.graphs import serving
from ehrpipe.model.archive import list_files, refuse_unwritable
from ehrpipe.model.fit_site_rates import FEWEST_TO_RESCALE
from ehrpipe.model.site_rates import SiteRates
from ehrpipe.registry.model_copy import find_model
from ehrpipe.results.summary import Summary
from ehrpipe.stages.recalibrate import RecalibrateFacts
from ehrpipe.store.entries import digest_of


@contextmanager
def planned(request: Request, asked: Evaluating) -> Iterator[PlannedEvaluation]:
    find_model(asked.model)
    refuse_unwritable(asked.to)
    if asked.to.exists() and asked.to.samefile(asked.model):
        raise UsageError(f"--to {asked.to}: that is the model itself. Choose another name.")
    output = early_settings(scoring_layers(request, with_outcomes=True))[0]
    with (
        work_folder(asked.to.resolve(), output, "recalibrate") as work,
        planned_in(work, request, asked) as job,
    ):
        refuse_rare(job.model, allow_rare=asked.allow_rare)
        yield job


def _write(job: PlannedEvaluation, fit: RecalibrateFacts) -> dict[str, Any]:
    """Gives what a summary says of the new model."""
    model, folder = job.model, job.model.frozen.folder
    # The risks that were fitted to had any earlier site's factors in them.
    earlier = SiteRates.load(folder)
    factors = np.array(fit.factors) * (earlier.factors if earlier else 1)
    SiteRates(job.plan.config.task.horizons_days, factors).save(folder)
    address = f"recalibrate/{digest_of(list_files(folder))[:24]}"
    new = replace(model, address=address, about=model.about | {"site_rates": fit.gain})
    return write_model(new, job.asked.to, job.out.file_mode) | {"folder": job.asked.to.name}


def recalibrate(job: PlannedEvaluation, runner: Runner) -> Summary:
    """It leaves nothing but the zip, so a delivery's faults are told by the error alone."""
    config = job.plan.config
    summary = Summary.begin(job.model.about["run"], "recalibrate", config)
    run = Recording(summary, Executor(job.out, runner, workers=config.execution.workers))
    with ending(run, lambda _: None, None):
        fit = serving.recalibrating(run.executor, job.plan, scored_with_outcomes(run, job))
        if not any(fit.gain.values()):
            raise DataError(
                f"Too few outcomes to recalibrate. At one horizon at least, {FEWEST_TO_RESCALE} "
                "subjects must have the outcome, and some must be followed to its end without it. "
                "Landmarks that the model learnt from do not count. Use more subjects or a longer "
                "period."
            )
        run.summary = replace(run.summary, model=_write(job, fit))
    return run.summary
