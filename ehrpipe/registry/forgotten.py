"""What `forget` finds. None of it holds an ID, so it can be stored and shown."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store.documents import read_document, write_document
from ehrpipe.store.folder import Folder

_UNDER_WAY = ".ehrpipe-forget.json"  # what was found so far, for the command that completes it


@dataclass
class Forgotten:
    """A path has [ID] in the place of an ID."""

    removed_from: list[str] = field(default_factory=list)  # runs, files and tasks' issued scores
    learnt_by: list[str] = field(default_factory=list)  # the models, which are kept
    maybe_learnt_by: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # that still name the ID
    copies_elsewhere: list[str] = field(default_factory=list)  # where its scores were delivered
    files_of_others: list[str] = field(default_factory=list)  # in the folder, with its rows
    not_searched: list[str] = field(default_factory=list)
    unknown: list[int] = field(default_factory=list)  # which IDs no row had, counted from 1
    was_interrupted: bool = False  # an earlier `forget`, whose findings are among these

    def lines(self) -> list[str]:
        check = "Check the spelling, unless an earlier `forget` has removed the rows."
        lines = [f"No stored row has this ID. {check}"]
        if self.removed_from:
            lines = [f"Rows were removed from {len(self.removed_from):,} runs, files and records."]
            lines += [f"No stored row has ID {n} of those given. {check}" for n in self.unknown]
        lists = {
            "These models are kept, and learnt from the subject. Train again to replace them": (
                self.learnt_by
            ),
            "These may have, since they began as another model or lack their labels": (
                self.maybe_learnt_by
            ),
            "These settings of stored runs and their models still name the ID": self.settings,
            "Its scores also went here. Remove them, unless the next scoring replaces them": (
                self.copies_elsewhere
            ),
            "These files have its rows, and were left, as they are not as ehrpipe wrote them": (
                self.files_of_others
            ),
            "These are links, or cannot be read, and were not searched": self.not_searched,
        }
        if self.removed_from and not self.learnt_by + self.maybe_learnt_by:
            lines.append("No stored model learnt from the subject.")
        for heading, items in lists.items():
            lines += [f"{heading}:", *(f"  {item}" for item in items)] if items else []
        if self.was_interrupted:
            lines.append(
                "An earlier `forget` was cut short. If it was of another ID, run it again."
            )
        return [
            *lines,
            "Exports, zips, evaluations and backups outside this folder were not changed.",
            "The source must drop the subject too, or the next run stores its rows again.",
        ]


class Search:
    """One `forget`. A finding is stored before its evidence is removed."""

    def __init__(self, top: Folder, ids: Collection[str]) -> None:
        self.top, self.ids, self.found = top, ids, Forgotten()
        self.met: set[str] = set()  # the IDs that some row had
        self.an_id = re.compile(rf"(?<![^\W_])({'|'.join(map(re.escape, ids))})(?![^\W_])")
        with suppress(DamagedOutputError):
            self.found = Forgotten(**read_document(top.root / _UNDER_WAY))
            self.found.was_interrupted = True

    def note(self, findings: list[str], *items: str) -> None:
        if new := [item for item in dict.fromkeys(items) if item not in findings]:
            findings += new
            write_document(self.top.root / _UNDER_WAY, asdict(self.found), self.top.file_mode)

    def masked(self, text: str) -> str:
        return self.an_id.sub("[ID]", text)

    def name(self, path: Path) -> str:
        return self.masked(path.relative_to(self.top.root).as_posix())

    def keys_with_id(self, tree: Any, key: str) -> Iterator[str]:
        if isinstance(tree, dict):
            for name, part in tree.items():
                yield from self.keys_with_id(part, f"{key}.{self.masked(name)}")
        elif isinstance(tree, list):
            for part in tree:
                yield from self.keys_with_id(part, key)
        elif isinstance(tree, str) and self.an_id.search(tree):
            yield key

    def finish(self, spellings: Sequence[set[str]]) -> Forgotten:
        """`spellings` are those of each ID that was given."""
        self.found.unknown = [n for n, own in enumerate(spellings, 1) if not own & self.met]
        (self.top.root / _UNDER_WAY).unlink(missing_ok=True)
        return self.found
