"""Values in the settings that no row has. Beside one that matches, a misspelt one shows nowhere."""

from collections.abc import Iterator, Sequence

import polars as pl

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.config.settings import Config
from ehrpipe.validation.checks import list_names


def _listed_values(config: Config) -> Iterator[tuple[str, str, Sequence[str]]]:
    """Each setting that lists values, the column that they are looked for in, and the values."""
    task, visits = config.task, config.source.visits
    kinds = {"task.eligibility": task.eligibility.visit_kinds} | {
        f"task.outcomes.{name}" if task.outcomes else "task.outcome": outcome.visit_kinds
        for name, outcome in task.all_outcomes.items()
    }
    # A preset lists every inpatient kind of its standard, and few sites use them all.
    standard = visits.inpatient_kinds if visits and config.preset else ()
    for place, values in kinds.items():
        yield f"{place}.visit_kinds", "kind", [value for value in values if value not in standard]
    for name, values in config.splits.held_out_where.items():
        yield f"splits.held_out_where.{name}", ATTRIBUTE + name, values


def unmatched_values(config: Config, tables: Sequence[pl.LazyFrame]) -> Iterator[str]:
    """A sentence for each such setting. `tables` are the partitions' subjects and stays."""
    for setting, column, values in _listed_values(config):
        if not values:
            continue
        cells = pl.col(column).str.to_lowercase().unique()
        holders = (table for table in tables if column in table.collect_schema())
        found = {cell for table in holders for cell in table.select(cells).collect()[column]}
        if absent := [f'"{value}"' for value in values if value.lower() not in found]:
            yield f"{setting}: no row that was kept has {list_names(absent)}. Check the spelling."
