"""`pretrain`: the network that a folder's tasks start from. It needs no task, and no Polars."""

from dataclasses import replace

from ehrpipe.commands.recording import RunRecording, recording
from ehrpipe.commands.train import on_prepared
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.request import TrainRequest
from ehrpipe.graphs import learning
from ehrpipe.graphs.pretraining import pretraining
from ehrpipe.registry import history
from ehrpipe.registry.transfer import found_start
from ehrpipe.store.records import Record

_OF_THE_TASK = ("cohort_table", "labels", "audit", "profile", *learning.MODEL_STAGES)


def pretrain_network(run: RunRecording) -> None:
    """Adds the network to a run that has shards."""
    run.commit(run.ended_as("unfinished"))  # if it is killed, the shards are still on record
    prepared = run.record()
    with found_start(run.config.training.pretrained_from, run.executor.out, prepared) as start:
        entry = pretraining(run.executor, prepared, start.weights)
    run.summary = replace(run.summary, pretraining=entry.facts.pretraining)


def pretrain(request: TrainRequest, runner: Runner) -> Record:
    """Pretrains on the named run, or on the latest prepared, and records a new run."""
    with (
        on_prepared(request, "pretrain", "futures") as (out, source, config),
        recording(out, "pretrain", config.for_pretraining(), runner, request.out) as run,
    ):
        left_behind = source.of(*_OF_THE_TASK)
        run.inherited = {k: v for k, v in source.outputs.items() if k not in left_behind}
        run.summary = run.summary.on_rows_of(history.summary_of(source))
        pretrain_network(run)
    return run.record()
