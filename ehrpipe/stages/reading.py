"""The stages that open the delivery: tables to partitions, and the codes' descriptions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.config.convert import to_tree
from ehrpipe.config.mapping import Events, Source
from ehrpipe.sources.binding import BoundFile, BoundTable
from ehrpipe.sources.buckets import part_name, read_bucket, write_buckets
from ehrpipe.sources.codes import code_from, first_text, read_list
from ehrpipe.sources.connectors.parts import MALFORMED
from ehrpipe.sources.reasons import Reason, first_reason
from ehrpipe.sources.row_groups import RowGroups
from ehrpipe.sources.rows import RowReader
from ehrpipe.sources.times import TIME
from ehrpipe.stages.frames import frames_digest, read_frame, write_frame
from ehrpipe.store.entries import Entry, Facts, Job

VERSION = 2
CROSSWALK = "crosswalk.parquet"

# What an event holds in a field that its block does not map. These are not stored.
_UNMAPPED_FIELDS = {
    "time": pl.lit(None, TIME),
    "time_is_date": pl.lit(True),
    "value": pl.lit(None, pl.Float32),
    "unit": pl.lit(None, pl.String),
}


class FileDigests(dict[Path, str]):
    """Each file of a delivery is hashed once, and always: a date of change proves nothing."""

    def of(self, files: Sequence[BoundFile]) -> list[tuple[str, str]]:
        return [(bound.name, bound.fingerprint) for bound in files]


def scan_ids(entry: Entry, *columns: str) -> pl.LazyFrame:
    """Of all partitions. An ID comes once for each stretch of rows that has it."""
    names = [name for name in entry.files if name.startswith("part-")]
    return pl.scan_ipc([entry.folder / name for name in names], glob=False).select(columns)


def load_part(entry: Entry, partition: int) -> RowGroups:
    groups = read_bucket(entry.folder / part_name(partition))
    if "code" not in groups.own:
        return groups
    absent = (
        value.alias(name) for name, value in _UNMAPPED_FIELDS.items() if name not in groups.own
    )
    return replace(groups, own=groups.own.with_columns(absent))


def _subjects_from_visits(blocks: Iterable[pl.DataFrame], visits: Entry) -> Iterator[pl.DataFrame]:
    links = scan_ids(visits, "visit_id", "subject_id").drop_nulls().unique().collect()
    links = links.filter(pl.col("visit_id").is_unique())
    for rows in blocks:
        linked = rows.drop("subject_id").join(links, "visit_id", "left", maintain_order="left")
        unknown = Reason.UNKNOWN_VISIT.where(pl.col("subject_id").is_null())
        yield linked.with_columns(first_reason("reason", unknown))


def read_table(
    bound: BoundTable, source: Source, partitions: int, visits: Entry | None, folder: Path
) -> Facts:
    crosswalk = None
    if bound.crosswalk:
        crosswalk = read_list(bound.crosswalk, ["from", "to"], "a crosswalk")
        crosswalk.write_parquet(folder / CROSSWALK)  # frozen here for `predict`
    reader = RowReader(bound, source.missing_values, source.decimal, crosswalk)
    table = bound.table
    fields = _UNMAPPED_FIELDS if isinstance(table, Events) else ()
    unmapped = [name for name in fields if not getattr(table, name.removesuffix("_is_date"))]
    blocks = (rows.drop(unmapped) for rows in reader.blocks())
    try:
        write_buckets(
            _subjects_from_visits(blocks, visits) if visits else blocks, partitions, folder
        )
    finally:
        # Also after an error: a file that is still being copied looks truncated.
        for file in (*bound.files, *filter(None, [bound.crosswalk])):
            file.ensure_unchanged()
    return {
        "rows": reader.counts.pop("rows", 0),
        "counts": dict(reader.counts),
        "files": [file.file.name for file in bound.files],
        "day_orders": sorted(set(reader.day_orders.values())),
    }


def read_job(
    bound: BoundTable, source: Source, partitions: int, digests: FileDigests, visits: Entry | None
) -> Job:
    table = bound.table
    if isinstance(table, Events):
        table = replace(table, descriptions=None)
    inputs = {
        "stage version": VERSION,
        "input files": digests.of([*bound.files, *filter(None, [bound.crosswalk])]),
        "mapping": [to_tree(table), bound.follow_up_column, source.missing_values, source.decimal],
        "partitions": partitions,
        "visits": visits and visits.digest(),
    }
    return Job("read", bound.name, inputs, partial(read_table, bound, source, partitions, visits))


def _descriptions(bound: BoundTable, missing: Sequence[str], codes: pl.Series) -> Iterator[Any]:
    block = bound.table
    assert isinstance(block, Events) and block.descriptions
    # A rolled-up code takes the description of the code that is spelled like it, not of a child.
    spec = block.descriptions
    block = replace(block, prefix_length=None)
    for file in bound.dictionary:
        for cells in file.cells(missing):
            found = cells.filter(~pl.col(MALFORMED)).select(
                code=code_from(cells.schema, spec.code, block),
                description=first_text(cells.schema, spec.text),
            )
            yield found.drop_nulls().filter(pl.col("code").is_in(codes.implode())).unique()
        file.ensure_unchanged()


def describe(tables: Sequence[BoundTable], source: Source, profile: Entry, folder: Path) -> Facts:
    codes = read_frame(profile, "codes")["code"]
    found = [rows for t in tables for rows in _descriptions(t, source.missing_values, codes)]
    none = pl.DataFrame(schema={"code": pl.String, "description": pl.String})
    described = pl.concat([none, *found]).group_by("code").min().sort("code")
    write_frame(described, folder, "descriptions")
    return {"described": len(described), "codes": len(codes)}


def describe_job(
    tables: Sequence[BoundTable], source: Source, digests: FileDigests, profile: Entry
) -> Job:
    tables = [table for table in tables if table.dictionary]
    inputs = {
        "stage version": VERSION,
        "input files": [digests.of(table.dictionary) for table in tables],
        "mapping": [to_tree(table.table) for table in tables],
        "codes": frames_digest(profile, "codes"),
    }
    return Job("describe", "", inputs, partial(describe, tables, source, profile))
