"""A mapping's `query:` as a part: where it runs, and which tables it reads."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain

from ehrpipe.config.convert import suggestion
from ehrpipe.config.layers import PRESETS, preset_layer
from ehrpipe.config.mapping import Source
from ehrpipe.errors import UsageError
from ehrpipe.sources.cells.filters import spellings
from ehrpipe.sources.databases import fhir, sql
from ehrpipe.sources.databases.query import Input, Query, TableName, named_tables, visible_keys
from ehrpipe.sources.databases.sql import Relation
from ehrpipe.sources.files.workbooks import without_notes
from ehrpipe.sources.names import match_files, may_hold_rows, table_key
from ehrpipe.sources.parts import Part, column_key, empty_table


class TableMissingError(UsageError):
    """A query names a table that the data lacks."""


def query_part(
    name: str, select: str, parts: Sequence[Part], source: Source, mapped: Collection[str] = ()
) -> Part:
    """`name` is what the ledger and errors call it. `mapped` are the columns asked of it."""
    # A preset is written for DuckDB, and must work unchanged on tables in any database.
    if parts and isinstance(parts[0], Relation) and select not in _queries_of_presets():
        return parts[0].database.query(name, select)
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
        names = {table_key(part.name).rpartition("/")[2] for part in files}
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
    return Input(part, header, keys, tuple(spellings(source.missing_values)), stamp)


@cache
def _queries_of_presets() -> set[str]:
    found = set()
    sections = [preset_layer(name).tree for name in PRESETS]
    while sections:
        section = sections.pop()
        found.add(section.get("query", ""))
        sections += [value for value in section.values() if isinstance(value, dict)]
    return found
