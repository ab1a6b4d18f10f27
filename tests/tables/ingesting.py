"""Ingest on a small delivery, without the store and the gate."""

import polars as pl

from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.tables.ingest import ingest
from tests.engine import planned, read_rows


def ingested(data, *overrides):
    plan = planned(data, *overrides)
    rows = {name: read_rows(plan, name) for name in plan.binding.tables}
    visit_ids = rows["visits"]["visit_id"] if "visits" in rows else pl.Series([], dtype=pl.String)
    return ingest(
        plan.config.source,
        lambda name: RowGroups.of(rows[name]),
        {name: [name] for name in rows},
        lambda ids: ids.filter(ids.is_in(visit_ids.implode())),
    )
