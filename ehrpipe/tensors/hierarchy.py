"""What a vocabulary knows of its codes' ancestors, and needs to place a code that it lacks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

MAX_ANCESTORS = 8  # of one code, among the entries of a vocabulary


@dataclass(frozen=True)
class Rule:
    """How the codes of one template get their ancestors. With neither way, they have none."""

    start: str  # the template's text before its first column
    separators: int = 0  # how many `//` the template has
    system: str | None = None
    prefix_lengths: tuple[int, ...] = ()


@dataclass(frozen=True)
class Hierarchy:
    rules: tuple[Rule, ...] = ()
    # By base code, the entries above it, nearest first.
    ancestors: dict[str, tuple[str, ...]] = field(default_factory=dict)
    groups: tuple[str, ...] = ()  # the entries that are there only as ancestors
    stand_ins: tuple[str, ...] = ()  # the entries that stood for rare codes in `train`
    stand_in_share: float = 0  # of the tokens of `train`, those that had an ancestor's ID
    # A group that joins the revisions of ICD is no entry if it would merely repeat this one.
    equivalents: dict[str, str] = field(default_factory=dict)
    # By entry, the codes that it stands for according to a table. No patient's rows chose them.
    listed: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @cached_property
    def entry_of_listed(self) -> dict[str, str]:
        return {code: entry for entry, codes in self.listed.items() for code in codes}

    def document(self) -> dict[str, Any]:
        return {
            "rules": [vars(rule) for rule in self.rules],
            "ancestors": self.ancestors,
            "groups": self.groups,
            "stand_ins": self.stand_ins,
            "stand_in_share": self.stand_in_share,
            "equivalents": self.equivalents,
            "listed": self.listed,
        }

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Hierarchy":
        def lists(name: str) -> dict[str, tuple[str, ...]]:
            return {code: tuple(codes) for code, codes in document[name].items()}

        return cls(
            rules=tuple(
                Rule(**rule | {"prefix_lengths": tuple(rule["prefix_lengths"])})
                for rule in document["rules"]
            ),
            ancestors=lists("ancestors"),
            groups=tuple(document["groups"]),
            stand_ins=tuple(document["stand_ins"]),
            stand_in_share=float(document["stand_in_share"]),
            equivalents=dict(document["equivalents"]),
            listed=lists("listed"),
        )

    def covering(
        self, entries: Sequence[str], codes: Collection[str], prefixes: Collection[str]
    ) -> list[str] | None:
        """See `Vocabulary.covering`."""
        groups, stand_ins, listed, starts = (
            {*self.groups},
            {*self.stand_ins},
            {*codes},
            (*prefixes,),
        )
        # A result in words, as `LAB//X//positive`, is an entry of its own and still the code LAB//X
        named = {
            entry
            for entry in entries
            if entry.startswith(starts) or {entry, entry.rpartition("//")[0]} & listed
        }
        wanted = {e for e in named if e not in groups or (e in stand_ins and e.startswith(starts))}
        foreign = {*entries} - groups - named | {e for e in stand_ins if not e.startswith(starts)}

        below = {entry: {entry} for entry in entries}
        for entry, ancestors in self.ancestors.items():
            for ancestor in ancestors:
                below[ancestor].add(entry)
        exact = [e for e in entries if below[e] & wanted and not below[e] & foreign]
        exact.sort(key=lambda e: (-len(below[e] & wanted), e not in named, -len(below[e])))
        chosen = []
        for entry in exact:
            if below[entry] & wanted:
                chosen.append(entry)
                wanted -= below[entry]
        return None if wanted or not chosen else chosen
