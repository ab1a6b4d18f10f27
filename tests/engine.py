"""The stages in memory, without the store and the checks, for tests of many small cases."""

from ehrpipe.engine.plan import make_plan
from ehrpipe.engine.request import Request
from ehrpipe.graphs.memory import Chain
from ehrpipe.sources.reading import read_in_memory
from ehrpipe.sources.reasons import NAMES


def planned(data, *overrides):
    plan = make_plan(Request(data, overrides=overrides))
    for problem in plan.binding.problems:
        raise problem.error
    return plan


def chain(data, *overrides):
    steps = Chain(planned(data, *overrides))
    for problem in steps.binding.problems:
        raise problem.error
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
