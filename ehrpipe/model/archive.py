"""A frozen model as one zip: its files, side by side, and a manifest that lists them.

A zip may come from a stranger. It holds JSON, Markdown, Parquet and safetensors, so opening it runs
no code, and nothing is unpacked before its names and sizes have been seen to be sound.
"""

import errno
import json
import re
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.store.documents import FORMAT_VERSION, replacing, versioned
from ehrpipe.store.entries import digest_of, file_digest
from ehrpipe.store.publish import refuse_files_of_others

MANIFEST = "ehrpipe-model.json"

# Five networks of the largest size, with 100,000 codes, take a third of this.
MAX_BYTES = 2 * 2**30
MAX_TEXT_BYTES = 128 * 2**20  # of one file that is parsed as text
MAX_FILES = 1000

_NAME = re.compile(r"\w[\w-]*\.(json|md|parquet|safetensors)")
# What zipfile and json raise on bytes that are not what they claim to be.
_BROKEN = (
    *(zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError),
    *(ValueError, KeyError, TypeError, AttributeError),
)


def list_files(folder: Path) -> dict[str, str]:
    return {path.name: file_digest(path) for path in sorted(folder.iterdir())}


def write_archive(folder: Path, facts: dict[str, Any], to: Path, mode: int) -> None:
    """It holds no time, so the same model gives the same bytes."""
    digests = list_files(folder)
    sizes = {name: (folder / name).stat().st_size for name in digests}
    _refuse_oversized(to, sizes)
    manifest = {"files": digests, "bytes": sizes, "facts": facts}
    refuse_unwritable(to)
    to.parent.mkdir(parents=True, exist_ok=True)
    with replacing(to, mode) as aside, zipfile.ZipFile(aside, "w") as archive:
        text = versioned(manifest | {"digest": digest_of(manifest)})
        archive.writestr(zipfile.ZipInfo(MANIFEST), text, zipfile.ZIP_DEFLATED)
        for name in digests:
            content = (folder / name).read_bytes()
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def refuse_unwritable(to: Path) -> None:
    """Only a model's zip is ever replaced."""
    if to.suffix.lower() != ".zip" or to.is_dir():
        raise UsageError(f"--to {to}: give a file that ends in .zip.")
    refuse_files_of_others(to.parent, [to.name], {to.name: None} if _is_a_model(to) else {})


def _is_a_model(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (*_BROKEN, OSError):
        return False


def unpack_archive(path: Path, folder: Path) -> dict[str, Any]:
    """Fills an empty folder, and gives the facts that `write_archive` was given."""
    _refuse_oversized(path, {"": path.stat().st_size})
    with path.open("rb") as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                manifest = _checked_manifest(path, archive)
                for name in manifest["files"]:
                    with archive.open(name) as packed, (folder / name).open("wb") as file:
                        shutil.copyfileobj(packed, file)  # zipfile stops at the stated size
            if list_files(folder) != manifest["files"]:
                raise ValueError("a file does not match its digest")
            return dict(manifest["facts"])
        except _BROKEN:
            raise damaged(path) from None
        except OSError as error:
            raise damaged(path) if error.errno == errno.EINVAL else error from None  # a bad offset


def damaged(path: Path) -> DamagedOutputError:
    return DamagedOutputError(
        f"{path}: is damaged, or is not a zip as `ehrpipe export-model` writes it. "
        "Copy it again, or export the model again."
    )


def _checked_manifest(path: Path, archive: zipfile.ZipFile) -> dict[str, Any]:
    members = archive.infolist()
    sizes = {member.filename: member.file_size for member in members}
    _refuse_oversized(path, sizes)
    if sizes.pop(MANIFEST, None) is None:
        raise UsageError(
            f"{path}: holds no model, as it has no {MANIFEST}. "
            "Give a zip just as `ehrpipe export-model` wrote it."
        )
    # Other methods unpack a whole block at once, however large it turns out to be.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("an unknown compression")
    with archive.open(MANIFEST) as packed:
        manifest: dict[str, Any] = json.loads(packed.read(MAX_TEXT_BYTES))
    if (version := int(manifest.pop("format_version"))) > FORMAT_VERSION:
        raise UsageError(
            f"{path}: has format {version}, from a newer ehrpipe, and this one reads up to "
            f"{FORMAT_VERSION}. Upgrade ehrpipe."
        )
    is_whole = manifest.pop("digest") == digest_of(manifest) and sizes == manifest["bytes"]
    if not (is_whole and all(map(_NAME.fullmatch, manifest["files"]))):
        raise ValueError("the files are not those of the manifest")
    return manifest


def _refuse_oversized(path: Path, sizes: dict[str, int]) -> None:
    texts = [size for name, size in sizes.items() if name.endswith((".json", ".md"))]
    for found, limit, words in (
        (len(sizes), MAX_FILES, f"{MAX_FILES:,} files"),
        (sum(sizes.values()), MAX_BYTES, f"{MAX_BYTES >> 30} GiB"),
        (max(texts, default=0), MAX_TEXT_BYTES, f"{MAX_TEXT_BYTES >> 20} MiB for a text file"),
    ):
        if found > limit:
            raise UsageError(
                f"{path}: is too large for a model's zip, whose limit is {words}. "
                "Check that this is the right file, or use the model from its output folder."
            )
