"""A FHIR bulk export as views: one for each type of resource, with `file` and `resource`."""

import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeGuard

import polars as pl
import pyarrow.parquet as pq

from ehrpipe.errors import DataError
from ehrpipe.sources.connectors.packing import PackedFile
from ehrpipe.sources.connectors.parts import Part

MAX_RESOURCE_CHARACTERS = 2**26  # a resource may carry a scanned document
_CHARACTERS_PER_BLOCK = 2**24
_NDJSON = re.compile(r".*\.(ndjson|jsonl)(\.[^/]*)?", re.IGNORECASE)
# Some servers write .json, or no ending at all.
_MAY_BE_NDJSON = re.compile(r"(.*/)?([^/.]*|[^/]*\.json)(\.(gz|bz2|xz|zst))?", re.IGNORECASE)
_SCHEMA = {"file": pl.String, "resource": pl.String, "type": pl.String}

EMPTY_VIEW = "SELECT '' AS file, '{}'::JSON AS resource WHERE false"

# SQL functions for queries on an export. They need the view `Encounter`.
FUNCTIONS = (Path(__file__).parent / "fhir.sql").read_text(encoding="utf-8")


def holds_resources(part: Part) -> TypeGuard[PackedFile]:
    """By its first line. An exporter's log holds none."""
    if not isinstance(part, PackedFile):
        return False
    if is_ndjson(part.name):
        return _starts_with_resource(part, part.blob.stamp()) is not False
    if part.size and _MAY_BE_NDJSON.fullmatch(part.name):
        with suppress(DataError):
            return _starts_with_resource(part, part.blob.stamp()) is True
    return False


@lru_cache(maxsize=2**16)  # every query asks
def _starts_with_resource(file: PackedFile, stamp: str) -> bool | None:
    """None for a file with no line."""
    for number, line in _lines(file):
        try:
            return json.loads(line).get("resourceType") is not None
        except (ValueError, RecursionError, AttributeError):
            raise _not_a_resource(file, number) from None
    return None


def is_ndjson(name: str) -> bool:
    return _NDJSON.fullmatch(name) is not None


def unread_resources(resources: Path, wanted: Collection[str]) -> Iterator[str]:
    """Each file with none of these types, and each mixed one with the types that it also holds."""
    held = pl.scan_parquet(resources, glob=False, hive_partitioning=False)
    for file, types in held.group_by("file").agg(pl.col("type").unique()).collect().rows():
        others = sorted(set(types) - set(wanted))
        if others:
            yield file if len(others) == len(types) else f"{file} ({', '.join(others)})"


def write_resources(files: Sequence[PackedFile], path: Path) -> Path:
    """Every line goes by its own `resourceType`, whatever its file is called."""
    with pq.ParquetWriter(path, pl.DataFrame(schema=_SCHEMA).to_arrow().schema) as writer:
        for file in files:
            for block in _blocks(file):
                kind = pl.col("resource").str.json_path_match("$.resourceType").str.to_lowercase()
                typed = block.with_columns(file=pl.lit(file.name), type=kind)
                if len(broken := typed.filter(pl.col("type").is_null())):
                    raise _not_a_resource(file, broken["line"][0])
                writer.write_table(typed.select(list(_SCHEMA)).to_arrow())
    return path


def _blocks(file: PackedFile) -> Iterator[pl.DataFrame]:
    schema = {"line": pl.Int64, "resource": pl.String}
    lines, characters = [], 0
    for number, line in _lines(file):
        lines.append((number, line))
        characters += len(line)
        if characters > _CHARACTERS_PER_BLOCK:
            yield pl.DataFrame(lines, schema, orient="row")
            lines, characters = [], 0
    yield pl.DataFrame(lines, schema, orient="row")


def _lines(file: PackedFile) -> Iterator[tuple[int, str]]:
    with file.open() as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig")
        try:
            lines = iter(lambda: text.readline(MAX_RESOURCE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, start=1):
                if len(line) > MAX_RESOURCE_CHARACTERS:
                    raise DataError(
                        f"{file.name}, line {number}: longer than the limit of 64 MiB. "
                        "Export one resource a line."
                    )
                if not line.isspace():
                    yield number, line
        except UnicodeDecodeError:
            raise DataError(f"{file.name}: FHIR must be UTF-8 text. Export it again.") from None


def _not_a_resource(file: PackedFile, line: int) -> DataError:
    return DataError(
        f"{file.name}, line {line}: not a whole FHIR resource. A bulk export has one a line, "
        "in JSON. Export the file again."
    )
