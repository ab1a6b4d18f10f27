"""Measures of the delivered rows: the tables, the ledger and the contracts. They know no task."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.config.mapping import Events, Source, Table
from ehrpipe.engine.stage import frames_stage
from ehrpipe.facts import Rows, TableRows
from ehrpipe.schemas.contracts import validated, violations
from ehrpipe.schemas.reasons import FAULTS, NAMES
from ehrpipe.sources.binding import Binding, BoundTable
from ehrpipe.sources.reading import ReadFacts
from ehrpipe.store.stage_frames import Frames, InMemory, read_all_frames, read_frame, scan_frame
from ehrpipe.tables.code_enums import count_codes
from ehrpipe.tables.fit_vocabulary import tally
from ehrpipe.tables.ingest import NOT_KEPT, IngestFacts
from ehrpipe.tensors.vocabulary import unit_key
from ehrpipe.validation.checks import Counts, Measure, Measured, list_names, summed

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


def structure_measures(
    binding: Binding, reads: Mapping[str, Frames[ReadFacts]], tables: Mapping[str, Table]
) -> Iterator[Measure]:
    """Whether each mapped table was there and could be read."""
    for table in tables:
        found = {
            kind: [str(p.error) for p in binding.problems if (p.table, p.check) == (table, kind)]
            for kind in ("table_present", "file_readable", "columns_present")
        }
        absent = table in binding.absent
        if absent and getattr(tables[table], "optional", False):
            continue
        present = not (absent or found["table_present"])
        totals = {
            "table_present": 1,
            "file_readable": int(present),
            "columns_present": binding.columns_needed.get(table, 0),
        }
        for kind, problems in found.items():
            failed = len(problems) or int(absent and kind == "table_present")
            yield Measure(f"{kind}:{table}", failed, totals[kind], " ".join(problems), absent)
        empty = table in reads and not reads[table].facts.rows
        names = ", ".join(reads[table].facts.files[:3]) if empty else ""
        optional = empty and binding.tables[table].optional
        yield Measure(f"table_has_rows:{table}", int(empty), int(table in reads), names, optional)
        if table in reads:
            bound, facts = binding.tables[table], reads[table].facts
            unread = binding.unread_parts[table]
            yield from reading_measures(bound, unread, facts.counts, facts.dialects)


def reading_measures(
    bound: BoundTable,
    unread_parts: Sequence[str],
    counts: Mapping[str, int],
    dialects: Mapping[str, Mapping[str, str]],
) -> Iterator[Measure]:
    """What the reader had to assume, or could not use, in one table."""

    def measure(check: str, failed: int, total: int, detail: str = "") -> Measure:
        return Measure(f"{check}:{bound.name}", failed, total, detail)

    parts = len(bound.files) + len(unread_parts)
    yield measure("unread_parts", len(unread_parts), parts, list_names(unread_parts))
    assumed = [column for column, dialect in dialects.items() if "encoding" in dialect]
    assumed += sorted(key for file in bound.files for key in file.assumed_encoding)
    if assumed:
        columns = len({*assumed, *(key for file in bound.files for key in file.keys)})
        yield measure("assumed_encoding", len(assumed), columns, list_names(assumed))
    if sexes := counts.get("sexes"):
        # Cells that were not understood may be the other sex only if one of the two is absent.
        is_harmless = sexes == 1 or ("sex_F" in counts and "sex_M" in counts)
        yield replace(measure("unclear_sex", counts["unclear_sex"], sexes), advisory=is_harmless)
    for check, total in (
        ("contradicted_times", "twin_times"),
        ("filter_near_misses", "filter_cells"),
    ):
        if counts.get(total):
            yield measure(check, counts[check], counts[total])


def build_ledger(
    reads: Mapping[str, Frames[ReadFacts]], ingests: Sequence[Counts]
) -> dict[str, TableRows]:
    """`read` is counted by the reader and the rest after all joins, so the balance can fail."""
    ledger: dict[str, TableRows] = {}
    for table, read in reads.items():
        parts = [facts["ledger"][table] for facts in ingests]
        aside = summed(parts, "set_aside")
        ledger[table] = {
            "read": read.facts.rows,
            "kept": sum(part["kept"] for part in parts),
            "set_aside": {reason: aside[reason] for reason in NAMES if aside[reason]},
        }
    return ledger


def count_rows_once(ledger: Counts, ingests: Sequence[Counts]) -> Rows:
    """Rows read and kept in all, where tables that share their files count as one."""
    read = {table: ledger[table]["read"] for table in ingests[0]["kept_once"]}
    return {"read": sum(read.values()), "kept": summed(ingests, "kept_once").total()}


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


def table_measures(
    tables: Sequence[str],
    ledger: Counts,
    source: Source,
    reads: Mapping[str, Frames[ReadFacts]],
    ingests: Sequence[Counts],
) -> Iterator[Measure]:
    """What became of the rows of these `tables` of the ledger."""
    own = {table: ledger[table] for table in tables}
    off = [t for t, r in own.items() if r["read"] != r["kept"] + sum(r["set_aside"].values())]
    yield Measure("ledger_balances", len(off), len(own), list_names(off))
    doubts = summed(ingests, "doubts")
    nobody = ledger["subjects"]["set_aside"].get("filtered") == ledger["subjects"]["read"]
    for table, rows in own.items():
        aside = rows["set_aside"]
        total = rows["read"] - aside.get("filtered", 0)
        faults = {reason: count for reason, count in aside.items() if reason in FAULTS}
        detail = ", ".join(f"{count:,} {reason}" for reason, count in faults.items())
        if "unknown_subject" in faults:
            detail += _why_unknown(source, nobody=nobody)
        yield Measure(f"faulty_rows:{table}", sum(faults.values()), total, detail)
        links = summed((facts["links"] for facts in ingests), table)
        # Setting these rows aside would let a later row change an earlier prediction.
        kept_anyway = {
            "conflicting_rows": (doubts["reused_visit_ids"] if table == "visits" else 0, _REUSED),
            "other_subjects_visit": (links["kept_before_others_visit"], _BORROWED),
        }
        for reason in (name for name in NAMES if name in {*_reasons(table, source), *faults}):
            kept, note = kept_anyway.get(reason, (0, ""))
            detail = f"{kept:,} of them {note}" if kept else ""
            yield Measure(f"{reason}:{table}", aside.get(reason, 0) + kept, total, detail)
        if table in source.events:
            yield from _event_measures(
                table, source.events[table], Counter(reads[table].facts.counts) + links
            )


def _doubts(ledger: Counts, source: Source, ingests: Sequence[Counts]) -> Iterator[Measure]:
    doubts = summed(ingests, "doubts")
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


def _mixed_units(units: pl.DataFrame) -> Measure:
    by_code = units.sort("code", "unit").group_by("code", maintain_order=True).agg("unit")
    mixed = [
        f"{code} ({list_names(found, 3)})"
        for code, found in by_code.rows()
        if len(found) > 1 and len(set(map(unit_key, found))) > 1
    ]
    return Measure("mixed_units", len(mixed), len(by_code), list_names(mixed))


def _shared_visit_ids(stays: pl.LazyFrame) -> Measure:
    # Among kept stays a subject has an ID once, so an ID that repeats is shared.
    ids = stays.select(pl.col("source_visit_id").drop_nulls()).collect().to_series()
    return Measure("shared_visit_ids", ids.filter(ids.is_duplicated()).n_unique(), ids.n_unique())


def _supplied_splits(ingests: Sequence[IngestFacts], subjects: int) -> Iterator[Measure]:
    if "splits" in ingests[0].counts["ledger"]:
        usable = any(facts.may_train for facts in ingests)
        covered = sum(facts.supplied for facts in ingests) if usable else 0
        detail = "" if usable else "They leave train empty, so only their held_out stands."
        yield Measure("supplied_splits", subjects - covered, subjects, detail)


def contract_measures(frames: Mapping[str, pl.DataFrame]) -> list[Measure]:
    broken = {name: violations(name, frame) for name, frame in frames.items()}
    return [
        Measure(f"contract:{name}", int(bool(why)), int(bool(why or len(frames[name]))), why)
        for name, why in broken.items()
    ]


class _WithCounts(InMemory[Measured]):
    def store(self, folder: Path) -> Measured:
        for name, rows in self.frames.items():
            validated(name, rows)
        return super().store(folder)


def with_counts(measured: Measured, **frames: pl.DataFrame) -> InMemory[Measured]:
    """With the frames of counts that a later stage adds up over the partitions."""
    return _WithCounts(frames, measured)


def totals(partitions: Sequence[Frames[Any]], name: str, *key: str) -> pl.DataFrame:
    return tally((read_frame(partition, name) for partition in partitions), *key)


@frames_stage(version=1, name="check-rows")
def check_rows(kept_rows: Frames[Any]) -> InMemory[Measured]:
    """Of one partition."""
    frames = read_all_frames(kept_rows)
    frames = {name: rows for name, rows in frames.items() if name not in NOT_KEPT}
    frames["ingested_subjects"] = frames.pop("subjects")  # `tokens` adds their split
    measures = contract_measures(frames)
    if any(measure.failed for measure in measures):
        return with_counts(Measured.of(measures))
    measured = Measured.of(measures, day_visits=int(frames["visits"]["is_day_visit"].sum()))
    return with_counts(measured, codes=count_codes(frames["events"]["code"]))


@frames_stage(version=1)
def ledger(
    tables: Mapping[str, Frames[ReadFacts]],
    rows: Sequence[Frames[IngestFacts]],
    checked_rows: Sequence[Frames[Measured]],
    mapping: Source,
) -> InMemory[Measured]:
    """Of all partitions, once `check_rows` has passed each."""
    ingests = [partition.facts.counts for partition in rows]
    book = build_ledger(tables, ingests)
    subjects = book["subjects"]["kept"]
    day_visits = sum(partition.facts.summary["day_visits"] for partition in checked_rows)
    measures = [
        *table_measures(list(book), book, mapping, tables, ingests),
        *_doubts(book, mapping, ingests),
        *_supplied_splits([partition.facts for partition in rows], subjects),
        _shared_visit_ids(pl.concat(scan_frame(partition, "stays") for partition in rows)),
        _mixed_units(totals(rows, "units", "code", "unit")),
    ]
    measured = Measured.of(
        measures,
        subjects=subjects,
        deaths=sum(facts["deaths"] for facts in ingests),
        visits=book["visits"]["kept"] if "visits" in book else day_visits,
        day_visits=day_visits,
        ledger=book,
        rows=count_rows_once(book, ingests),
    )
    return with_counts(measured, codes=totals(checked_rows, "codes", "code"))
