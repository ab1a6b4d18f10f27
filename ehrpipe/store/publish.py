"""Puts results among a user's own files. It replaces or removes only what ehrpipe wrote."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.store.documents import copy_file, read_document, write_text
from ehrpipe.store.entries import file_digest
from ehrpipe.store.folder import PUBLISHED, Folder
from ehrpipe.store.upgrade import old_records

# Our files, by their paths within a folder, each with the digests that it may have.
# With None, the file is ours whatever it holds.
Written = Mapping[str, list[str] | None]


def refuse_files_of_others(folder: Path, names: Iterable[str], ours: Written) -> None:
    """`publish` does this too. Call it before the work, so that no work is done in vain."""
    for name in names:
        path, digests = folder / name, ours.get(name, [])
        in_the_way = [parent for parent in path.parents if parent.is_file()]
        if os.path.lexists(path) and not _is_ours(path, digests):
            in_the_way.append(path)
        if in_the_way:
            raise UsageError(
                f"{in_the_way[0]}: is not as ehrpipe wrote it, and will not be replaced. "
                "Move it, or choose another name."
            )


def _is_ours(path: Path, digests: list[str] | None) -> bool:
    return path.is_file() and (digests is None or file_digest(path) in digests)


def publish(
    to: Folder,
    files: Mapping[str, str | Path],
    ours: Written,
    note: Callable[[dict[str, list[str]]], None] = lambda _: None,
    *,
    as_a_set: bool = False,
) -> None:
    """Writes each text and copies each file, whole and in order, and removes the rest of `ours`.

    `note` keeps the list that will be `ours` next time. It is called twice: first with the old
    and the new files, so that a crash leaves none unlisted, and at the end with the new alone.

    With `as_a_set`, old and new files never lie side by side: the last file goes first and comes
    last, so it marks the set as whole. The files are then moved, and not copied.
    """
    refuse_files_of_others(to.root, [*files, *ours], ours)
    old = {
        name: digests or [file_digest(to.root / name)]
        for name, digests in ours.items()
        if (to.root / name).exists()
    }
    new = {name: [_digest(content)] for name, content in files.items()}
    note({name: old.get(name, []) + new.get(name, []) for name in old | new})
    going = [name for name in [*reversed(new), *old] if as_a_set or name not in new]
    for name in going:
        _remove(to.root, name)
    for name, content in files.items():
        *folders, file = name.split("/")
        path = to.subfolder(*folders) / file
        if isinstance(content, str):
            write_text(path, content, to.file_mode)
        elif as_a_set:
            content.replace(path)
        else:
            copy_file(content, path, to.file_mode)
    note(new)


def published(out: Folder) -> Written | None:
    """The copies of results in an output folder. None where their list is missing or damaged."""
    try:
        return old_records.upgraded_copies(read_document(out.root / PUBLISHED)["files"])
    except (DamagedOutputError, KeyError):
        return None


def _digest(content: str | Path) -> str:
    if isinstance(content, Path):
        return file_digest(content)
    return hashlib.sha256(content.encode()).hexdigest()


def _remove(root: Path, name: str) -> None:
    (root / name).unlink(missing_ok=True)
    for folder in Path(name).parents[:-1]:
        with suppress(OSError):  # it still holds something
            (root / folder).rmdir()
