"""Content-keyed entries: written aside, listed in a manifest, then renamed into place."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store.documents import read_document, versioned
from ehrpipe.store.folder import MANIFEST, Folder

Facts = TypeVar("Facts", covariant=True)

FORGOTTEN = (
    "`ehrpipe forget` has removed its rows. Run the command that made them again, "
    "once the source has dropped that subject."
)


def digest_of(value: Any) -> str:
    """Of any JSON value. The order of keys counts: that of event blocks decides the tokens'."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def sealed(document: dict[str, Any]) -> dict[str, Any]:
    """With its own digest, since a changed character can leave JSON that still reads well."""
    return document | {"digest": digest_of(document)}


def read_sealed(path: Path, *, optional: bool = False) -> dict[str, Any]:
    return unsealed(read_document(path), path, optional=optional)


def unsealed(document: dict[str, Any], path: Path, *, optional: bool = False) -> dict[str, Any]:
    """With `optional`, a document that has no digest is taken as it is."""
    digest = document.pop("digest", None)
    if digest != digest_of(document) and not (optional and digest is None):
        raise DamagedOutputError(f"{path}: is damaged. Run the command that made it again.")
    return document


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True)
class Entry(Generic[Facts]):
    """What one job of a stage has stored."""

    folder: Path
    inputs: dict[str, str]  # the digest of each thing that the key was made from
    files: dict[str, str]  # and of each file
    facts: Facts  # counts, never a patient's values: the stage's dataclass, or a dict as stored
    label: str = ""  # of the job that made it

    @classmethod
    def open(cls, folder: Path) -> "Entry[dict[str, Any]]":
        return Entry(folder, **read_sealed(folder / MANIFEST))

    @property
    def address(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    def digest(self) -> str:
        return digest_of([self.files, vars(self.facts) if is_dataclass(self.facts) else self.facts])

    def only(self, *names: str) -> "Entry[None]":
        """These files and no facts. A stage that is given this can read no more of the entry."""
        return Entry(self.folder, {}, {name: self.files[name] for name in names}, None, self.label)

    def without(self, *names: str) -> "Entry[None]":
        return self.only(*(name for name in self.files if name not in names))

    def file(self, name: str) -> Path:
        """For a stage, whose inputs have just been hashed. Others take `path`."""
        if name not in self.files:
            raise KeyError(f"{name} is not among the files of {self.label} that were given")
        return self.folder / name

    def damaged_files(self, *names: str) -> list[str]:
        return [
            name
            for name in names or self.files
            if not (self.folder / name).is_file()
            or file_digest(self.folder / name) != self.files[name]
        ]

    def verified(self, *names: str) -> Path:
        """The entry's folder, once the named files (or all) are seen to be whole."""
        if not self.files.keys() >= set(names):
            raise DamagedOutputError(f"{self.folder}: {FORGOTTEN}")
        if damaged := self.damaged_files(*names):
            raise DamagedOutputError(
                f"{self.folder / damaged[0]}: does not match its digest. "
                "Run the command that made it again, which repairs it."
            )
        return self.folder

    def path(self, name: str) -> Path:
        return self.verified(name) / name


def intact_entry(location: Path) -> Entry[dict[str, Any]] | None:
    try:
        entry = Entry.open(location)
    except DamagedOutputError:
        return None
    return None if entry.damaged_files() else entry


def build_entry(
    out: Folder, location: Path, inputs: dict[str, str], fill: Callable[[Path], dict[str, Any]]
) -> Entry[dict[str, Any]]:
    aside = out.workspace()
    try:
        facts = json.loads(json.dumps(fill(aside)))
        paths = sorted(path for path in aside.rglob("*") if path.is_file())
        manifest = {
            "inputs": inputs,
            "files": {path.relative_to(aside).as_posix(): file_digest(path) for path in paths},
            "facts": facts,
        }
        # Not synced to the disk: whatever a power cut damages is found by its digest and rebuilt.
        (aside / MANIFEST).write_text(versioned(sealed(manifest), None), encoding="utf-8")
        out.protect(aside)
        out.subfolder("store", location.parent.name)
        try:
            aside.rename(location)
        except OSError:
            # Two jobs can share a key, as empty partitions do, and a cluster may run one twice.
            if intact_entry(location) is None:
                raise
        return Entry.open(location)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
