"""The reader and the table rules without the store and the gate, for tests of many small cases."""

import polars as pl

from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.sources.reasons import NAMES
from ehrpipe.sources.rows import RowReader


def planned(data, *overrides):
    plan = make_plan(Request(data, overrides=overrides))
    for problem in plan.binding.problems:
        raise problem.error
    return plan


def read_rows(plan, table):
    source = plan.config.source
    reader = RowReader(plan.binding.tables[table], source.missing_values, source.decimal)
    return pl.concat(reader.blocks())


def named_reasons(rows):
    return [None if reason is None else NAMES[reason] for reason in rows["reason"]]
