"""The reader and the table rules without the store and the gate, for tests of many small cases."""

import polars as pl

from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.sources.reading import read_rows as type_rows
from ehrpipe.sources.reasons import NAMES


def planned(data, *overrides):
    plan = make_plan(Request(data, overrides=overrides))
    for problem in plan.binding.problems:
        raise problem.error
    return plan


def read_table(plan, table):
    """Its rows, and what the reader found out about them."""
    passes = []
    reading = type_rows(plan.binding.tables[table], lambda b: passes.append(pl.concat(b)))
    return passes[-1], reading


def read_rows(plan, table):
    return read_table(plan, table)[0]


def named_reasons(rows):
    return [None if reason is None else NAMES[reason] for reason in rows["reason"]]
