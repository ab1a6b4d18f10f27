"""From shards and labels to a model and its metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ehrpipe.config.model import ModelSettings
from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Executor
from ehrpipe.engine.stage import Digested, Job
from ehrpipe.evaluation.label_arrays import read_landmarks
from ehrpipe.graphs.pretraining import Beginning, beginning
from ehrpipe.model.behrt.training import Machine, checkpoints, train
from ehrpipe.model.blend import BlendFacts, blend
from ehrpipe.model.families import FAMILIES, fit_jobs
from ehrpipe.model.predictions import ScoreFacts, Wanted, predict
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.stored_files import SETUP
from ehrpipe.model.training_set import count_shards, earlier, refuse_unreached
from ehrpipe.registry import history
from ehrpipe.registry.scoring_setup import freezing
from ehrpipe.registry.transfer import Start
from ehrpipe.results.held_out import EvaluateFacts, evaluate
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.records import Record
from ehrpipe.store.training_data import TrainingData, training_data
from ehrpipe.tensors.vocabulary import Vocabulary

MODEL_STAGES = (
    "corpus",
    "pretrain",
    "earlier",
    "train",
    "fit",
    "blend",
    "freeze",
    "predict",
    "evaluate",
)
WITH_SPLITS = Wanted(("subject_id", "prediction_time", "split"))


@dataclass(frozen=True)
class Training:
    model: Entry[BlendFacts]
    frozen: Entry[None]
    evaluation: Entry[EvaluateFacts]
    left_out: dict[str, str]  # why a family could not be fitted here
    beginning: Beginning | None  # of BEHRT, if the model has one


def _to_learn_from(run: Executor, data: TrainingData, config: Config) -> TrainingData:
    task = config.task
    refuse_unreached(read_landmarks(data.prepared), task.outcome_names, task.outcome_horizons)
    if not config.splits.cut:
        return data
    count = count_shards(data)
    parts = run.all(earlier(data, number, count).of(number) for number in range(count))
    return replace(data, shards=tuple(parts), labels=tuple(p.only("labels.parquet") for p in parts))


def fitting(
    run: Executor, prepared: Record, data: TrainingData | None = None
) -> tuple[dict[str, Entry[Any]], dict[str, str]]:
    """The models that need no GPU, and why any is left out.

    It needs no lock on the output folder, so a CPU pool can run it while a GPU pool has that lock
    to train BEHRT. Whichever comes second waits here, and then finds the entries stored.
    """
    config = history.config_of(prepared)
    with run.out.fitting():
        data = data or _to_learn_from(run, training_data(run.out, prepared), config)
        jobs, left_out = fit_jobs(run.out, data, config)
        # One at a time, since each may hold a gigabyte of features.
        return {name: run.one(job) for name, job in jobs.items()}, left_out


def _behrt(run: Executor, data: TrainingData, config: Config, begun: Beginning) -> Entry[Any]:
    kind = config.model.kind
    model = replace(config.network, kind=kind if kind == "pretrained" else "behrt")
    if model.attention is None and Vocabulary.load(data.vocabulary.folder).bins_only:
        model = replace(model, attention="visit_causal")  # steps would read no value from a bin
    # What it starts from counts by its contents.
    settings = replace(config.training, pretrained_from=None, pretraining_epochs=None)
    job = partial(train, data, model, settings, begun.weights)
    with checkpoints(run.out, job(Machine()).key, [*data.shards, *data.labels]) as folder:
        return run.one(job(Machine(folder, config.execution.gpus)))


def scores(
    model: Entry[Any],
    shards: Sequence[Entry[Any]],
    labels: Sequence[Entry[Any]],
    columns: Wanted,
    device: str,
) -> Job[ScoreFacts]:
    # Of the way in which its tables were read, only the task can change the risk of a step.
    deciding = [model.without(SETUP).digest(), Scorer(model.folder).settings.get("task")]
    predictor = Digested(digest_of(deciding), model.folder)
    return predict(predictor, shards, labels, columns, device).after(model)


def training(run: Executor, prepared: Record, start: Start) -> Training:
    config, data = history.config_of(prepared), training_data(run.out, prepared)
    kind, device = config.model.kind, config.training.device
    learnt = _to_learn_from(run, data, config)
    family = "behrt" if kind == "pretrained" else kind
    begun = beginning(run, prepared, start.weights) if family in ("behrt", "blend") else None
    models = {"behrt": _behrt(run, learnt, config, begun)} if begun else {}
    fitted, left_out = fitting(run, prepared, learnt)
    models |= fitted
    members = {
        name: models[name] for name in FAMILIES if name in models and family in (name, "blend")
    }
    # With the size and attention that the network was given, where those were left open.
    built = ModelSettings(**models["behrt"].facts.model["settings"]) if begun else config.network
    model = run.one(blend(learnt, replace(built, kind=kind), members, device))
    frozen = run.one(freezing(run.out, prepared, model))

    predictions = run.one(scores(frozen, data.shards, data.labels, WITH_SPLITS, device))
    texts, seed = Scorer(frozen.folder).descriptions, config.training.seed
    compared = models if config.evaluation.baselines else members
    job = evaluate(data, predictions, compared, left_out, texts, config.evaluation, seed, device)
    return Training(model, frozen, run.one(job), left_out, begun)
