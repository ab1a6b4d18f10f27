"""Whether a task's sets of codes find what they were meant to. A miss would be a wrong label."""

from collections.abc import Iterator, Sequence

import polars as pl

from ehrpipe.cohort.partition import is_among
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
