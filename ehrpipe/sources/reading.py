"""Reads a table: its files become typed rows, in partitions of subjects, under one dialect."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from ehrpipe.config.mapping import CROSSWALK, Events, Source
from ehrpipe.engine.executor import Executor
from ehrpipe.engine.stage import Digested, Job, stage
from ehrpipe.errors import DataError, UsageError
from ehrpipe.progress import progress
from ehrpipe.schemas.reasons import Reason, first_reason
from ehrpipe.sources.binding import Binding, BoundFile, BoundTable, Problem
from ehrpipe.sources.buckets import part_name, read_bucket, read_ids, stored_part, write_buckets
from ehrpipe.sources.cells.dialect import Dialect, Survey, Tally
from ehrpipe.sources.cells.row_reader import FILE, RowReader
from ehrpipe.sources.cells.time_fields import refuse_short_years
from ehrpipe.sources.cells.times import TIME
from ehrpipe.sources.code_lists import read_list
from ehrpipe.sources.files.csv_rows import read_together
from ehrpipe.sources.files.decoding import check_encoding
from ehrpipe.sources.files.folders import SourceFile
from ehrpipe.sources.parts import LINE, MALFORMED, ROWS_PER_BLOCK, gathered
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.stage_frames import Frames, InMemory
from ehrpipe.threads import one_ahead

if TYPE_CHECKING:
    from ehrpipe.engine.plan import Plan

Files = dict[int, BoundFile]  # by their number in the table

_SMALL_FILE_BYTES = 2**18
_FILES_TOGETHER = 32  # one faulty line has them all parsed again


@dataclass(frozen=True)
class ReadFacts:
    rows: int
    counts: dict[str, int]  # what the checks of this table need
    files: list[str]
    dialects: dict[str, Dialect]  # by column; a model stores them


def _crosswalk(bound: BoundTable) -> pl.DataFrame | None:
    return read_list(bound.crosswalk, ["from", "to"], "a crosswalk") if bound.crosswalk else None


def read_rows(bound: BoundTable, write: Callable[[Iterator[pl.DataFrame]], object]) -> ReadFacts:
    """Hands the blocks to `write`. A second call must replace what the first wrote."""
    survey = Survey(bound.dialects, bound.is_one_subject, closed=bound.is_settled)
    crosswalk = _crosswalk(bound)

    def one_pass() -> Tally:
        reader = RowReader(bound, Tally(survey), crosswalk)
        write(_blocks(reader))
        return reader.tally

    tally = one_pass()
    refuse_short_years(tally, bound.column_place)
    dialects = survey.settle(bound.column_place)
    if survey.changed_its_answer:
        tally = one_pass()
    counts = tally.counts
    # A word among a code's numbers is kept as a category, but is more likely a failed test.
    counts["unreadable_values"] += sum(
        words for code, words in tally.words.items() if words < tally.numbers[code]
    )
    names = [file.name for file in bound.files]
    return ReadFacts(counts.pop("rows", 0), dict(sorted(counts.items())), names, dialects)


def surveyed(bound: BoundTable) -> Survey:
    """The votes of all its cells. No row is kept."""
    survey = Survey(bound.dialects)
    deque(_blocks(RowReader(bound, Tally(survey), None)), maxlen=0)
    return survey


def _blocks(reader: RowReader) -> Iterator[pl.DataFrame]:
    """At least one, so that an empty table still has its columns."""
    is_empty = True
    # Typing a block costs much the same however few rows it has.
    blocks = gathered(_cells(reader.bound, reader.tally.survey), ROWS_PER_BLOCK // 2)
    for cells in blocks if reader.bound.is_one_subject else one_ahead(blocks):
        is_empty = False
        reader.tally.counts["rows"] += len(cells)
        yield reader.rows(cells)
    if is_empty:
        own = {LINE: pl.UInt32, MALFORMED: pl.Boolean, FILE: pl.UInt32}
        keys = reader.bound.files[0].keys
        yield reader.rows(pl.DataFrame(schema=dict.fromkeys(keys, pl.String) | own))


def _cells(bound: BoundTable, survey: Survey) -> Iterator[pl.DataFrame]:
    missing = bound.missing_values
    for files in _runs_of_small_files(dict(enumerate(bound.files))):
        yield from _as_one(files, missing, survey) or _one_by_one(files, missing, survey)


def _runs_of_small_files(files: Files) -> Iterator[Files]:
    """Neighbouring small text files with the same header. Any other part comes alone."""

    def layout(number: int) -> object:
        file, header = files[number].file, files[number].header
        is_text = isinstance(file, SourceFile) and header.delimiter and not header.from_folders
        return replace(header, rows=0) if is_text and file.size <= _SMALL_FILE_BYTES else number

    for _, alike in groupby(files, layout):
        numbers = list(alike)
        for start in range(0, len(numbers), _FILES_TOGETHER):
            yield {number: files[number] for number in numbers[start : start + _FILES_TOGETHER]}


def _as_one(files: Files, missing: Sequence[str], survey: Survey) -> list[pl.DataFrame]:
    """Nothing, where they cannot be parsed together."""
    first, *others = files.values()
    packed = [bound.file for bound in files.values() if isinstance(bound.file, SourceFile)]
    if not (others and (found := read_together(packed, first.header, first.keys, missing))):
        return []
    cells, counts = found
    for file, end, count in zip(files.values(), accumulate(counts), counts, strict=True):
        _note_encoding(cells.slice(end - count, count), file, survey)
    return [cells.with_columns(pl.Series(FILE, np.repeat(list(files), counts), pl.UInt32))]


def _one_by_one(files: Files, missing: Sequence[str], survey: Survey) -> Iterator[pl.DataFrame]:
    for number, file in files.items():
        for cells in file.cells(missing):
            _note_encoding(cells, file, survey)
            yield cells.with_columns(pl.lit(number, pl.UInt32).alias(FILE))


def _note_encoding(cells: pl.DataFrame, file: BoundFile, survey: Survey) -> None:
    for key in check_encoding(cells, file.file, file.header):
        survey.ask(key, "encoding", {"cp1252": 1})


# What an event holds in a field that its block does not map. These are not stored.
_UNMAPPED_FIELDS = {
    "time": pl.lit(None, TIME),
    "time_is_date": pl.lit(True),
    "unit": pl.lit(None, pl.String),
}


def load_part(entry: Entry[Any], partition: int) -> RowGroups:
    groups = read_bucket(entry.file(stored_part(entry, partition)))
    if "code" not in groups.own:
        return groups
    absent = (
        value.alias(name) for name, value in _UNMAPPED_FIELDS.items() if name not in groups.own
    )
    return replace(groups, own=groups.own.with_columns(absent))


def _subjects_from_visits(
    blocks: Iterable[pl.DataFrame], visit_ids: Iterable[pl.DataFrame]
) -> Iterator[pl.DataFrame]:
    links = pl.concat(visit_ids).drop_nulls().unique()
    links = links.filter(pl.col("visit_id").is_unique())
    for rows in blocks:
        linked = rows.drop("subject_id").join(links, "visit_id", "left", maintain_order="left")
        unknown = Reason.UNKNOWN_VISIT.where(pl.col("subject_id").is_null())
        yield linked.with_columns(first_reason("reason", unknown))


def _counted(blocks: Iterable[pl.DataFrame], table: str) -> Iterator[pl.DataFrame]:
    with progress(f"read/{table}", "rows") as advance:
        for rows in blocks:
            advance(len(rows))
            yield rows


def read_in_memory(bound: BoundTable, visits: InMemory[ReadFacts] | None) -> InMemory[ReadFacts]:
    """The whole table as the frame `rows`."""
    frames = {}

    def keep(blocks: Iterator[pl.DataFrame]) -> None:
        if visits and isinstance(bound.table, Events) and bound.table.subject_from_visit:
            ids = visits.frames["rows"].select("visit_id", "subject_id")
            blocks = _subjects_from_visits(blocks, [ids])
        frames["rows"] = pl.concat(blocks, rechunk=True)

    return InMemory(frames, read_rows(bound, keep))


def can_be_built(source: Source, binding: Binding, reads: Mapping[str, Frames[ReadFacts]]) -> bool:
    """There are subjects and visits, and only event tables have problems."""
    is_one_subject = any(table.is_one_subject for table in binding.tables.values())
    needed = ("subjects",) if is_one_subject else ("subjects", "visits")  # one may have no visit
    has_rows = all(reads[name].facts.rows for name in needed if name in reads)
    return has_rows and all(problem.table in source.events for problem in binding.problems)


@stage(version=8)
def read(
    folder: Path,
    input_files: Digested[tuple[BoundFile, ...]],
    mapping: BoundTable,
    partitions: int,
    visits: Entry[Any] | None,
) -> ReadFacts:
    bound = replace(mapping, files=input_files.value)
    if (crosswalk := _crosswalk(bound)) is not None:
        crosswalk.write_parquet(folder / CROSSWALK)  # a frozen model takes it from here
    table = bound.table
    fields = _UNMAPPED_FIELDS if isinstance(table, Events) else ()
    unmapped = [name for name in fields if not getattr(table, name.removesuffix("_is_date"))]
    if isinstance(table, Events) and table.value and not table.unit:
        unmapped.remove("unit")  # a cell may have one after its number

    def write(blocks: Iterator[pl.DataFrame]) -> None:
        blocks = _counted(one_ahead(rows.drop(unmapped) for rows in blocks), bound.name)
        if visits:
            blocks = _subjects_from_visits(blocks, read_ids(visits, "visit_id", "subject_id"))
        write_buckets(blocks, partitions, folder)

    try:
        return read_rows(bound, write)
    finally:
        # Also after an error: a file that is still being copied looks truncated.
        for file in (*bound.files, *filter(None, [bound.crosswalk])):
            file.ensure_unchanged()


@dataclass(frozen=True)
class Reading:
    """The tables that could be read. Each of the others is among the binding's problems."""

    binding: Binding
    entries: dict[str, Entry[ReadFacts]]
    can_be_built: bool

    @property
    def file_names(self) -> dict[str, list[str]]:
        return {name: entry.facts.files for name, entry in self.entries.items()}

    @property
    def dictionaries(self) -> list[BoundTable]:
        tables = (self.binding.tables[name] for name in self.entries)
        return [replace(table, files=(), hierarchy=()) for table in tables if table.dictionary]

    def partition(self, index: int) -> dict[str, Entry[None]]:
        return {name: entry.only(part_name(index)) for name, entry in self.entries.items()}


def _mapping_of(bound: BoundTable) -> BoundTable:
    """Without what `read` does not use: a new dictionary must not read the table again."""
    table = bound.table
    if isinstance(table, Events):
        table = replace(table, descriptions=None, ancestors=None)
    return replace(bound, table=table, files=(), dictionary=(), hierarchy=(), needs_hierarchy=False)


def _job(table: BoundTable, partitions: int, visits: Entry[Any] | None) -> Job[ReadFacts]:
    contents = [[file.name, file.fingerprint, vars(file.header), file.keys] for file in table.files]
    files = Digested(digest_of(contents), table.files)
    return read(files, _mapping_of(table), partitions, visits).of(table.name)


def read_tables(run: Executor, plan: "Plan") -> Reading:
    """Largest first. Tables that know their subjects only by their visits come after the rest."""
    source, entries = plan.config.source, dict[str, Entry[ReadFacts]]()
    binding = replace(plan.binding, problems=list(plan.binding.problems))
    tables = sorted(binding.tables.values(), key=lambda t: -sum(f.file.size for f in t.files))
    linked = [t for t in tables if isinstance(t.table, Events) and t.table.subject_from_visit]
    for wave in ([table for table in tables if table not in linked], linked):
        visits = entries.get("visits")
        if wave is linked and visits is None:
            break
        jobs = [_job(table, plan.partitions, visits) for table in wave]
        for job, result in zip(jobs, run.attempt(jobs), strict=True):
            if isinstance(result, Entry):
                entries[job.part] = result
            elif isinstance(result, DataError | UsageError):
                binding.problems.append(Problem("file_readable", job.part, result))
            else:
                raise result
    for name in entries:
        for file in binding.tables[name].files:
            file.ensure_unchanged()  # the tables must all be of one delivery
    return Reading(
        binding,
        {name: entries[name] for name in binding.tables if name in entries},
        can_be_built(source, binding, entries),
    )
