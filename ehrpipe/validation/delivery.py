"""Measures of the delivered tables: the ledger, and what the rows that were kept look like."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from ehrpipe.config.mapping import Events, Source
from ehrpipe.config.settings import Range
from ehrpipe.config.task import Task
from ehrpipe.sources.reasons import FAULTS, NAMES
from ehrpipe.tables.code_enums import code_names
from ehrpipe.tables.values import Bins
from ehrpipe.tensors.vocabulary import unit_key
from ehrpipe.validation.checks import Counts, Measure, list_names

_ANY_TABLE = ("malformed_row", "damaged_id", "subject_set_aside")
_LINKED = (*_ANY_TABLE, "unreadable_time", "unknown_subject")
_KEYED = ("conflicting_rows", "duplicate", "missing_time", "before_birth")
_REASONS_BY_TABLE = {
    "subjects": (*_ANY_TABLE, *_KEYED, "unreadable_time", "missing_id"),
    "visits": (*_LINKED, *_KEYED, "ends_before_start", "after_death", "open_visit"),
    "deaths": (*_LINKED, "duplicate"),
    "follow_up": (*_LINKED, "missing_time", "ends_before_start"),
    "landmarks": (*_LINKED, "duplicate", "missing_time", "before_birth", "after_death"),
    "splits": ("malformed_row", "damaged_id"),
}
_EVENT_REASONS = (
    *_LINKED,
    "unknown_visit",
    "other_subjects_visit",
    "visit_set_aside",
    "missing_code",
    "open_visit",
)
_REUSED = "are kept as separate stays with one ID. Their codes with no time go to the last."
_BORROWED = "are kept and placed by their own time, which lies before that visit began."
_FEW_VALUES = 20  # too few to show that a whole column is misread
_OUTLIER_SPREADS = 100  # how far beyond its code's outer bin edges a value must lie


def build_ledger(reads: Mapping[str, Counts], ingests: Sequence[Counts]) -> dict[str, Any]:
    """`read` is counted by the reader and the rest after all joins, so the balance can fail."""
    ledger = {}
    for table, read in reads.items():
        parts = [facts["ledger"][table] for facts in ingests]
        aside = sum((Counter(part["set_aside"]) for part in parts), Counter())
        ledger[table] = {
            "read": read["rows"],
            "kept": sum(part["kept"] for part in parts),
            "set_aside": {reason: aside[reason] for reason in NAMES if aside[reason]},
        }
    return ledger


def count_rows_once(ledger: Counts, ingests: Sequence[Counts]) -> dict[str, int]:
    """Rows read and kept in all, where tables that share their files count as one."""
    kept = sum((Counter(facts["kept_once"]) for facts in ingests), Counter[str]())
    read = {table: ledger[table]["read"] for table in ingests[0]["kept_once"]}
    return {"read": sum(read.values()), "kept": kept.total()}


def _reasons(table: str, source: Source) -> tuple[str, ...]:
    if table not in source.events:
        return _REASONS_BY_TABLE[table]
    block = source.events[table]
    timed = ("before_birth", "after_death") if block.time else ()
    return (*_EVENT_REASONS, *timed, *(("unmapped",) if block.unmapped else ()))


def _why_unknown(source: Source, *, nobody: bool) -> str:
    """Where a filter picks the subjects' rows, it is the likely cause of unknown subjects."""
    wanted = [text for test in source.subjects.where.values() for text in (*test.is_, *test.prefix)]
    rule = "source.subjects.where" + (f", which asks for {list_names(wanted)}" if wanted else "")
    if nobody:
        return f". There are no subjects: no row passes {rule}."
    if not source.filter_is_cohort:
        return f". These subjects have no birth: none of their rows passes {rule}."
    return ""


def ledger_measures(
    ledger: Counts, source: Source, reads: Mapping[str, Counts], ingests: Sequence[Counts]
) -> Iterator[Measure]:
    off = [t for t, r in ledger.items() if r["read"] != r["kept"] + sum(r["set_aside"].values())]
    yield Measure("ledger_balances", len(off), len(ledger), list_names(off))
    doubts = sum((Counter(facts["doubts"]) for facts in ingests), Counter[str]())
    nobody = ledger["subjects"]["set_aside"].get("filtered") == ledger["subjects"]["read"]
    for table, rows in ledger.items():
        aside = rows["set_aside"]
        total = rows["read"] - aside.get("filtered", 0)
        faults = {reason: count for reason, count in aside.items() if reason in FAULTS}
        detail = ", ".join(f"{count:,} {reason}" for reason, count in faults.items())
        if "unknown_subject" in faults:
            detail += _why_unknown(source, nobody=nobody)
        yield Measure(f"faulty_rows:{table}", sum(faults.values()), total, detail)
        links = sum((Counter(facts["links"].get(table)) for facts in ingests), Counter[str]())
        # Setting these rows aside would let a later row change an earlier prediction.
        kept_anyway = {
            "conflicting_rows": (doubts["reused_visit_ids"] * (table == "visits"), _REUSED),
            "other_subjects_visit": (links["kept_before_others_visit"], _BORROWED),
        }
        for reason in (name for name in NAMES if name in {*_reasons(table, source), *faults}):
            kept, note = kept_anyway.get(reason, (0, ""))
            detail = f"{kept:,} of them {note}" if kept else ""
            yield Measure(f"{reason}:{table}", aside.get(reason, 0) + kept, total, detail)
        if table in source.events:
            yield from _event_measures(
                table, source.events[table], Counter(reads[table]["counts"]) + links
            )
    recorded = sum(facts["deaths_recorded"] for facts in ingests)
    yield Measure("lost_deaths", recorded - sum(facts["deaths"] for facts in ingests), recorded)
    yield Measure("death_day_unknown", doubts["vague_deaths"], recorded)
    if source.subjects.died or (source.visits and source.visits.died):
        undated, early = doubts["undated_death_flags"], doubts["early_death_flags"]
        detail = f"{undated:,} with no date, {early:,} with a later one." if undated + early else ""
        yield Measure("death_flag", undated + early, doubts["death_flags"], detail)
    if doubts["traits"]:
        yield Measure("changing_traits", doubts["changing_traits"], doubts["traits"])
    if "splits" in ledger:
        yield Measure("other_split_names", doubts["other_split_names"], ledger["splits"]["kept"])
    if "visits" in ledger:
        yield Measure("unclosed_visits", doubts["unclosed_visits"], ledger["visits"]["read"])


def _event_measures(table: str, block: Events, counts: Counter[str]) -> Iterator[Measure]:
    if block.time:
        yield Measure(f"dangling_links:{table}", counts["dangling_links"], counts["links"])
        yield Measure(f"outside_visit:{table}", counts["outside_visit"], counts["timed_in_visit"])
    if block.value:
        unread, values = counts["unreadable_values"], counts["values"]
        yield Measure(f"unreadable_values:{table}", unread, values, advisory=values < _FEW_VALUES)
    if block.crosswalk:
        misses, rows = counts["crosswalk_misses"], counts["crosswalk_rows"]
        yield Measure(f"crosswalk_coverage:{table}", misses, rows)


def timing_measures(task: Task, reads: Mapping[str, Counts]) -> Iterator[Measure]:
    """Rows that may have been coded at discharge matter only to a prediction during their stay."""
    for table, read in reads.items():
        if (unknown := read["counts"].get("unknown_timing")) and task.landmarks.after_visit_start:
            yield Measure(f"timing_known:{table}", unknown, read["rows"])


def implausible_values(
    values: pl.DataFrame, bins: Bins, stated: Mapping[str, Range]
) -> pl.DataFrame:
    """Per code: its values, and those outside its stated range or very far from its usual ones."""
    ranges: dict[str, tuple[float | None, float | None]] = {}
    for code, edges in bins.items():
        if len(edges) > 1:
            margin = _OUTLIER_SPREADS * (edges[-1] - edges[0])
            ranges[code] = (edges[0] - margin, edges[-1] + margin)
    ranges |= {code: (limit.min, limit.max) for code, limit in stated.items()}
    schema = {"code": pl.String, "low": pl.Float32, "high": pl.Float32}
    limits = pl.DataFrame([(code, *r) for code, r in ranges.items()], schema, orient="row")
    outside = (pl.col("value") < pl.col("low")) | (pl.col("value") > pl.col("high"))
    # Millions of rows are joined and grouped by their code's number, and not by its name.
    limits = code_names(values["code"]).to_frame().with_row_index("number").join(limits, "code")
    rows = values.select("value", number=pl.col("code").to_physical().cast(pl.UInt32)).drop_nulls()
    counts = rows.join(limits.drop("code"), "number").group_by("number")
    counted = counts.agg(rows=pl.len(), outside=outside.sum())
    return limits.join(counted, "number").select("code", "rows", "outside").sort("code")


def value_measures(values: pl.DataFrame, units: pl.DataFrame) -> Iterator[Measure]:
    odd = values.filter(pl.col("outside") > 0).sort("outside", "code", descending=[True, False])
    yield Measure(
        "implausible_values",
        int(odd["outside"].sum()),
        int(values["rows"].sum()),
        list_names(odd["code"]),
    )
    by_code = units.sort("code", "unit").group_by("code", maintain_order=True).agg("unit")
    mixed = [
        f"{code} ({list_names(found, 3)})"
        for code, found in by_code.rows()
        if len(found) > 1 and len(set(map(unit_key, found))) > 1
    ]
    yield Measure("mixed_units", len(mixed), len(by_code), list_names(mixed))


def shared_visit_ids(stays: pl.LazyFrame) -> Measure:
    # Among kept stays a subject has an ID once, so an ID that repeats is shared.
    ids = stays.select(pl.col("source_visit_id").drop_nulls()).collect().to_series()
    return Measure("shared_visit_ids", ids.filter(ids.is_duplicated()).n_unique(), ids.n_unique())
