"""The cohort rules on a small delivery, without the store and the gate."""

from dataclasses import dataclass

import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule, settle_follow_up
from ehrpipe.cohort.labels import build_labels
from ehrpipe.cohort.landmark_records import record_tokens
from ehrpipe.cohort.partition import PartitionTables
from ehrpipe.config.task import Task
from ehrpipe.results.tables import per_outcome
from ehrpipe.tables.splits import with_splits
from ehrpipe.tables.tokens import token_rows
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary
from tests.deliveries import MAPPING, deliver
from tests.engine import planned
from tests.tables.ingesting import ingested


def labelled(frames, config, *, scoring=False):
    """The partition's tables, the rule of follow-up, the label rows and their facts."""
    ends = config.source.follow_up_ends
    tables = PartitionTables(
        with_splits(frames["subjects"], frames["stays"].lazy(), config.splits, supplied=False),
        *(frames[name] for name in ("stays", "visits", "periods", "withheld", "cohort_table")),
        frames["traits"],
        frames["events"].lazy(),
        frames["unrolled"].lazy(),
        has_visit_table=config.source.visits is not None,
    )
    rule = settle_follow_up(
        config.source, config.task, [tables], has_periods=bool(ends.periods), scoring=scoring
    )
    return tables, rule, *build_labels(tables, config.task, rule, config.splits)


def records(tables, labels, task):
    """For each landmark, the codes of each visit that the model is given."""
    vocabulary = Vocabulary(SPECIAL_CODES)
    if task.landmarks.kind == "visit_end":
        tokens = token_rows(tables.visits, tables.events.collect(), vocabulary)
    else:
        _, tokens = record_tokens(tables, labels, vocabulary)
    codes = tokens.group_by("visit_index", maintain_order=True).agg("code")["code"].to_list()
    return [
        [sorted(visit) for visit in codes[last - number : last + 1]]
        for last, number in labels.select("visit_index", "visit_id").rows()
    ]


@dataclass(frozen=True)
class Study:
    task: Task
    ledger: dict
    tables: PartitionTables
    rule: FollowUpRule
    labels: pl.DataFrame
    facts: dict

    @property
    def times(self):
        """Subject and landmark, as in `a 01-02 08:00`."""
        time = pl.col("prediction_time").dt.strftime("%m-%d %H:%M")
        return self.labels.select(pl.col("subject_id") + " " + time).to_series().to_list()

    @property
    def inputs(self):
        return records(self.tables, self.labels, self.task)

    def fates(self, outcome=None):
        rows = per_outcome(self.labels, self.task.outcome_names)
        rows = rows.filter(outcome=outcome) if outcome else rows
        return rows.select(pl.col("duration_days").round(2), "event").rows()


def small_study(folder, task, *overrides, scoring=False, **tables):
    """A task, written as YAML, on tables written as text."""
    mapping = f"{MAPPING}task: {{horizons_days: 30, {task}}}"
    data = deliver(folder, mapping, **tables)
    config, result = planned(data, *overrides).config, ingested(data, *overrides)
    return Study(
        config.task, result.facts["ledger"], *labelled(result.frames, config, scoring=scoring)
    )
