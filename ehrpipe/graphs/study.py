"""A task and its splits on a data set: labels and tokens, their checks, and then the shards.

The vocabulary knows no task. Nor do the tokens, unless a landmark needs a partial step, so tasks
with one grid share them, their checks and their shards.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ehrpipe.cohort.follow_up import (
    FollowUpRule,
    follow_up_rule,
    for_one_subject,
    last_start_or_death,
)
from ehrpipe.cohort.futures import futures
from ehrpipe.cohort.labelling import LabelFacts, labels, tokens_job
from ehrpipe.cohort.landmarks import cohort_table
from ehrpipe.cohort.partition import partition_tables
from ehrpipe.cohort.spelling import with_matches
from ehrpipe.cohort.steps import Grid, tokens
from ehrpipe.cohort.worklist import Shortlist, settle_shortlist
from ehrpipe.config.task import Task
from ehrpipe.engine.executor import Executor
from ehrpipe.engine.plan import Plan
from ehrpipe.engine.stage import Digested, Job
from ehrpipe.errors import EhrpipeError
from ehrpipe.graphs import measuring
from ehrpipe.graphs.dataset import DataSet, dataset
from ehrpipe.registry import history
from ehrpipe.sources.hierarchies import hierarchies, links_of
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import only_frames
from ehrpipe.tables import fit_vocabulary
from ehrpipe.tables.ledger import rejects
from ehrpipe.tables.splits import Fold, SplitRule
from ehrpipe.tables.tokens import TokenFacts, shards
from ehrpipe.validation import verdict
from ehrpipe.validation.checks import Measured
from ehrpipe.validation.drift import COHORT_TABLE, Baseline
from ehrpipe.validation.profile import Built


@dataclass(frozen=True)
class Study:
    """A list goes by partition."""

    data: DataSet
    task: Task  # with its sets of codes matched to the data
    cohort_tables: list[Entry[Any]]  # none, unless the task has such a table
    follow_up: FollowUpRule
    splits: SplitRule
    shortlist: Shortlist | None  # for a worklist
    labels: list[Entry[LabelFacts]]  # none for pretraining, which has no task
    grids: list[Grid | None]
    vocabulary: Entry[fit_vocabulary.VocabularyFacts]
    tokens: list[Entry[TokenFacts]]

    @property
    def built(self) -> Built:
        rows = self.data.reading.entries, self.data.ingests, self.cohort_tables
        return Built(
            *rows,
            self.vocabulary,
            self.tokens,
            self.labels,
            self.follow_up,
            self.shortlist,
            self.task,
        )


@dataclass(frozen=True)
class Checked:
    """A delivery with its verdict."""

    study: Study | None  # None where the rows allowed none, and the delivery is then refused
    verdict: Entry[verdict.Verdict]
    baseline: Baseline
    summary: dict[str, Any]  # the fields that the checks have counted
    refusal: EhrpipeError | None

    def shards(self, run: Executor) -> list[Entry[Any]]:
        """Only for data that has passed."""
        assert self.study
        parts = enumerate(zip(self.study.data.kept, self.study.tokens, strict=True))
        codes = self.study.vocabulary
        return run.all(shards(*part, codes).of(p).after(self.verdict) for p, part in parts)

    def futures(self, run: Executor) -> None:
        """What pretraining needs besides the shards, so that it can run where Polars is not."""
        made = self.study
        assert made
        rule = replace(made.follow_up, horizon_days=0, data_end=None)  # these are the task's
        has_visits = "visits" in made.data.reading.entries
        job = futures(made.data.kept, rule, made.splits, has_visits, made.grids)
        run.one(job.after(self.verdict))


def _cohort_tables(run: Executor, data: DataSet) -> list[Entry[Any]]:
    reading = data.reading
    if COHORT_TABLE not in reading.entries:
        return []
    return run.all(
        cohort_table(ingested, reading.partition(p)[COHORT_TABLE], reading.file_names, p).of(p)
        for p, ingested in enumerate(data.ingests)
    )


def _grids(data: DataSet, step_days: float | None) -> list[Grid | None]:
    """With no labels to reach, open stays are cut as far as pretraining can follow anyone."""
    if step_days is None:
        return [None for _ in data.kept]
    has_visits = "visits" in data.reading.entries
    tables = partial(partition_tables, has_visit_table=has_visits)
    end = last_start_or_death(map(tables, data.kept))
    return [Grid.of(step_days, tables(kept), end) for kept in data.kept]


def labelled(run: Executor, plan: Plan, data: DataSet, fold: Fold | None = None) -> Study:
    config, reads, kept = plan.config, data.reading.entries, data.kept
    parts, listed = range(len(kept)), _cohort_tables(run, data)
    links = partial(links_of, config.source, plan.binding, run)
    task = with_matches(config.task, config.source, data.ingests, links)
    supplied = any(entry.facts.may_train for entry in data.ingests)
    splits = SplitRule(config.splits, supplied, plan.from_date, fold)
    only_scores = plan.model is not None and plan.from_date is None
    follow_up = follow_up_rule(config, reads, kept, scoring=only_scores)
    follow_up = for_one_subject(follow_up, kept[0]) if plan.is_one_subject else follow_up
    shortlist = settle_shortlist(plan.worklist, task, kept) if plan.worklist else None

    ancestors = hierarchies(config.source, plan.binding, run)
    hidden = config.inputs.exclude
    fitting: Job[Any] = fit_vocabulary.fit(kept, config.vocabulary, splits, ancestors, hidden)
    if config.vocabulary.from_:
        frozen = history.stored_vocabulary(Path(config.vocabulary.from_))
        rows = kept if ancestors.tables else []
        fitting = fit_vocabulary.reuse(
            Digested(frozen.whole_digest, frozen), rows, ancestors, hidden
        )
    times = [only_frames(listed[p], "cohort_table") if listed else None for p in parts]
    rules = task, follow_up, splits, "visits" in reads, shortlist
    labelling = [labels(kept[p], *rules, times[p], config.step_days).of(p) for p in parts]
    rejecting = rejects([only_frames(entry, "set_aside") for entry in (*data.ingests, *listed)])
    codes, _, *made = run.all([fitting, rejecting, *(labelling if plan.has_task else ())])
    if plan.has_task:
        grids, only = [own.facts.grid for own in made], bool(shortlist)
        jobs = [
            tokens_job(kept[p], codes, splits, own, own.facts, only_labelled=only)
            for p, own in enumerate(made)
        ]
    else:
        grids = _grids(data, config.step_days)
        jobs = [tokens(kept[p], codes, splits, grids[p], None, None) for p in parts]
    tokenised = run.all(job.of(p) for p, job in enumerate(jobs))
    return Study(data, task, listed, follow_up, splits, shortlist, made, grids, codes, tokenised)


def checked(
    run: Executor, plan: Plan, choose_baseline: Callable[[Entry[Measured] | None], Baseline]
) -> Checked:
    """`choose_baseline` is given this delivery's profile, if its checks came that far."""
    data = dataset(run, plan)
    plan = replace(plan, binding=data.reading.binding)
    study = labelled(run, plan, data) if data.found.ledger else None
    built = study.built if study else None
    found = measuring.of_study(run, plan, data.found, built) if built else data.found
    baseline = choose_baseline(found.profile if isinstance(found.profile, Entry) else None)
    judged = run.one(measuring.judging(run, plan, data.reading.entries, found, built, baseline))
    if plan.request.data_docs:
        run.one(verdict.data_docs(judged))
    summary = {key: value for total in found.totals for key, value in total.facts.summary.items()}
    refusal = measuring.refusal(plan.binding, judged.facts.checks, is_built=study is not None)
    return Checked(study, judged, baseline, summary, refusal)
