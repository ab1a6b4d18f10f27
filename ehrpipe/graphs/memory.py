"""The stages from a delivery to its risks, run in memory on one partition, with no store.

Each step calls the function that its stage calls, so both ways give the same rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path

import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule, follow_up_rule, for_one_subject
from ehrpipe.cohort.labelling import LabelFacts, labels
from ehrpipe.cohort.landmarks import CohortTableFacts, settle_cohort_table
from ehrpipe.cohort.spelling import with_matches
from ehrpipe.cohort.steps import tokenise
from ehrpipe.config.task import Task
from ehrpipe.engine.plan import Plan
from ehrpipe.errors import DataError, EhrpipeError, UsageError, without_values
from ehrpipe.facts import Check
from ehrpipe.graphs import measuring
from ehrpipe.model.predictions import Wanted, risk_table
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry import history
from ehrpipe.sources.binding import Binding, Problem
from ehrpipe.sources.hierarchies import hierarchies, links_of
from ehrpipe.sources.reading import ReadFacts, can_be_built, read_in_memory
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.store.stage_frames import InMemory
from ehrpipe.tables.fit_vocabulary import reused_vocabulary, vocabulary_of_subjects
from ehrpipe.tables.ingest import IngestFacts, settle_partition
from ehrpipe.tables.splits import SplitRule
from ehrpipe.tables.tokens import TokenFacts, shard_of
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.validation.drift import Baseline
from ehrpipe.validation.profile import Built

_HERE = measuring.WithoutStore()


@dataclass(frozen=True)
class Chain:
    """Each step runs when it is first asked for, after those that it needs."""

    plan: Plan
    scoring: bool = False  # then no outcome need be known

    @cached_property
    def _reading(self) -> tuple[dict[str, InMemory[ReadFacts]], Binding]:
        reads, problems = dict[str, InMemory[ReadFacts]](), list(self.plan.binding.problems)
        for name, table in self.plan.binding.tables.items():
            try:
                reads[name] = read_in_memory(table, reads.get("visits"))
            except (DataError, UsageError) as error:
                problems.append(Problem("file_readable", name, error))
        return reads, replace(self.plan.binding, problems=problems)

    @property
    def reads(self) -> dict[str, InMemory[ReadFacts]]:
        """The tables that could be read. Each of the others is among the binding's problems."""
        return self._reading[0]

    @property
    def binding(self) -> Binding:
        return self._reading[1]

    def _rows(self, table: str) -> pl.DataFrame:
        return self.reads[table].frames["rows"]

    @property
    def digests(self) -> dict[str, str]:
        """Of each table's rows as they were read, since frames have no bytes of their own."""
        hashes = {name: self._rows(name).hash_rows().to_numpy() for name in self.reads}
        return {name: sha256(rows.tobytes()).hexdigest() for name, rows in hashes.items()}

    @property
    def _file_names(self) -> dict[str, list[str]]:
        return {name: read.facts.files for name, read in self.reads.items()}

    @cached_property
    def ingested(self) -> InMemory[IngestFacts]:
        def first_starts(ids: pl.Series) -> pl.DataFrame:
            visits = self._rows("visits").filter(pl.col("visit_id").is_in(ids.implode()))
            return visits.group_by("visit_id").agg(pl.min("start"))

        source = replace(self.plan.config.source, landmarks=None)
        files = {name: names for name, names in self._file_names.items() if name in source.tables}
        return settle_partition(source, lambda t: RowGroups.of(self._rows(t)), files, first_starts)

    @cached_property
    def cohort_table(self) -> InMemory[CohortTableFacts] | None:
        if self.plan.config.source.landmarks is None:
            return None
        return settle_cohort_table(self.ingested, self._rows("landmarks"), self._file_names)

    @cached_property
    def splits(self) -> SplitRule:
        supplied = bool(self.ingested.facts.may_train)
        return SplitRule(self.plan.config.splits, supplied, self.plan.from_date)

    @cached_property
    def follow_up(self) -> FollowUpRule:
        rule = follow_up_rule(self.plan.config, self.reads, [self.ingested], scoring=self.scoring)
        return for_one_subject(rule, self.ingested) if self.plan.is_one_subject else rule

    @cached_property
    def task(self) -> Task:
        config = self.plan.config
        links = partial(links_of, config.source, self.binding, None)
        return with_matches(config.task, config.source, [self.ingested], links)

    @cached_property
    def labels(self) -> InMemory[LabelFacts]:
        rules = self.task, self.follow_up, self.splits, "visits" in self.reads
        step_days = self.plan.config.step_days
        return _HERE.one(labels(self.ingested, *rules, None, self.cohort_table, step_days))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        settings, kept = self.plan.config.vocabulary, [self.ingested]
        ancestors = hierarchies(self.plan.config.source, self.binding, None)
        hidden = self.plan.config.inputs.exclude
        if settings.from_:
            model = self.plan.model
            frozen = model.vocabulary if model else history.stored_vocabulary(Path(settings.from_))
            return reused_vocabulary(frozen, kept, ancestors, hidden)
        return vocabulary_of_subjects(kept, settings, self.splits, ancestors, hidden)

    @cached_property
    def tokens(self) -> InMemory[TokenFacts]:
        facts = self.labels.facts
        pending = self.labels if facts.has_partial_steps else None
        return tokenise(self.ingested, self.vocabulary, self.splits, facts.grid, pending)

    @cached_property
    def shard(self) -> Shard:
        return shard_of(self.ingested, self.tokens, self.vocabulary)

    @cached_property
    def _found_in_rows(self) -> measuring.Found:
        if not can_be_built(self.plan.config.source, self.binding, self.reads):
            return measuring.Found()
        return measuring.of_rows(_HERE, self.plan, self.reads, [self.ingested])

    @cached_property
    def checks(self) -> list[Check]:
        """There is no earlier delivery from which this one could have drifted."""
        plan, found, built = replace(self.plan, binding=self.binding), self._found_in_rows, None
        if found.ledger:
            rows = self.reads, [self.ingested], [self.cohort_table] if self.cohort_table else []
            built = Built(
                *rows,
                self.vocabulary,
                [self.tokens],
                [self.labels],
                self.follow_up,
                None,
                self.task,
            )
            found = measuring.of_study(_HERE, plan, found, built)
        baseline = Baseline(accepted=plan.request.accept_drift)
        judging = measuring.judging(_HERE, plan, self.reads, found, built, baseline)
        return _HERE.one(judging).facts.checks

    @property
    def refusal(self) -> EhrpipeError | None:
        return measuring.refusal(self.binding, self.checks, self._found_in_rows.ledger is not None)


def checked_risks(plan: Plan, wanted: Wanted, scratch: Path) -> tuple[pl.DataFrame, Chain]:
    """The rows of the stage `predict`, and how they came about. A faulty delivery is refused.

    Frames stay in memory. What must be fetched from elsewhere is copied into `scratch`.
    """
    is_at_hand = isinstance(plan.request.data, Mapping)
    steps = Chain(plan.extracted(None if is_at_hand else scratch), scoring=True)
    try:
        if refusal := steps.refusal:
            raise refusal
        scorer, device = plan.scorer, plan.config.training.device
        scorer = scorer if scorer.device == device else Scorer(scorer.folder, device)
        rows = steps.labels.frames["labels"].rechunk().to_arrow()
        return pl.DataFrame(risk_table(scorer, steps.shard, rows, wanted)), steps
    except Exception as error:
        safe = without_values(error, "predict")
    raise safe  # outside the handler, so that the original is not attached as context
