"""The stages after the shards: train, predict and evaluate. They run on a bare GPU image."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ehrpipe.config.convert import to_tree
from ehrpipe.config.layers import Layer, combine, override_layer
from ehrpipe.config.model import ModelSettings, TrainingSettings
from ehrpipe.config.settings import Config
from ehrpipe.errors import UsageError
from ehrpipe.model.file_names import HISTORY
from ehrpipe.stages import stored
from ehrpipe.stages.builder import Builder, Execute, Say, run_here
from ehrpipe.stages.publishing import PREDICTIONS, commit
from ehrpipe.stages.summary import finished
from ehrpipe.stages.transfer import find_start
from ehrpipe.store import records
from ehrpipe.store.documents import write_document
from ehrpipe.store.entries import Entry, Facts, Job
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.prepared import Prepared
from ehrpipe.training.distributed import under_torchrun
from ehrpipe.training.spec import TrainingSpec
from ehrpipe.training.torchrun import train_under_torchrun

VERSIONS = {"train": 2, "predict": 1, "evaluate": 1}

_TRAINING_SECTIONS = ("model", "training", "evaluation", "execution", "output")


def _train(
    prepared: Prepared,
    settings: tuple[ModelSettings, TrainingSettings],
    checkpoints: Path,
    gpus: int,
    say: Say,
    folder: Path,
) -> Facts:
    handler, logger = logging.Handler(logging.INFO), logging.getLogger("ehrpipe")
    handler.emit = lambda record: say(record.getMessage())  # type: ignore[method-assign]
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        if gpus > 1 and not under_torchrun():
            train_under_torchrun(TrainingSpec(prepared, *settings, checkpoints), folder, gpus)
        else:
            from ehrpipe.training.fit import train

            train(prepared, *settings, folder, checkpoints)
    finally:
        logger.removeHandler(handler)
    facts: Facts = json.loads((folder / HISTORY).read_bytes())
    model, training = settings
    return facts | {
        "settings": to_tree(model),
        "from_another_model": training.pretrained_from is not None,
        "frozen_encoder": training.freeze_encoder,
    }


def _predict(prepared: Prepared, model: Entry, device: str, folder: Path) -> Facts:
    import pyarrow.parquet as pq

    from ehrpipe.stages.risks import risk_tables

    columns = ["subject_id", "prediction_time", "split"]
    tables = risk_tables(
        model.folder, device, zip(prepared.shards, prepared.labels, strict=True), columns
    )
    first = next(tables)
    with pq.ParquetWriter(folder / PREDICTIONS, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
    return {}


def _evaluate(
    prepared: Prepared, predictions: Entry, seed: int, baselines: bool, folder: Path
) -> Facts:
    import numpy as np
    import pyarrow.parquet as pq

    from ehrpipe.evaluation.evaluate import evaluate

    names = [f"risk_{days}d" for days in prepared.horizons_days]
    table = pq.ParquetFile(predictions.folder / PREDICTIONS).read(names)
    risks = np.column_stack([table[name].to_numpy() for name in names])
    return evaluate(prepared, risks, seed=seed, baselines=baselines)


def train_stages(builder: Builder, record: Record, config: Config) -> Record:
    """The prepared record with a model, its predictions and their metrics."""
    out, prepared = builder.out, stored.prepared(builder.out, record)
    data = {
        "shards": [entry.digest() for entry in record.entries(out, "shards")],
        "labels": [entry.digest("labels.parquet") for entry in record.entries(out, "labels")],
    }

    def job(stage: str, inputs: Facts, build: "partial[Facts]") -> Job:
        return Job(stage, "", {"stage version": VERSIONS[stage], **data, **inputs}, build)

    start = find_start(config.training.pretrained_from, out, record)
    training = replace(config.training, pretrained_from=start.folder)
    inputs = {
        "vocabulary": record.entry(out, "vocabulary").digest(),
        "task": [prepared.task, prepared.horizons_days, prepared.causes],
        "model settings": to_tree(config.model),
        "training settings": to_tree(replace(training, pretrained_from=start.digest)),
    }
    key = job("train", inputs, partial(dict)).key
    checkpoints = out.subfolder("checkpoints", key)
    trains_on = [e.address for stage in ("shards", "labels") for e in record.entries(out, stage)]
    write_document(checkpoints / "owner.json", {"data": trains_on}, out.file_mode)
    state = out.subfolder("checkpoints", key, "state")
    gpus = config.execution.gpus
    build = partial(_train, prepared, (config.model, training), state, gpus, builder.say)
    model = builder.one(job("train", inputs, build))
    out.discard(checkpoints)

    build = partial(_predict, prepared, model, training.device)
    predictions = builder.one(job("predict", {"model": model.digest()}, build))
    baselines = config.evaluation.baselines
    inputs = {
        "predictions": predictions.digest(),
        "evaluation settings": [training.seed, baselines, _has_scikit_learn()],
    }
    build = partial(_evaluate, prepared, predictions, training.seed, baselines)
    metrics = builder.one(job("evaluate", inputs, build))
    trained = model.facts | {"folder": f"store/{model.address}", "run": record.id}
    trained["held_out_seen"] = start.held_out_seen
    summary = finished(record.summary | {"metrics": metrics.facts, "model": trained}, builder)
    return replace(record, summary=summary, outputs=record.outputs | builder.outputs)


def _has_scikit_learn() -> bool:
    """Baselines that were skipped for want of it are made once it is there."""
    try:
        return find_spec("sklearn") is not None
    except (ImportError, ValueError):
        return False


def training_config(record: Record, overrides: Sequence[str]) -> Config:
    layer = override_layer(overrides)
    config = combine([Layer(f"run {record.id}", record.config), layer])
    for section in layer.tree.keys() - set(_TRAINING_SECTIONS):
        raise UsageError(
            f"--set, {section}: this is fixed when the data is prepared. "
            "Give it to `ehrpipe prepare` or `ehrpipe run`."
        )
    return config


def train_folder(
    root: Path,
    overrides: Sequence[str] = (),
    run_id: str | None = None,
    execute: Execute = run_here,
    say: Say = lambda _: None,
) -> Record:
    """Trains on the named run, or on the latest that was prepared, and records a new run."""
    out = Folder.open(root)
    output = training_config(stored.good_run(out, "shards", run_id), overrides).output
    if override_layer(overrides).gives(("output", "shared_with_group")):
        out = Folder.create(root, shared=output.shared_with_group)
    with out.locked("train", output.wait_seconds, say):
        source = stored.good_run(out, "shards", run_id)
        trained = records.latest(out, lambda run: run.has("train"), skip_damaged=True)
        say(stored.staleness(out, source) or f"Using the shards of run {source.id}")
        builder = Builder(out, execute, say, [trained] if trained else [])
        fresh = source.summary | {"command": "train", "stages": {}, "reruns": {}}
        record = train_stages(
            builder, replace(source, summary=fresh), training_config(source, overrides)
        )
        record.id = records.next_run_id(out)
        record.summary["run"] = record.summary["model"]["run"] = record.id
        commit(out, record)
    return record
