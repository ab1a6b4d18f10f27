"""A query on files or frames. It runs in DuckDB, where each table is a view of text columns.

DuckDB never opens the data. The tables are read as any others are, and it sees copies of them.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.config.convert import suggestion
from ehrpipe.config.layers import PRESETS, preset_layer
from ehrpipe.config.mapping import Source
from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.cells.filters import spellings
from ehrpipe.sources.databases import duck, fhir, sql
from ehrpipe.sources.databases.snapshot import LivePart, Snapshot, cells_within
from ehrpipe.sources.databases.sql import Relation
from ehrpipe.sources.fields import SODIUM, empty_cells, sodium_columns
from ehrpipe.sources.files.compression import PackedFile
from ehrpipe.sources.files.decoding import check_encoding
from ehrpipe.sources.files.object_stores import local
from ehrpipe.sources.files.table_names import base_name, match_files, may_hold_rows
from ehrpipe.sources.files.workbooks import without_notes
from ehrpipe.sources.parts import (
    LINE,
    MALFORMED,
    Header,
    Part,
    changed_during_read,
    column_key,
    empty_table,
)

TableName = tuple[str, str]  # the schema, which may be empty, and the table


@dataclass(frozen=True)
class Copy:
    path: Path
    assumed_encoding: frozenset[str]  # the columns that were read as Windows-1252


@dataclass(frozen=True)
class Input:
    """A part that a query reads, and the columns of it that the query can see."""

    part: Part
    header: Header
    keys: tuple[str, ...]
    missing_values: tuple[str, ...]
    stamp: str
    with_sodium: frozenset[str]  # the keys in which `NA` may be a code, and so is not empty

    def empty_view(self) -> str:
        names = self.header.names_of(self.keys)
        return f"SELECT {', '.join(f'NULL::TEXT AS {sql.quoted(n)}' for n in names)} WHERE false"

    def copy(self, snapshot: Snapshot) -> Copy:
        return snapshot.once(self, partial(self._copy, snapshot))

    def _copy(self, snapshot: Snapshot) -> Copy:
        path, names = snapshot.new_path(), self.header.names_of(self.keys)
        part = local(self.part, snapshot)
        missing = [text for text in self.missing_values if text != SODIUM or not self.with_sodium]
        others = [key for key in self.keys if key not in self.with_sodium and self.with_sodium]
        schema = pa.schema([(name, pa.large_string()) for name in names])
        assumed: set[str] = set()
        with pq.ParquetWriter(path, schema) as writer:
            for block in cells_within(snapshot, part, self.header, self.keys, missing):
                if block[MALFORMED].any():
                    raise DataError(
                        f"{part.name}, line {block.filter(MALFORMED)[LINE][0]}: the row has too "
                        "few or too many cells, and a query would lose it uncounted. Correct it."
                    )
                assumed.update(check_encoding(block, part, self.header))
                texts = pl.DataFrame([_as_text(block[key]) for key in self.keys]).with_columns(
                    pl.col(others).replace(SODIUM, None)
                )
                writer.write_table(texts.to_arrow().rename_columns(names).cast(schema))
        if self.part.stamp() != self.stamp:
            raise changed_during_read(part.name)
        return Copy(path, frozenset(assumed))


@dataclass(frozen=True)
class Query(LivePart):
    name: str = field(compare=False)  # blocks that share a query share its extract
    columns: tuple[str, ...]
    relation: str
    views: tuple[tuple[TableName, tuple[Input, ...]], ...]
    resource_types: tuple[str, ...]  # the FHIR views that it names
    export: tuple[PackedFile, ...]  # and the files in which their resources may be
    reads: tuple[str, ...]  # the names of the parts that it is known to read

    def planned_columns(self) -> tuple[str, ...]:
        views = {name: [one.empty_view() for one in inputs] for name, inputs in self.views}
        views |= {("", kind): [fhir.EMPTY_VIEW] for kind in self.resource_types}
        return duck.planned_columns(self.name, self.relation, self._setup(views))

    def batches(self, columns: Sequence[str], snapshot: Snapshot) -> Iterator[pa.RecordBatch]:
        views: dict[TableName, list[str]] = {}
        paths = []
        for name, inputs in self.views:
            copies = [one.copy(snapshot).path for one in inputs]
            views[name] = [f"FROM {_scan(copies)}"]
            paths += copies
        for kind in self.resource_types:
            resources = self.resources(snapshot)
            views["", kind] = [
                f"SELECT file, resource::JSON AS resource FROM {_scan([resources])} "
                f"WHERE type = {sql.literal(kind)}"
            ]
            paths.append(resources)
        read = sql.Read(self.name, self.relation, tuple(columns))
        yield from duck.run(read, self._setup(views), paths, snapshot)

    def assumed_encoding(self, snapshot: Snapshot) -> frozenset[str]:
        copies = [one.copy(snapshot) for _, inputs in self.views for one in inputs]
        return frozenset(key for copy in copies for key in copy.assumed_encoding)

    def resources(self, snapshot: Snapshot) -> Path:
        return snapshot.once(self.export, partial(self._resources, snapshot))

    def _resources(self, snapshot: Snapshot) -> Path:
        stamps = {file: file.blob.stamp() for file in self.export}
        files = [local(file, snapshot) for file in self.export]
        path = fhir.write_resources(files, snapshot)
        for file, stamp in stamps.items():
            if file.blob.stamp() != stamp:
                raise changed_during_read(file.name)
        return path

    def _setup(self, views: dict[TableName, list[str]]) -> Iterator[str]:
        for (schema, table), selects in views.items():
            owner = sql.quoted(schema or "main")
            union = " UNION ALL BY NAME ".join(dict.fromkeys(selects))
            yield f"CREATE SCHEMA IF NOT EXISTS {owner}"
            yield f"CREATE OR REPLACE VIEW {owner}.{sql.quoted(table)} AS {union}"
        if self.resource_types:
            yield fhir.FUNCTIONS


def _as_text(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return cells.cast(pl.String)


def _scan(paths: Sequence[Path]) -> str:
    listed = ", ".join(map(sql.literal, paths))
    return f"read_parquet([{listed}], union_by_name = true, hive_partitioning = false)"


def visible_keys(header: Header) -> tuple[str, ...]:
    """A column with no name, or with the name of another, cannot be told apart in SQL."""
    keys = [column_key(name) for name in header.names]
    return tuple(key for key in keys if key and keys.count(key) == 1)


def named_tables(name: str, relation: str) -> tuple[list[TableName], set[str]]:
    """The tables that a query names, and the names that it defines with WITH, in lower case."""
    parse = f"(SELECT json_serialize_sql({sql.literal(f'SELECT * FROM {relation}')}) AS tree)"
    (batch,) = duck.run(sql.Read(name, parse, ("tree",)))
    tables: dict[TableName, None] = {}
    defined: set[str] = set()

    def note(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("type") == "BASE_TABLE":
            tables[node["schema_name"].lower(), node["table_name"].lower()] = None
        defined.update(entry["key"].lower() for entry in node.get("cte_map", {}).get("map", ()))
        return node

    try:
        tree = json.loads(batch[0][0].as_py(), object_hook=note)
    except RecursionError:
        raise sql.invalid_query(name, "it is nested too deeply") from None
    if tree["error"]:
        raise sql.invalid_query(name, tree["error_message"])
    return list(tables), defined


class TableMissingError(UsageError):
    """A query names a table that the data lacks."""


def query_part(
    name: str, select: str, parts: Sequence[Part], source: Source, mapped: Collection[str] = ()
) -> Part:
    """`name` is what the ledger and errors call it. `mapped` are the columns asked of it."""
    # A preset is written for DuckDB, and must work unchanged on tables in any database.
    if parts and isinstance(parts[0], Relation) and select not in _queries_of_presets():
        return parts[0].database.query(name, select, source.timeout_minutes)
    relation = sql.subquery(name, select)
    tables, defined = named_tables(name, relation)
    # The columns that it may mean. They find a header below a title, so no string is among them.
    spelled = re.findall(r"""'[^']*'|--.*|"([^"]+)"|(\w+)""", select)
    words = {column_key(word) for word in chain(mapped, *spelled) if word}
    files = [part for part in parts if not fhir.is_ndjson(part.name)]
    views: dict[TableName, tuple[Input, ...]] = {}
    others = []
    for schema, table in tables:
        named = match_files(files, f"{schema}/{table}".lstrip("/"), name)
        if found := [part for part in named if not fhir.holds_resources(part)]:
            inputs = [_input(part, words, source) for part in without_notes(found, words)]
            views[schema, table] = tuple(one for one in inputs if one.header.names)
            if not views[schema, table]:
                raise empty_table(found[0].name)
        elif table not in defined:
            others.append(table)
    export = [
        part for part in parts if others and may_hold_rows(part) and fhir.holds_resources(part)
    ]
    if others and not export:
        names = {base_name(part.name) for part in files}
        remedy = suggestion(others[0], names) or "Add it, or correct the query."
        raise TableMissingError(f'{name}: the data holds no table "{others[0]}". {remedy}')
    reads = [one.part.name for inputs in views.values() for one in inputs]
    reads += [file.name for file in export]  # which types they hold shows only in the extract
    kinds = tuple(sorted({*others, "encounter"})) if export else ()
    query = Query(name, (), relation, tuple(views.items()), kinds, tuple(export), tuple(reads))
    return replace(query, columns=query.planned_columns())


def _input(part: Part, words: set[str], source: Source) -> Input:
    stamp = part.stamp()
    # A number in the query would make a row of data that holds it look like the header.
    header = part.header({word for word in words if not word.isdigit()}, source.encoding)
    keys = visible_keys(header)
    if isinstance(part, Relation):
        keys = tuple(key for key in keys if key in words) or keys[:1]
    missing = source.missing_values
    with_results = (
        b for b in source.events.values() if b.query and empty_cells(b, missing) != missing
    )
    with_sodium = frozenset(key for b in with_results for key in sodium_columns(b) if key in keys)
    return Input(part, header, keys, tuple(spellings(missing)), stamp, with_sodium)


@cache
def _queries_of_presets() -> set[str]:
    found = set()
    sections = [preset_layer(name).tree for name in PRESETS]
    while sections:
        section = sections.pop()
        found.add(section.get("query", ""))
        sections += [value for value in section.values() if isinstance(value, dict)]
    return found
