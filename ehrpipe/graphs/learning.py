"""From shards and labels to a model and its metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Executor
from ehrpipe.engine.stage import Digested, Job
from ehrpipe.evaluation.landmarks import read_landmarks
from ehrpipe.model.reach import refuse_unreached
from ehrpipe.registry import history
from ehrpipe.registry.scoring_setup import scoring_setup
from ehrpipe.registry.transfer import Start
from ehrpipe.results.held_out import EvaluateFacts, evaluate
from ehrpipe.stages import (
    blend,
    earlier,
    fit,
    freeze,
    score,
    train,
)
from ehrpipe.store.entries import Entry
from ehrpipe.store.records import Record
from ehrpipe.store.training_data import TrainingData, training_data

if TYPE_CHECKING:
    pass

MODEL_STAGES = ("earlier", "train", "fit", "blend", "freeze", "predict", "evaluate")
WITH_SPLITS = score.Wanted(("subject_id", "prediction_time", "split"))


@dataclass(frozen=True)
class Training:
    model: Entry[blend.BlendFacts]
    frozen: Entry[None]
    evaluation: Entry[EvaluateFacts]
    left_out: dict[str, str]  # why a family could not be fitted here


def _to_learn_from(run: Executor, data: TrainingData, config: Config) -> TrainingData:
    task = config.task
    refuse_unreached(read_landmarks(data.prepared), task.outcome_names, max(task.horizons_days))
    if not config.splits.cut:
        return data
    count = earlier.count_shards(data)
    parts = run.all(earlier.earlier(data, number, count).of(number) for number in range(count))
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
        jobs, left_out = fit.fit_jobs(run.out, data, config)
        # One at a time, since each may hold a gigabyte of features.
        return {name: run.one(job) for name, job in jobs.items()}, left_out


def _behrt(run: Executor, data: TrainingData, config: Config, start: Start) -> Entry[Any]:
    settings = replace(config.training, pretrained_from=start.digest or None)  # and not its path
    weights = Digested(start.digest, start.folder) if start.folder else None
    job = partial(train.train, data, replace(config.model, kind="behrt"), settings, weights)
    with train.checkpoints(run.out, job(train.Machine()).key, data) as checkpoints:
        return run.one(job(train.Machine(checkpoints, config.execution.gpus)))


def scores(
    model: Entry[Any],
    shards: Sequence[Entry[Any]],
    labels: Sequence[Entry[Any]],
    columns: score.Wanted,
    device: str,
) -> Job[score.ScoreFacts]:
    predictor = Digested(model.digest(), model.folder)
    return score.score(predictor, shards, labels, columns, device).after(model)


def training(run: Executor, prepared: Record, start: Start) -> Training:
    config, data = history.config_of(prepared), training_data(run.out, prepared)
    kind, device = config.model.kind, config.training.device
    learnt = _to_learn_from(run, data, config)
    models = {"behrt": _behrt(run, learnt, config, start)} if kind in ("behrt", "blend") else {}
    fitted, left_out = fitting(run, prepared, learnt)
    models |= fitted
    wanted = ("behrt", "linear", "boosted") if kind == "blend" else (kind,)
    members = {name: models[name] for name in wanted if name in models}
    linear_path = fitted["linear"] if config.model.has_linear_path else None
    model = run.one(blend.blend(learnt, config.model, members, linear_path, device))
    setup, crosswalks = scoring_setup(run.out, prepared)
    frozen = run.one(freeze.freeze(model, setup, crosswalks))

    predictions = run.one(scores(frozen, data.shards, data.labels, WITH_SPLITS, device))
    texts, seed = setup.descriptions, config.training.seed
    compared = models if config.evaluation.baselines else members
    # BEHRT has its linear path only in the blend's folder.
    compared = {name: model if name == "behrt" else entry for name, entry in compared.items()}
    job = evaluate(data, predictions, compared, left_out, texts, config.evaluation, seed, device)
    return Training(model, frozen, run.one(job), left_out)
