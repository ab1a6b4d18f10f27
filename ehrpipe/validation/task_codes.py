"""Whether the codes and values that a task lists find their rows. A miss would be a wrong label."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any

import polars as pl

from ehrpipe.cohort.partition import is_among
from ehrpipe.cohort.spelling import coded_rows
from ehrpipe.config.code_sets import CodeSet
from ehrpipe.config.layers import preset_layer
from ehrpipe.config.mapping import ATTRIBUTE, Source
from ehrpipe.config.settings import SplitSettings
from ehrpipe.config.task import Task
from ehrpipe.facts import CodeSetMatches, EntryMatches
from ehrpipe.store.stage_frames import Frames, read_frame, scan_frame
from ehrpipe.tables.hiding import AGE, SEX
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
    distinct = (
        table.select("^block$", "code", unit).unique().cast({"code": pl.String, "unit": pl.String})
        for table in tables
    )
    results = pl.concat(distinct).drop_nulls("code").unique().collect()
    codes = results.select(_CODE.unique())
    listed, absent, near, mixed = 0, [], [], []
    for place, wanted in task.code_sets.items():
        if wanted.matches:
            found = {entry for entry, _ in wanted.matches.pairs}
            entries = pl.DataFrame({"entry": wanted.entries, "is_prefix": False})
            entries = entries.with_columns(found=_ENTRY.is_in(found))
            own = results.filter(pl.col("block").is_in(wanted.matches.blocks))
            others = own.filter(~is_among(wanted)).select(_CODE.unique())
            misses = _near_misses(entries.filter(found=False), others, longer=not trained)
        else:
            entries = _entries(wanted, codes["code"])
            misses = _near_misses(entries, codes.filter(~is_among(wanted)), longer=not trained)
        listed += len(entries)
        absent += [f"{entry} in {place}" for entry in entries.filter(found=False)["entry"]]
        near += [f'{place} has "{entry}" and the data "{code}"' for entry, code in misses.rows()]
        units = results.filter(is_among(wanted))["unit"].drop_nulls().unique().sort()
        if wanted.tests_values and not wanted.unit and len(set(map(unit_key, units))) > 1:
            mixed.append(f"{place} ({list_names(units, 5)})")
    yield Measure("listed_codes_found", len(absent), listed, list_names(absent))
    yield Measure("code_near_misses", len(near), listed, list_names(near, 10), advisory=scoring)
    if limits := sum(wanted.tests_values for wanted in task.code_sets.values()):
        yield Measure("limit_has_one_unit", len(mixed), limits, list_names(mixed))


def _distinct_codes(partitions: Sequence[Frames[Any]], *names: str) -> pl.DataFrame:
    frames = (scan_frame(partition, name) for partition in partitions for name in names)
    return (
        pl.concat(rows.select(_CODE.unique().cast(pl.String)) for rows in frames).unique().collect()
    )


def hidden_input_measures(
    excluded: Sequence[str], groups: Sequence[str], partitions: Sequence[Frames[Any]]
) -> Iterator[Measure]:
    """A misspelt entry of `inputs.exclude` leaves in the model what its author thinks is out."""
    if not (listed := [entry for entry in excluded if entry not in (AGE, SEX)]):
        return
    wanted = CodeSet(
        tuple(entry for entry in listed if not entry.endswith("*")),
        tuple(entry[:-1] for entry in listed if entry.endswith("*")),
    )
    codes = _distinct_codes(partitions, "events", "traits")
    entries = _entries(wanted, codes["code"])
    others = pl.concat([codes.filter(~is_among(wanted)), pl.DataFrame({"code": [AGE, SEX]})])
    misses = _near_misses(entries, others, longer=True)
    near = [f'"{entry}" does not hide "{code}"' for entry, code in misses.rows()]
    unrolled = _entries(wanted, _distinct_codes(partitions, "unrolled")["code"])["found"]
    rolled_up = entries.filter(~pl.col("found"), unrolled)["entry"]
    near += [f'"{entry}" reaches the model under another code' for entry in rolled_up]
    as_groups = _entries(wanted, pl.Series("code", groups, pl.String))["found"]
    only_groups = entries.filter(~pl.col("found"), as_groups)["entry"]
    near += [
        f'"{entry}" is an ancestor, and hides none of the codes below it' for entry in only_groups
    ]
    absent = entries.filter(found=False)["entry"].to_list()
    failed = min(max(len(absent), len(near)), len(entries))
    yield Measure(
        "excluded_inputs_found", failed, len(entries), list_names(near or absent), not near
    )


def _holders(wanted: CodeSet, partition: Frames[Any]) -> pl.DataFrame:
    """Each `code` of the set with each `subject_id` that has it, whatever its time or value."""
    owners, found = read_frame(partition, "visits", "subject_id")["subject_id"], []
    for rows in coded_rows(partition):
        who = "subject_id" if "subject_id" in rows.collect_schema() else "visit_index"
        own = rows.filter(is_among(wanted)).select(_CODE.cast(pl.String), who).unique().collect()
        subjects = own[who] if who == "subject_id" else owners.gather(own[who])
        found.append(own.select("code", subjects))
    return pl.concat(found).unique()


def _entries_of(wanted: CodeSet, codes: Iterable[str]) -> pl.DataFrame:
    """Each of these codes of the set, with each entry that covers it."""
    listed = set(wanted.codes)
    pairs = [(code, code) for code in codes if code in listed]
    pairs += [(f"{p}*", code) for p in set(wanted.prefixes) for code in codes if code.startswith(p)]
    rows = wanted.matches.pairs if wanted.matches else pairs
    return pl.DataFrame(rows, {"entry": pl.String, "code": pl.String}, orient="row")


def count_matches(task: Task, partitions: Sequence[Frames[Any]]) -> list[CodeSetMatches]:
    """For each entry of each set, the subjects of the delivery who have a code that it covers."""
    counted: list[CodeSetMatches] = []
    for place, wanted in task.code_sets.items():
        subjects = Counter[str]()
        for holders in (_holders(wanted, partition) for partition in partitions):
            rows = holders.join(_entries_of(wanted, holders["code"].unique()), "code")
            subjects.update(dict(rows.group_by("entry").agg(pl.n_unique("subject_id")).rows()))
        entries = [EntryMatches(entry=entry, subjects=subjects[entry]) for entry in wanted.entries]
        counted.append({"place": place, "name": wanted.name, "entries": entries})
    return counted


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
