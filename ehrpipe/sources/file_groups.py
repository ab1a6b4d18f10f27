"""Groups of a table's files, each with all that reading it has counted.

A later delivery that still has every file of a group takes the group's rows and counts as they were
stored. Small files share a group, since they share blocks and so cannot be counted apart.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ehrpipe.sources.binding import BoundFile
from ehrpipe.sources.cells.dialect import Survey
from ehrpipe.sources.parts import ROWS_PER_BLOCK
from ehrpipe.store.entries import digest_of

_COUNTERS = ("counts", "numbers", "words", "filled_times", "short_years")


@dataclass(frozen=True)
class FileGroup:
    files: dict[str, int]  # by `identities`, each one's number in the column `file`
    survey: Survey
    counts: Counter[str] = field(default_factory=Counter)  # what the table's checks need
    numbers: Counter[str] = field(default_factory=Counter)  # results, by code
    words: Counter[str] = field(default_factory=Counter)
    filled_times: Counter[str] = field(default_factory=Counter)  # cells, by column
    short_years: Counter[str] = field(default_factory=Counter)


def identities(files: Sequence[BoundFile]) -> list[str]:
    """One for each file, which stays the same for as long as the file gives the same rows."""
    seen, names = Counter[str](), []
    for file in files:
        digest = digest_of([file.name, file.fingerprint, vars(file.header), file.keys])[:24]
        seen[digest] += 1  # two folders can hold equal files of one name
        names.append(f"{digest}-{seen[digest]}")
    return names


def in_groups(files: Sequence[BoundFile], numbers: Sequence[int]) -> Iterator[list[int]]:
    group: list[int] = []
    rows = 0
    for number in numbers:
        if group and rows + files[number].header.rows > ROWS_PER_BLOCK:
            yield group
            group, rows = [], 0
        group.append(number)
        rows += files[number].header.rows
    if group:
        yield group


def total(groups: Sequence[FileGroup], counter: str) -> Counter[str]:
    """Unlike a sum of Counters, it keeps the names that count 0."""
    summed = Counter[str]()
    for group in groups:
        summed.update(getattr(group, counter))
    return summed


def save_groups(groups: Sequence[FileGroup], path: Path) -> None:
    documents = [
        {
            "files": group.files,
            "votes": [[*key, votes] for key, votes in sorted(group.survey.votes.items())],
            "answered": sorted(group.survey.answered),
            **{name: getattr(group, name) for name in _COUNTERS},
        }
        for group in groups
    ]
    path.write_text(json.dumps(documents, sort_keys=True), encoding="utf-8")


def load_groups(path: Path) -> Iterator[FileGroup]:
    for document in json.loads(path.read_bytes()):
        votes = {(column, question): Counter(n) for column, question, n in document["votes"]}
        survey = Survey({}, votes, set(map(tuple, document["answered"])))
        counters = {name: Counter(document[name]) for name in _COUNTERS}
        yield FileGroup(document["files"], survey, **counters)
