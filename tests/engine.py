"""The stages in memory, without the store and the checks, for tests of many small cases."""

import re

import polars as pl
from ehrpipe.schemas.reasons import NAMES

from ehrpipe.cohort.labelling import per_outcome
from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.errors import DataError
from ehrpipe.graphs.memory import Chain
from ehrpipe.sources.reading import read_in_memory
from ehrpipe.tables.ledger import with_cohort_table
from tests.deliveries import MAPPING, checks, deliver


def planned(data, *overrides, task=None):
    plan = make_plan(Request(data, task=task, overrides=overrides))
    for problem in plan.binding.problems:
        raise problem.error
    return plan


def chain(data, *overrides, task=None, scoring=False):
    """The steps of `graphs/memory.py`, once every row is seen to be kept or set aside."""
    steps = Chain(planned(data, *overrides, task=task), scoring)
    for problem in steps.binding.problems:
        raise problem.error
    for table, rows in steps.ingested.facts.counts["ledger"].items():
        assert rows["kept"] + sum(rows["set_aside"].values()) == steps.reads[table].facts.rows
    return steps


def ingested(data, *overrides):
    return chain(data, *overrides).ingested


def codes_by_visit(result):
    """Of the visits that have any."""
    visits = result.frames["events"].group_by("visit_index", maintain_order=True).agg("code")
    return visits["code"].to_list()


def read_table(plan, table):
    """Its rows, and what the reader found out about them."""
    read = read_in_memory(plan.binding.tables[table], None)
    return read.frames["rows"], read.facts


def read_rows(plan, table):
    return read_table(plan, table)[0]


def named_reasons(rows):
    return [None if reason is None else NAMES[reason] for reason in rows["reason"]]


class Study:
    """What the steps give for a small delivery, in forms that a test can spell out."""

    def __init__(self, data, *overrides, **options):
        self.chain = chain(data, *overrides, **options)
        self.task = self.chain.plan.config.task

    @property
    def counts(self):
        counts, listed = self.chain.ingested.facts.counts, self.chain.cohort_table
        return with_cohort_table(counts, listed.facts.counts) if listed else counts

    def set_aside(self, table):
        return self.counts["ledger"][table]["set_aside"]

    @property
    def checks(self):
        """Of a delivery that passes."""
        assert self.chain.refusal is None
        return checks({"checks": self.chain.checks})

    @property
    def labels(self):
        return self.chain.labels.frames["labels"]

    @property
    def facts(self):
        return self.chain.labels.facts.counts

    @property
    def tokens(self):
        return self.chain.tokens.frames["tokens"].cast({"code": pl.String})

    @property
    def visit_codes(self):
        return (
            self.tokens.group_by("visit_index", maintain_order=True).agg("code")["code"].to_list()
        )

    @property
    def inputs(self):
        """For each landmark, the codes of each visit that the model is given, without bins."""
        codes = [
            sorted(re.sub(r"//Q\d+$", "", code) for code in visit) for visit in self.visit_codes
        ]
        shard, records = self.chain.shard, []
        for last, subject, number in self.labels["visit_index", "subject_index", "visit_id"].rows():
            earlier = range(shard.subject_offsets[subject], last)
            records.append([*(codes[v] for v in earlier if not shard.is_partial[v]), codes[last]])
            assert len(records[-1]) == number + 1
        return records

    @property
    def outcomes(self):
        day = pl.col("prediction_time").dt.strftime("%F")
        return self.labels.select("subject_id", day, "duration_days", "event").rows()

    @property
    def times(self):
        """Subject and landmark, as in `a 01-02 08:00`."""
        time = pl.col("prediction_time").dt.strftime("%m-%d %H:%M")
        return self.labels.select(pl.col("subject_id") + " " + time).to_series().to_list()

    def fates(self, outcome=None):
        rows = per_outcome(self.labels.lazy(), self.task.outcome_names).collect()
        rows = rows.filter(outcome=outcome) if outcome else rows
        return rows.select(pl.col("duration_days").round(2), "event").rows()


def small_study(folder, task, *overrides, scoring=False, **tables):
    """A task, written as YAML, on tables written as text."""
    mapping = f"{MAPPING}task: {{horizons_days: 30, {task}}}"
    study = Study(deliver(folder, mapping, **tables), *overrides, scoring=scoring)
    assert study.labels is not None  # they are made now, so that a refusal is raised here
    return study


def refusal(data, *overrides):
    """The message with which the data is refused."""
    error = Chain(planned(data, *overrides)).refusal
    assert isinstance(error, DataError)
    return str(error)
