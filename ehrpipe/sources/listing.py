"""Where tables come from. A connector lists a delivery's parts, as `parts.py` defines them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from ehrpipe.errors import UsageError
from ehrpipe.locations import Data, is_broken_url, is_url, shown, split_url
from ehrpipe.sources.databases import alchemy, duck, postgres, sqlite
from ehrpipe.sources.databases.dataframes import list_frames
from ehrpipe.sources.databases.sql import Database
from ehrpipe.sources.files import object_stores, sas, workbooks
from ehrpipe.sources.files.folders import SourceFile, list_files, loose_file
from ehrpipe.sources.parts import Part


def list_parts(data: Data) -> Sequence[Part]:
    """Everything that `DATA` holds, by the connector for its kind."""
    if isinstance(data, dict):
        return list_frames(data)
    if is_url(data):
        return _at_url(str(data))
    path = Path(data)
    if is_broken_url(path):
        raise UsageError(
            "DATA is neither a path nor a URL. Write a URL as scheme://user@host/name, and in "
            "Python give it as a str."
        )
    if database := _database_file(path):
        return _tables(database)
    is_workbook = path.is_file() and path.suffix.lower() == ".xlsx"
    return list(_by_format([loose_file(path)] if is_workbook else list_files(path)))


def _at_url(url: str) -> Sequence[Part]:
    scheme = split_url(url)[0]
    if scheme.partition("+")[0] in ("sqlite", "duckdb"):
        # As in SQLAlchemy, three slashes start a relative path and four an absolute one.
        path = Path(unquote(url.partition(":///")[2].partition("?")[0]))
        if database := _database_file(path):
            return _tables(database)
        raise UsageError(f"{shown(url)}: there is no such database file. Check the path.")
    if scheme in ("postgresql", "postgres"):
        return _tables(Database(postgres.connect, url))
    if object_stores.is_store(url):
        return list(_by_format(object_stores.list_objects(object_stores.open_store(url))))
    return _tables(Database(alchemy.connect, url))


def _database_file(path: Path) -> Database | None:
    """Known by its first bytes, since .db is the ending of both kinds."""
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        start = stream.read(16)
    if start == b"SQLite format 3\0":
        return Database(sqlite.connect, str(path))
    return Database(duck.connect, str(path)) if start[8:12] == b"DUCK" else None


def _tables(database: Database) -> Sequence[Part]:
    if tables := database.tables():
        return tables
    raise UsageError(
        f"{shown(database.address)}: holds no table that this user may read. "
        "Check the database, the schema and the user's grants."
    )


def _by_format(files: Iterable[SourceFile]) -> Iterator[Part]:
    for file in files:
        if file.refusal or not file.size:
            yield file
        elif file.name.strip().lower().endswith(".xlsx"):
            yield from workbooks.sheets(file)
        elif sas.is_sas(file.name):
            yield from sas.data_sets(file)
        else:
            yield file
