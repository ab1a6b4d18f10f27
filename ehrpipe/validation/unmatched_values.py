"""Values in the settings that no row has. Beside one that matches, a misspelt one shows nowhere."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches

import polars as pl

from ehrpipe.config.layers import preset_layer
from ehrpipe.config.mapping import ATTRIBUTE, Source
from ehrpipe.config.settings import SplitSettings
from ehrpipe.config.task import Task
from ehrpipe.validation.checks import Measure, list_names


def _standard_kinds(preset: str | None) -> Sequence[str]:
    """A preset lists every inpatient kind of its standard, and few sites use them all."""
    visits = preset_layer(preset).tree["source"].get("visits") if preset else None
    kinds: Sequence[str] = (visits or {}).get("inpatient_kinds", ())
    return kinds


def _listed_values(
    source: Source, task: Task, splits: SplitSettings, preset: str | None
) -> Iterator[tuple[str, str, Sequence[str]]]:
    """Each setting that lists values, the column that they are looked for in, and the values."""
    kinds = {"task.eligibility": task.eligibility.visit_kinds} | {
        f"task.outcomes.{name}" if task.outcomes else "task.outcome": outcome.visit_kinds
        for name, outcome in task.all_outcomes.items()
    }
    # The built-in readmission task takes its kinds from the mapping.
    inpatient = source.visits.inpatient_kinds if source.visits else ()
    by_setting = {
        "source.visits.inpatient_kinds" if values == inpatient else f"{place}.visit_kinds": values
        for place, values in kinds.items()
    }
    for setting, values in by_setting.items():
        yield setting, "kind", [value for value in values if value not in _standard_kinds(preset)]
    for name, sites in splits.held_out_where.items():
        yield f"splits.held_out_where.{name}", ATTRIBUTE + name, sites


def unmatched_values(
    source: Source,
    task: Task,
    splits: SplitSettings,
    preset: str | None,
    tables: Sequence[pl.LazyFrame],
) -> Iterator[Measure]:
    """`tables` are the partitions' subjects and stays."""
    listed, absent, places, misspelt = 0, 0, [], False
    for setting, column, values in _listed_values(source, task, splits, preset):
        if not values:
            continue
        cells = pl.col(column).str.to_lowercase().unique()
        holders = (table for table in tables if column in table.collect_schema())
        found = {cell for table in holders for cell in table.select(cells).collect()[column]}
        if missing := [value for value in values if value.lower() not in found]:
            places.append(list_names(f'"{value}"' for value in missing) + f" in {setting}")
        others = found - {None, *(value.lower() for value in values)}
        # A number that is like another, as OMOP's kinds of visit are, is no sign of a slip.
        words = (value.lower() for value in missing if not value.isdigit())
        misspelt |= any(get_close_matches(word, others, cutoff=0.8) for word in words)
        listed, absent = listed + len(values), absent + len(missing)
    if listed:
        yield Measure(
            "listed_values_found", absent, listed, "; ".join(places), advisory=not misspelt
        )
