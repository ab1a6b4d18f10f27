"""What is done with a finished model: scoring, comparing, evaluating and recalibrating."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ehrpipe.engine.executor import Executor
from ehrpipe.engine.stage import Digested
from ehrpipe.facts import Metrics
from ehrpipe.graphs.learning import WITH_SPLITS, indices, scores
from ehrpipe.model.archive import list_files
from ehrpipe.model.calibration import RecalibrateFacts, recalibrate
from ehrpipe.model.predictions import ScoreFacts, Wanted, predict
from ehrpipe.registry import history
from ehrpipe.registry.comparison import CompareFacts, Learnt, compare, reads_alike
from ehrpipe.registry.model_copy import keep
from ehrpipe.results.held_out import Trial, evaluate
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.records import Record
from ehrpipe.store.training_data import TrainingData, training_data

if TYPE_CHECKING:
    from ehrpipe.engine.plan import Plan
    from ehrpipe.graphs.study import Checked


@dataclass(frozen=True)
class Labelled:
    """A frozen model's risks for a delivery whose outcomes are known."""

    model: Entry[None]
    data: TrainingData
    predictions: Entry[ScoreFacts]
    learnt_from: int | None  # landmarks, which are not `held_out`; None if the model cannot tell


def scoring(
    run: Executor, plan: "Plan", checked: "Checked", wanted: Wanted
) -> tuple[Entry[Any], Entry[Any] | None]:
    """The risks, and the worklist if one is asked for."""
    assert checked.study
    model = Digested(plan.scorer.address, plan.scorer.folder)
    shards, labels = checked.shards(run), checked.study.labels
    device, shortlist = plan.config.training.device, checked.study.shortlist
    risks = run.one(predict(model, shards, labels, wanted, device))
    if not (plan.worklist and shortlist):
        return risks, None
    from ehrpipe.cohort.worklist import worklist

    records = checked.study.data.kept, checked.study.tokens
    job = worklist(model, risks, shards, labels, *records, shortlist, plan.worklist, device)
    return risks, run.one(job)


def comparison(run: Executor, new: Record, current: Record, margin: float) -> Entry[CompareFacts]:
    """The current model scores the new run's records, tokenised with its own vocabulary.

    Its stored risks stand in where the mapping or the grid differs, and without Polars.
    """
    out, config = run.out, history.config_of(new)
    data, new_risks = training_data(out, new), new.entry(out, "predict")
    trainer = history.trainer_of(out, current)
    learnt = Digested(trainer.id, Learnt.in_run(out, trainer))
    has_same_steps = config.step_days == history.config_of(trainer).step_days
    if not (find_spec("polars") and has_same_steps and reads_alike(out, new, current)):
        stored, its_data = current.entry(out, "predict"), training_data(out, current)
        stored.verified()
        return run.one(compare(data, new_risks, stored, learnt, margin, its_data))
    from ehrpipe.cohort.labelling import LabelFacts, tokens_job
    from ehrpipe.tables import ingest, tokens
    from ehrpipe.tables.splits import SplitRule

    codes = current.entry(out, "vocabulary")
    records = [ingest.kept_rows(entry) for entry in new.entries(out, "ingest")]
    model = current.entry(out, current.model_label or "")
    for entry in (*records, codes, model):
        entry.verified()
    splits, parts = SplitRule(config.splits, supplied=False), range(len(records))
    labelled = new.entries(out, "labels")
    tokenised = run.all(
        tokens_job(records[p], codes, splits, own, LabelFacts(**own.facts)).of(p)
        for p, own in enumerate(labelled)
    )
    sharded = run.all(tokens.shards(records[p], tokenised[p], codes).of(p) for p in parts)
    risks = run.one(scores(model, sharded, data.labels, Wanted(()), config.training.device))
    return run.one(compare(data, new_risks, risks, learnt, margin))


def scoring_with_outcomes(
    run: Executor, plan: "Plan", checked: "Checked", learnt: Digested[Any] | None
) -> Labelled:
    from ehrpipe.registry.unseen import unseen

    assert plan.model and checked.study
    folder, study = plan.model.folder, checked.study
    model = run.one(keep(Digested(digest_of(list_files(folder)), folder)))
    labels = tuple(entry.only("labels.parquet") for entry in study.labels)
    seen = None
    if learnt:
        parts = enumerate(study.data.kept)
        marked = run.all(unseen(labels[p], kept, learnt).of(p) for p, kept in parts)
        labels = tuple(entry.only("labels.parquet") for entry in marked)
        seen = sum(entry.facts.learnt_from for entry in marked)
    data = TrainingData(tuple(checked.shards(run)), labels, study.vocabulary, plan.config.task)
    risks = run.one(scores(model, data.shards, labels, WITH_SPLITS, plan.config.training.device))
    return Labelled(model, data, risks, seen)


def evaluating(run: Executor, plan: "Plan", labelled: Labelled, record: Record) -> Metrics:
    """What is new to the model is `held_out` here, so training's own evaluation serves."""
    data, risks, training = labelled.data, labelled.predictions, plan.config.training
    assert plan.model
    texts, settings = plan.model.descriptions, plan.config.evaluation
    rest = settings, training.device, indices(run, record)
    job = evaluate(data, risks, [Trial(data, {})], {}, texts, *rest, by_period=True)
    return run.one(job).facts.metrics


def recalibrating(run: Executor, plan: "Plan", labelled: Labelled) -> RecalibrateFacts:
    return run.one(recalibrate(labelled.data, labelled.predictions)).facts
