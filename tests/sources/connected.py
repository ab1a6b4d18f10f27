"""Shared by the tests of connectors: reading one table, and filling databases."""

import sqlite3
from contextlib import closing

import duckdb
import polars as pl
import psycopg

from ehrpipe.config.layers import combine, preset_layer, task_layer
from ehrpipe.sources.databases.query import query_part
from ehrpipe.sources.databases.snapshot import Snapshot, extract
from ehrpipe.sources.files.table_names import match_files
from ehrpipe.sources.listing import list_parts
from ehrpipe.sources.parts import column_key

FHIR = combine([preset_layer("fhir"), task_layer("mortality")]).source


def cells_of(part):
    header = part.header()
    keys = [column_key(name) for name in header.names]
    blocks = [block.select(keys) for block in part.cells(header, keys, ())]
    return pl.concat(blocks) if blocks else pl.DataFrame(schema=keys)


def table(data, name):
    (part,) = match_files(list_parts(data), name, "test")
    return part


def query(data, select):
    return cells_of(query_part("the query for labs", select, list_parts(data), FHIR))


def fingerprint(part, folder):
    with Snapshot(folder) as snapshot:
        return extract(part, part.columns, snapshot).digest


def sql(url, script):
    """In PostgreSQL."""
    with psycopg.connect(url, autocommit=True) as connection:
        result = connection.execute(script)
        return result.fetchall() if result.description else None


def execute(path, script):
    """In a SQLite or a DuckDB file, by its ending."""
    if path.suffix == ".duckdb":
        with duckdb.connect(path) as connection:
            connection.execute(script)
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
    return path
