"""Scores as an object in S3, where an upload replaces the old object only once it is complete."""

import io
from dataclasses import replace
from pathlib import PurePosixPath
from urllib.parse import unquote

import polars as pl

from ehrpipe.destinations.files import ENDINGS, write_as
from ehrpipe.errors import UsageError
from ehrpipe.locations import shown, split_url
from ehrpipe.sources.files.object_stores import Store, open_store

_MARK = {"written-by": "ehrpipe"}  # in the object's metadata, which another upload does not keep
_TYPES = {".csv": "text/csv", ".parquet": "application/vnd.apache.parquet"}


def _ending(store: Store) -> str:
    return PurePosixPath(store.root.partition("/")[2]).suffix.lower()


def check_object(url: str) -> Store:
    place = shown(url)
    if split_url(url)[0] not in ("s3", "s3a"):
        raise UsageError(
            f"{place}: scores cannot be written to this kind of store. Give a file's path, a "
            "database, or s3:// with the store's endpoint_url."
        )
    store = open_store(url)
    store = replace(store, root=unquote(store.root))
    if _ending(store) not in ENDINGS:
        raise UsageError(f"{place}: name an object that ends in .parquet or .csv.")
    bucket, _, key = store.root.partition("/")
    with store.translated(place):
        try:
            store.filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        except FileNotFoundError:
            raise UsageError(f"{place}: there is no such bucket. Create it first.") from None
        try:
            found = store.filesystem.call_s3("head_object", Bucket=bucket, Key=key)["Metadata"]
        except FileNotFoundError:
            return store
    if not _MARK.items() <= {name.lower(): text for name, text in found.items()}.items():
        raise UsageError(
            f"{place}: ehrpipe did not write this object, and will not replace it. "
            "Choose another name, or remove the object."
        )
    return store


def write_object(url: str, rows: pl.DataFrame, model: str) -> None:
    store, content = check_object(url), io.BytesIO()
    write_as(_ending(store), rows, content, model)
    with store.translated(shown(url)):
        store.filesystem.pipe_file(
            store.root, content.getvalue(), Metadata=_MARK, ContentType=_TYPES[_ending(store)]
        )
