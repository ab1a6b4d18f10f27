"""Content-keyed entries: written aside, listed in a manifest, then renamed into place."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store.documents import read_document, versioned
from ehrpipe.store.folder import Folder

MANIFEST = "manifest.json"

Facts = dict[str, Any]


def digest_of(value: Any) -> str:
    """Of any JSON value. The order of keys counts: that of event blocks decides the tokens'."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True)
class Entry:
    folder: Path
    inputs: dict[str, str]  # the digest of each thing that the key was made from
    files: dict[str, str]  # and of each file
    facts: Facts  # counts; never a patient's values

    @classmethod
    def open(cls, folder: Path) -> "Entry":
        manifest = read_document(folder / MANIFEST)
        if manifest.pop("digest", None) != digest_of(manifest):
            raise DamagedOutputError(
                f"{folder / MANIFEST}: is damaged. Run the command that made it again."
            )
        return cls(folder, **manifest)

    @property
    def address(self) -> str:
        return f"{self.folder.parent.name}/{self.folder.name}"

    def digest(self, *names: str) -> str:
        """Of the named files, or of all files and facts."""
        return digest_of([self.files[n] for n in names] if names else [self.files, self.facts])

    def damaged_files(self, *names: str) -> list[str]:
        return [
            name
            for name in names or self.files
            if not (self.folder / name).is_file()
            or file_digest(self.folder / name) != self.files[name]
        ]

    def verified(self, *names: str) -> Path:
        """The entry's folder, once the named files (or all) are seen to be whole."""
        if damaged := self.damaged_files(*names):
            raise DamagedOutputError(
                f"{self.folder / damaged[0]}: does not match its digest. "
                "Run the command that made it again, which repairs it."
            )
        return self.folder

    def path(self, name: str) -> Path:
        return self.verified(name) / name


@dataclass(frozen=True)
class Job:
    stage: str
    part: str  # a table or a partition; empty for a stage of one piece
    inputs: dict[str, Any]  # the stage's version, the settings it reads and its inputs' digests
    build: Callable[[Path], Facts]  # fills an empty folder; must pickle, to reach a cluster

    @property
    def label(self) -> str:
        return f"{self.stage}/{self.part}" if self.part else self.stage

    @property
    def key(self) -> str:
        return digest_of([self.stage, self.inputs])[:24]

    def location(self, out: Folder) -> Path:
        return out.root / "store" / self.stage / self.key


def intact_entry(location: Path) -> Entry | None:
    try:
        entry = Entry.open(location)
    except DamagedOutputError:
        return None
    return None if entry.damaged_files() else entry


def build_entry(out: Folder, job: Job) -> Entry:
    aside = out.workspace()
    try:
        facts = json.loads(json.dumps(job.build(aside)))
        paths = sorted(path for path in aside.rglob("*") if path.is_file())
        manifest = {
            "inputs": {name: digest_of(value) for name, value in job.inputs.items()},
            "files": {path.relative_to(aside).as_posix(): file_digest(path) for path in paths},
            "facts": facts,
        }
        # Not synced to the disk: whatever a power cut damages is found by its digest and rebuilt.
        text = versioned(manifest | {"digest": digest_of(manifest)})
        (aside / MANIFEST).write_text(text, encoding="utf-8")
        out.protect(aside)
        location = out.subfolder("store", job.stage) / job.key
        try:
            aside.rename(location)
        except OSError:
            # Two jobs can share a key, as empty partitions do, and a cluster may run one twice.
            if intact_entry(location) is None:
                raise
        return Entry.open(location)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
