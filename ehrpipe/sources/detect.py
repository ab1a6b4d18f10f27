"""Which preset a folder's layout belongs to."""

import re
from collections.abc import Sequence

from ehrpipe.config.layers import PRESETS, combine, preset_layer, task_layer
from ehrpipe.config.mapping import Source
from ehrpipe.errors import DataError, UsageError
from ehrpipe.sources.databases.fhir import may_be_fhir
from ehrpipe.sources.databases.query import query_part
from ehrpipe.sources.fields import needs, with_defaults
from ehrpipe.sources.files.table_names import match_files
from ehrpipe.sources.parts import Part, column_key, is_row_of_data


def _may_name_one(query: str, files: Sequence[Part]) -> bool:
    """Spares most deliveries the start of DuckDB. A FHIR file goes by its contents."""
    words = set(re.findall(r"\b(?:from|join)\s+\W?(\w+)", query.lower()))
    return any(
        may_be_fhir(file.name) or not words.isdisjoint(re.findall(r"\w+", file.name.lower()))
        for file in files
    )


def _fit(preset: str, source: Source, files: Sequence[Part]) -> tuple[int, int]:
    """How many of its subject and visit tables have all their columns, and how many columns."""
    whole = columns_found = 0
    for table in filter(None, (source.subjects, source.visits)):
        wanted = [
            {column_key(name) for name in columns}
            for _, columns in needs(with_defaults(table, source), None)
            if columns and not columns[0].endswith("?")
        ]
        try:
            if table.query and not _may_name_one(table.query, files):
                continue
            if table.query:
                found = [query_part(preset, table.query, files, source, set().union(*wanted))]
            else:
                found = match_files(files, table.file[0], preset, strict=False)
            names = found[0].header(set().union(*wanted)).names if found else ()
        except (UsageError, DataError):
            continue  # binding reports an unreadable file in its place
        present = [bool(keys & set(map(column_key, names))) for keys in wanted]
        whole += all(present)
        columns_found += sum(present)
    return whole, columns_found


def detect_preset(files: Sequence[Part]) -> str | None:
    """The one that fits best, even with a table missing, so that the error can name that table."""
    sources = {p: combine([preset_layer(p), task_layer("mortality")]).source for p in PRESETS}
    fits = sorted(((_fit(p, source, files), p) for p, source in sources.items()), reverse=True)
    (best, preset), (second, _) = fits[:2]
    if not best[1]:
        for source in sources.values():
            _refuse_tables_without_headers(source, files)
    return preset if best[0] and best > second else None


def _refuse_tables_without_headers(source: Source, files: Sequence[Part]) -> None:
    """OMOP is often delivered so. Its files' names then fit a preset, and their columns none."""
    names = [name for t in (source.subjects, source.visits) if t for name in t.file[:1]]
    found = [file for name in names for file in match_files(files, name, "", strict=False)[:1]]
    try:
        headers = [file.header() for file in found] if len(found) == 2 else []
    except (UsageError, DataError):
        return
    if headers and all(header.delimiter and is_row_of_data(header.names) for header in headers):
        raise UsageError(
            f"{' and '.join(file.name for file in found)} have no header line. "
            "Export the tables with the names of their columns."
        )
