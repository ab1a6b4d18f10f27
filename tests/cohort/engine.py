"""A task's landmarks on a small delivery, in forms that a test can spell out."""

import polars as pl

from ehrpipe.graphs.memory import Chain
from ehrpipe.results.tables import per_outcome
from ehrpipe.tables.ledger import with_cohort_table
from tests.deliveries import MAPPING, deliver
from tests.engine import planned


class Study:
    def __init__(self, data, *overrides, scoring=False):
        self.chain = Chain(planned(data, *overrides), scoring)
        self.task = self.chain.plan.config.task
        self.labels, self.facts = self.chain.labels.frames["labels"], self.chain.labels.facts.counts

    @property
    def counts(self):
        counts, listed = self.chain.ingested.facts.counts, self.chain.cohort_table
        return with_cohort_table(counts, listed.facts.counts) if listed else counts

    @property
    def times(self):
        """Subject and landmark, as in `a 01-02 08:00`."""
        time = pl.col("prediction_time").dt.strftime("%m-%d %H:%M")
        return self.labels.select(pl.col("subject_id") + " " + time).to_series().to_list()

    @property
    def inputs(self):
        """For each landmark, the codes of each visit that the model is given, without bins."""
        code = pl.col("code").cast(pl.String).str.replace(r"//Q\d+$", "")
        visits = self.chain.tokens.frames["tokens"].group_by("visit_index", maintain_order=True)
        codes = visits.agg(code)["code"].to_list()
        return [
            [sorted(visit) for visit in codes[last - number : last + 1]]
            for last, number in self.labels.select("visit_index", "visit_id").rows()
        ]

    def fates(self, outcome=None):
        rows = per_outcome(self.labels, self.task.outcome_names)
        rows = rows.filter(outcome=outcome) if outcome else rows
        return rows.select(pl.col("duration_days").round(2), "event").rows()


def small_study(folder, task, *overrides, scoring=False, **tables):
    """A task, written as YAML, on tables written as text."""
    mapping = f"{MAPPING}task: {{horizons_days: 30, {task}}}"
    return Study(deliver(folder, mapping, **tables), *overrides, scoring=scoring)
