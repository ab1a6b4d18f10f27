"""Whole-file writes that no reader can see half of, and versioned JSON."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ehrpipe.errors import DamagedOutputError, UsageError

FORMAT_VERSION = 3  # of the folder's index, its run records, pins and manifests
PARTIAL = ".partial"


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """Gives a file to write, which takes the place of `path` only if the block ends well."""
    handle, name = tempfile.mkstemp(PARTIAL, f".{path.name}.", path.parent)
    aside = Path(name)
    try:
        yield aside
        os.fsync(handle)
        aside.chmod(mode)
        aside.replace(path)
    finally:
        os.close(handle)
        aside.unlink(missing_ok=True)


def write_text(path: Path, text: str, mode: int) -> None:
    with replacing(path, mode) as aside:
        aside.write_text(text, encoding="utf-8")


def copy_file(source: Path, target: Path, mode: int) -> None:
    with replacing(target, mode) as aside:
        shutil.copyfile(source, aside)


def to_json(document: dict[str, Any], indent: int | None = 1) -> str:
    """An indent takes Python's slow encoder."""
    return json.dumps(document, indent=indent, allow_nan=False) + "\n"


def versioned(document: dict[str, Any], indent: int | None = 1) -> str:
    return to_json({"format_version": FORMAT_VERSION, **document}, indent)


def write_document(path: Path, document: dict[str, Any], mode: int = 0o600) -> None:
    write_text(path, versioned(document), mode)


def read_document(path: Path) -> dict[str, Any]:
    try:
        return parse_document(path.read_bytes(), path)
    except FileNotFoundError:
        return parse_document(b"", path)


def parse_document(text: bytes, path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(text)
        version = int(document.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedOutputError(
            f"{path}: is missing or damaged. Run the command that made it again."
        ) from None
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path}: has format {version}, and this ehrpipe reads up to {FORMAT_VERSION}. "
            "Upgrade ehrpipe."
        )
    return document
