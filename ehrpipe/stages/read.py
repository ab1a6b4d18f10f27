"""read: each table of the delivery, typed and streamed into partitions of subjects."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from ehrpipe.config.mapping import CROSSWALK, Events
from ehrpipe.engine.executor import Executor
from ehrpipe.engine.stage import Digested, Job, stage
from ehrpipe.errors import DataError, UsageError
from ehrpipe.progress import progress
from ehrpipe.sources.binding import Binding, BoundFile, BoundTable, Problem
from ehrpipe.sources.buckets import part_name, read_bucket, read_ids, stored_part, write_buckets
from ehrpipe.sources.cells.code_templates import read_list
from ehrpipe.sources.cells.times import TIME
from ehrpipe.sources.reading import ReadFacts, read_rows
from ehrpipe.sources.reasons import Reason, first_reason
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.threads import one_ahead

if TYPE_CHECKING:
    from ehrpipe.engine.plan import Plan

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
    blocks: Iterable[pl.DataFrame], visits: Entry[Any]
) -> Iterator[pl.DataFrame]:
    links = pl.concat(read_ids(visits, "visit_id", "subject_id")).drop_nulls().unique()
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


@stage(version=7)
def read(
    folder: Path,
    input_files: Digested[tuple[BoundFile, ...]],
    mapping: BoundTable,
    partitions: int,
    visits: Entry[Any] | None,
) -> ReadFacts:
    bound, crosswalk = replace(mapping, files=input_files.value), None
    if bound.crosswalk:
        crosswalk = read_list(bound.crosswalk, ["from", "to"], "a crosswalk")
        crosswalk.write_parquet(folder / CROSSWALK)  # a frozen model takes it from here
    table = bound.table
    fields = _UNMAPPED_FIELDS if isinstance(table, Events) else ()
    unmapped = [name for name in fields if not getattr(table, name.removesuffix("_is_date"))]
    if isinstance(table, Events) and table.value and not table.unit:
        unmapped.remove("unit")  # a cell may have one after its number

    def write(blocks: Iterator[pl.DataFrame]) -> None:
        blocks = _counted(one_ahead(rows.drop(unmapped) for rows in blocks), bound.name)
        write_buckets(
            _subjects_from_visits(blocks, visits) if visits else blocks, partitions, folder
        )

    try:
        return read_rows(bound, write, crosswalk)
    finally:
        # Also after an error: a file that is still being copied looks truncated.
        for file in (*bound.files, *filter(None, [bound.crosswalk])):
            file.ensure_unchanged()


@dataclass(frozen=True)
class Reading:
    """The tables that could be read. Each of the others is among the binding's problems."""

    binding: Binding
    entries: dict[str, Entry[ReadFacts]]
    can_be_built: bool  # there are subjects and visits, and only event tables have problems

    @property
    def file_names(self) -> dict[str, list[str]]:
        return {name: entry.facts.files for name, entry in self.entries.items()}

    @property
    def dictionaries(self) -> list[BoundTable]:
        tables = (self.binding.tables[name] for name in self.entries)
        return [replace(table, files=()) for table in tables if table.dictionary]

    def partition(self, index: int) -> dict[str, Entry[None]]:
        return {name: entry.only(part_name(index)) for name, entry in self.entries.items()}


def _mapping_of(bound: BoundTable) -> BoundTable:
    """Without what `read` does not use: a new dictionary must not read the table again."""
    table = bound.table
    if isinstance(table, Events):
        table = replace(table, descriptions=None)
    return replace(bound, table=table, files=(), dictionary=())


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
    has_rows = all(entries[n].facts.rows for n in ("subjects", "visits") if n in entries)
    return Reading(
        binding,
        {name: entries[name] for name in binding.tables if name in entries},
        has_rows and all(problem.table in source.events for problem in binding.problems),
    )
