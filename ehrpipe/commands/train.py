"""`train`: a model, its predictions and their metrics, from a prepared folder. Needs no Polars."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ehrpipe.commands.promote import decide
from ehrpipe.commands.recording import RunRecording, recording
from ehrpipe.config.layers import Layer, combine, override_layer
from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.engine.request import TrainRequest
from ehrpipe.errors import EhrpipeError, UsageError
from ehrpipe.graphs import learning
from ehrpipe.model.tabular.proportional import too_rare_to_fit
from ehrpipe.registry import history
from ehrpipe.registry.promotions import Standings
from ehrpipe.registry.transfer import found_start
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record

logger = logging.getLogger(__name__)

_TRAINING_SECTIONS = ("model", "training", "evaluation", "report", "scoring", "execution", "output")


def train_model(run: RunRecording) -> None:
    """Adds a model to a run that has shards."""
    out = run.executor.out
    run.commit(run.ended_as("unfinished"))  # if it is killed, the shards are still on record
    prepared, before = run.record(), dict(run.executor.outputs)
    try:
        with found_start(run.config.training.pretrained_from, out, prepared) as start:
            trained, metrics = learning.training(run.executor, prepared, start)
        checker = Executor(out, run.executor.runner, workers=run.executor.workers)
        action, reason = decide(checker, run.record())
    except BaseException:
        run.executor.outputs = before  # a new model must not stand beside older predictions
        raise
    run.inherited = {
        k: v for k, v in run.inherited.items() if k not in prepared.of(*learning.MODEL_STAGES)
    }
    model = trained.model.facts.model | {
        "folder": f"store/{trained.frozen.address}",
        "run": prepared.id,
        "held_out_seen": start.held_out_seen,
        "left_out": trained.left_out,
        "no_model": too_rare_to_fit(trained.trial.data.prepared),
        "promotion": {"action": action, "reason": reason},
    }
    if begun := trained.beginning:
        model |= {"pretraining": begun.pretraining, "pretraining_note": begun.note}
    # It counts once the run has passed.
    Standings.read(out).add(prepared.task, {prepared.id: run.record()}, action, reason)
    if action == "refused":
        logger.warning("warning: the model of run %s is not put in use. %s", prepared.id, reason)
    run.summary = replace(run.summary, metrics=metrics, model=model)


def fit_ahead(out: Folder, prepared: Record, runner: Runner) -> None:
    """Stores the models that need no GPU, for a `train` that is under way on another machine."""
    workers = history.config_of(prepared).execution.workers
    try:
        learning.fitting(Executor(out, runner, workers=workers), prepared)
    except (EhrpipeError, OSError):
        # That training makes whatever is missing, and records the error if it meets it too.
        logger.warning("The models that need no GPU could not be fitted here.")


def _with_overrides(record: Record, overrides: Sequence[str]) -> Config:
    layer, stored = override_layer(overrides), copy.deepcopy(record.config)
    config = combine([Layer(f"run {record.id}", stored), layer])
    for section in layer.tree.keys() - set(_TRAINING_SECTIONS):
        raise UsageError(
            f"--set, {section}: this is fixed when the data is prepared. "
            "Give it to `ehrpipe prepare` or `ehrpipe run`."
        )
    return config


@contextmanager
def on_prepared(
    request: TrainRequest, command: str, stage: str
) -> Iterator[tuple[Folder, Record, Config]]:
    """The locked folder, the run that is named or else the latest with that stage, and settings."""
    out, overrides = Folder.open(request.out), request.overrides
    find_source = partial(history.latest_passed, out, stage, request.run, request.task)
    output = _with_overrides(find_source(), overrides).output
    if override_layer(overrides).gives(("output", "shared_with_group")):
        out = Folder.create(request.out, shared=output.shared_with_group)
    with out.locked(command, output.wait_seconds):
        source = find_source()  # a newer one may have come
        using = f"Using the shards of run {source.id}, for the task {source.task}"
        logger.info("%s", history.staleness(out, source) or using)
        yield out, source, _with_overrides(source, overrides)


def train(request: TrainRequest, runner: Runner) -> Record:
    """Trains on the named run, or on the latest prepared (for the task), and records a new run."""
    with (
        on_prepared(request, "train", "shards") as (out, source, config),
        recording(out, "train", config, runner, request.out) as run,
    ):
        model = source.of(*learning.MODEL_STAGES)
        run.inherited = {k: v for k, v in source.outputs.items() if k not in model}
        run.baseline = source.baseline
        run.summary = run.summary.on_data_of(history.summary_of(source))
        train_model(run)
    return run.record()
