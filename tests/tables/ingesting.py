"""Ingest on a small delivery, without the store and the gate."""

import numpy as np
import polars as pl

from ehrpipe.sources.row_groups import RowGroups, earliest_starts
from ehrpipe.tables.ingest import ingest
from tests.engine import planned, read_rows


def ingested(data, *overrides):
    plan = planned(data, *overrides)
    rows = {name: read_rows(plan, name) for name in plan.binding.tables}

    def first_starts(ids):
        visits = RowGroups.of(rows["visits"])
        stored = visits.to_arrow(np.array([len(visits.sizes)]))
        return earliest_starts(map(pl.DataFrame, stored), ids)

    return ingest(
        plan.config.source,
        lambda name: RowGroups.of(rows[name]),
        {name: [file.name for file in plan.binding.tables[name].files] for name in rows},
        first_starts,
    )


def codes_by_visit(result):
    """Of the visits that have any."""
    visits = result.frames["events"].group_by("visit_index", maintain_order=True).agg("code")
    return visits["code"].to_list()
