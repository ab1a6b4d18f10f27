"""Whether the codes and values that a task lists find their rows. A miss would be a wrong label."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches

import polars as pl

from ehrpipe.cohort.partition import is_among
from ehrpipe.config.layers import preset_layer
from ehrpipe.config.mapping import ATTRIBUTE, Source
from ehrpipe.config.settings import SplitSettings
from ehrpipe.config.task import CodeSet, Task
from ehrpipe.tensors.vocabulary import unit_key
from ehrpipe.validation.checks import Measure, list_names

_CODE, _ENTRY = pl.col("code"), pl.col("entry")


def _plain(codes: pl.Expr) -> pl.Expr:
    return codes.str.to_lowercase().str.replace_all(r"[.\s]", "")


def _entries(wanted: CodeSet, codes: pl.Series) -> pl.DataFrame:
    """Each code and prefix of the set, and whether it is `found` among these sorted codes."""
    entries = pl.DataFrame(
        [*((code, False) for code in wanted.codes), *((start, True) for start in wanted.prefixes)],
        {"entry": pl.String, "is_prefix": pl.Boolean},
        orient="row",
    ).unique(maintain_order=True)
    following = pl.lit(_next_after(entries["entry"], codes.to_frame("key"))["key"])
    found = (following == _ENTRY) | (pl.col("is_prefix") & following.str.starts_with(_ENTRY))
    return entries.with_columns(found=found.fill_null(False))


def _next_after(texts: pl.Series, rows: pl.DataFrame) -> pl.DataFrame:
    """For each text, the first row whose `key` is no less. If any key starts with it, that does."""
    rows = rows.sort("key")
    return pl.concat([rows, rows.clear(1)])[rows["key"].search_sorted(texts)]


def _near_misses(entries: pl.DataFrame, others: pl.DataFrame, *, longer: bool) -> pl.DataFrame:
    """Each entry with a code that it does not match, but would if it were written like that code.

    `others` are the codes that the set leaves out.
    """
    key, meant = pl.col("key"), _plain(_ENTRY)
    unfound = ~pl.col("found")
    covers = (key == meant) | (
        (pl.col("is_prefix") | (unfound & longer)) & key.str.starts_with(meant)
    )
    texts = entries.select(meant).to_series()
    whole, bare = _plain(_CODE), _plain(_CODE).str.replace("^.*/", "")
    misses = [
        entries.hstack(_next_after(texts, others.with_columns(key=whole))).filter(covers),
        # Without the start that the mapping puts before it, as I639 for DX//I639.
        entries.hstack(_next_after(texts, others.with_columns(key=bare))).filter(covers, unfound),
        # With the bin or the category that its tokens add, as LAB//k//Q5 for LAB//k.
        entries.filter(unfound)
        .with_columns(key=_ENTRY.str.extract("^(.*)//[^/]+$"))
        .join(others.with_columns(key=_CODE), "key"),
    ]
    found = pl.concat(miss.select("entry", "code") for miss in misses)
    return found.unique("entry", keep="first", maintain_order=True)


def task_code_measures(
    task: Task, tables: Sequence[pl.LazyFrame], *, scoring: bool, trained: bool
) -> Iterator[Measure]:
    """`tables` have every `code` of the delivery, with the `unit` of each `value`.

    A small delivery for a model that is already `trained` may well lack a code and have a longer.
    """
    if not task.code_sets:
        return
    unit = pl.when(pl.col("value").is_not_null()).then("unit")
    distinct = (table.select("code", unit).unique().cast(pl.String) for table in tables)
    results = pl.concat(distinct).drop_nulls("code").unique().collect()
    codes = results.select(_CODE.unique())
    listed, absent, near, mixed = 0, [], [], []
    for place, wanted in task.code_sets.items():
        entries = _entries(wanted, codes["code"])
        listed += len(entries)
        absent += [f"{entry} in {place}" for entry in entries.filter(found=False)["entry"]]
        misses = _near_misses(entries, codes.filter(~is_among(wanted)), longer=not trained)
        near += [f'{place} has "{entry}" and the data "{code}"' for entry, code in misses.rows()]
        units = results.filter(is_among(wanted))["unit"].drop_nulls().unique().sort()
        if wanted.tests_values and not wanted.unit and len(set(map(unit_key, units))) > 1:
            mixed.append(f"{place} ({list_names(units, 5)})")
    yield Measure("listed_codes_found", len(absent), listed, list_names(absent))
    yield Measure("code_near_misses", len(near), listed, list_names(near, 10), advisory=scoring)
    if limits := sum(wanted.tests_values for wanted in task.code_sets.values()):
        yield Measure("limit_has_one_unit", len(mixed), limits, list_names(mixed))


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
    """Listed values that no row has. Beside one that matches, a misspelt one shows nowhere.

    `tables` are the partitions' subjects and stays.
    """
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
