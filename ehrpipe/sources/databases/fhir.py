"""A FHIR bulk export as views: one for each type of resource, with `file` and `resource`."""

import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeGuard

import polars as pl
import pyarrow.parquet as pq

from ehrpipe.errors import DataError
from ehrpipe.sources.databases import duck, sql
from ehrpipe.sources.databases.snapshot import Snapshot
from ehrpipe.sources.files.compression import PackedFile
from ehrpipe.sources.parts import Part

MAX_RESOURCE_CHARACTERS = 2**26  # a resource may carry a scanned document
_CHARACTERS_PER_BLOCK = 2**24
_NDJSON = re.compile(r".*\.(ndjson|jsonl)(\.[^/]*)?", re.IGNORECASE)
# Some servers write .json, or no ending at all.
_MAY_BE_NDJSON = re.compile(r"(.*/)?([^/.]*|[^/]*\.json)(\.(gz|bz2|xz|zst))?", re.IGNORECASE)
_RESOURCES = pl.Schema({"file": pl.String, "type": pl.String, "resource": pl.String})
_LINES = pl.Schema([*_RESOURCES.items(), ("id", pl.String()), ("is_deletion", pl.Boolean())])
_OPENS_RESOURCE = re.compile(r'\s*\{\s*"resourceType"')
_DELETED = re.compile(r"(?:[^?]*/)?([A-Z][A-Za-z]+)(?:/|\?_id=)([^/?&,]+)(?:/_history/[^/]*)?")
_URN = re.compile(r'(?<="reference": ")urn:[^"]*')

Json = dict[str, Any]
Line = tuple[str, str, str, str | None, bool]  # as in _LINES

EMPTY_VIEW = "SELECT '' AS file, '{}'::JSON AS resource WHERE false"

# SQL functions for queries on an export. They need the view `Encounter`.
FUNCTIONS = (Path(__file__).parent / "fhir.sql").read_text(encoding="utf-8")
_HISTORY = (Path(__file__).parent / "fhir_history.sql").read_text(encoding="utf-8")


def holds_resources(part: Part) -> TypeGuard[PackedFile]:
    """By its first line. An exporter's log holds none."""
    if not isinstance(part, PackedFile):
        return False
    if is_ndjson(part.name):
        return _starts_with_resource(part, part.blob.stamp()) is not False
    if part.size and may_be_fhir(part.name):
        with suppress(DataError):
            return _starts_with_resource(part, part.blob.stamp()) is True
    return False


@lru_cache(maxsize=2**16)  # every query asks
def _starts_with_resource(file: PackedFile, stamp: str) -> bool | None:
    """None for a file with no line."""
    for number, line in _lines(file):
        try:
            return bool(_OPENS_RESOURCE.match(line) or json.loads(line).get("resourceType"))
        except (ValueError, RecursionError, AttributeError):
            raise _not_a_resource(file, number) from None
    return None


def may_be_fhir(name: str) -> bool:
    return is_ndjson(name) or _MAY_BE_NDJSON.fullmatch(name) is not None


def is_ndjson(name: str) -> bool:
    return _NDJSON.fullmatch(name) is not None


def unread_resources(resources: Path, wanted: Collection[str]) -> Iterator[str]:
    """Each file with none of these types, and each mixed one with the types that it also holds."""
    held = pl.scan_parquet(resources, glob=False, hive_partitioning=False)
    for file, types in held.group_by("file").agg(pl.col("type").unique()).collect().rows():
        others = sorted(set(types) - set(wanted))
        if others:
            yield file if len(others) == len(types) else f"{file} ({', '.join(others)})"


def write_resources(files: Sequence[PackedFile], snapshot: Snapshot) -> Path:
    """Every resource as it now stands, by its own `resourceType`, whatever its file is called."""
    delivered, path = snapshot.new_path(), snapshot.new_path()
    with _writer(delivered, _LINES) as writer:
        for file in files:
            for block in _blocks(file):
                writer.write_table(pl.DataFrame(block, _LINES, orient="row").to_arrow())
    export = (
        "CREATE VIEW export AS SELECT *, file_row_number AS number FROM read_parquet("
        f"{sql.literal(delivered)}, file_row_number = true, hive_partitioning = false)"
    )
    setup = [export, f"CREATE VIEW Encounter AS {EMPTY_VIEW}", FUNCTIONS]
    changed = pl.Series(dtype=pl.Int64)
    with _writer(path, _RESOURCES) as writer:
        read = sql.Read("the export", f"({_HISTORY})", ("number", *_RESOURCES))
        for rows in map(pl.DataFrame, duck.run(read, setup, [delivered], snapshot)):
            changed.append(rows.drop_in_place("number"))
            writer.write_table(rows.drop_nulls().to_arrow())
        if len(changed):
            for rows in _lines_without(delivered, changed):
                writer.write_table(rows.to_arrow())
    if len(changed):
        delivered.unlink()
        return path
    return delivered.replace(path)


def _writer(path: Path, schema: pl.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(path, pl.DataFrame(schema=schema).to_arrow().schema)


def _lines_without(delivered: Path, numbers: pl.Series) -> Iterator[pl.DataFrame]:
    numbers, first = numbers.sort(), 0
    with pq.ParquetFile(delivered) as parquet:
        for group in range(parquet.num_row_groups):
            rows = pl.DataFrame(parquet.read_row_group(group, list(_RESOURCES)))
            own = numbers.filter(numbers.is_between(first, first + len(rows))) - first
            yield rows.remove(pl.int_range(pl.len()).is_in(own.implode()))
            first += len(rows)


def _blocks(file: PackedFile) -> Iterator[list[Line]]:
    block: list[Line] = []
    characters = 0
    for number, text in _lines(file):
        if len(text) > MAX_RESOURCE_CHARACTERS:
            raise DataError(
                f"{file.name}, line {number}: longer than the limit of 64 MiB. "
                "Export one resource a line."
            )
        try:
            block += _unpacked(file.name, number, json.loads(text), text)
        except (ValueError, RecursionError, AttributeError, LookupError, TypeError):
            raise _not_a_resource(file, number) from None
        characters += len(text)
        if characters > _CHARACTERS_PER_BLOCK:
            yield block
            block, characters = [], 0
    yield block


def _unpacked(file: str, line: int, resource: Json, text: str) -> Iterator[Line]:
    """A Bundle stands for the resources that it holds and for those that it deletes."""
    if resource["resourceType"] != "Bundle":
        key = resource.get("id")
        yield file, resource["resourceType"].lower(), text, None if key is None else str(key), False
        return
    entries, references = resource.get("entry") or [], {}
    for entry in entries:
        if (held := entry.get("resource")) and (url := entry.get("fullUrl")):
            key = held.setdefault("id", re.split("[:/]", url)[-1])
            references[url] = f"{held['resourceType']}/{key}"
    for entry in entries:
        if (entry.get("request") or {}).get("method") == "DELETE":
            if not (named := _DELETED.fullmatch(entry["request"]["url"])):
                raise DataError(
                    f"{file}, line {line}: a Bundle deletes by a search, which only its server can "
                    "answer. Export each deletion as Type/ID."
                )
            time = (entry.get("response") or {}).get("lastModified") or resource.get("timestamp")
            meta = {"lastUpdated": time} if time else resource.get("meta")
            yield file, named[1].lower(), json.dumps({"meta": meta}), named[2], True
        elif held := entry.get("resource"):
            linked = _URN.sub(lambda urn: references.get(urn[0], urn[0]), json.dumps(held))
            yield from _unpacked(file, line, held, linked)


def _lines(file: PackedFile) -> Iterator[tuple[int, str]]:
    with file.open() as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig")
        try:
            lines = iter(lambda: text.readline(MAX_RESOURCE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, start=1):
                if line.strip() == "{":  # the file is one indented resource, such as a Bundle
                    yield number, line + text.read(MAX_RESOURCE_CHARACTERS)
                elif not line.isspace():
                    yield number, line
        except UnicodeDecodeError:
            raise DataError(f"{file.name}: FHIR must be UTF-8 text. Export it again.") from None


def _not_a_resource(file: PackedFile, line: int) -> DataError:
    return DataError(
        f"{file.name}, line {line}: not a whole FHIR resource. A bulk export has one a line, "
        "in JSON. Export the file again."
    )
