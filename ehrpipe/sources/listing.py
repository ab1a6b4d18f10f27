"""Where tables come from. A connector lists a delivery's parts, as `parts.py` defines them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ehrpipe.config.mapping import Source
from ehrpipe.errors import UsageError
from ehrpipe.locations import Data, is_broken_url, is_url, shown, split_url
from ehrpipe.sources.databases import duck, postgres, sqlite
from ehrpipe.sources.databases.snapshot import list_frames
from ehrpipe.sources.databases.sql import Database
from ehrpipe.sources.files import object_stores, sas, workbooks
from ehrpipe.sources.files.folders import SourceFile, list_files, loose_file
from ehrpipe.sources.parts import Part


def list_parts(data: Data, timeout_minutes: float = Source.timeout_minutes) -> Sequence[Part]:
    """Everything that `DATA` holds, by the connector for its kind."""
    if isinstance(data, dict):
        return list_frames(data)
    if is_url(data):
        if object_stores.is_store(url := str(data)):
            return list(_by_format(object_stores.list_objects(object_stores.open_store(url))))
        return _tables(_database_at(url), timeout_minutes)
    path = Path(data)
    if is_broken_url(path):
        raise UsageError(
            "DATA is neither a path nor a URL. Write a URL as scheme://user@host/name, and in "
            "Python give it as a str."
        )
    if database := _database_file(path):
        return _tables(database, timeout_minutes)
    is_workbook = path.is_file() and path.suffix.lower() == ".xlsx"
    return list(_by_format([loose_file(path)] if is_workbook else list_files(path)))


def _database_at(url: str) -> Database:
    scheme = split_url(url)[0]
    if scheme in postgres.SCHEMES:
        return Database(postgres.connect, url)
    if scheme.partition("+")[0] not in ("sqlite", "duckdb"):
        from ehrpipe.sources.databases import alchemy  # SQLAlchemy is slow to import

        return Database(alchemy.connect, url)
    if database := _database_file(sqlite.path_in(url)):
        return database
    raise UsageError(f"{shown(url)}: there is no such database file. Check the path.")


def _database_file(path: Path) -> Database | None:
    """Known by its first bytes, since .db is the ending of both kinds."""
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        start = stream.read(16)
    if start == b"SQLite format 3\0":
        return Database(sqlite.connect, str(path))
    return Database(duck.connect, str(path)) if start[8:12] == b"DUCK" else None


def _tables(database: Database, timeout_minutes: float) -> Sequence[Part]:
    if tables := database.tables(timeout_minutes):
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
