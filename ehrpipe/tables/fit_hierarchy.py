"""Adds to a vocabulary the ancestors that enough subjects of `train` have."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from scipy import sparse

from ehrpipe.errors import UsageError
from ehrpipe.sources.hierarchies import Hierarchies, Links
from ehrpipe.store.stage_frames import Frames, read_frame
from ehrpipe.tables.ancestors import ancestors_by_rule, known_ones, rule_for
from ehrpipe.tables.code_enums import as_enum, code_names
from ehrpipe.tables.icd import GROUP, SHARED, shared_ancestors
from ehrpipe.tables.links import LinkGraph
from ehrpipe.tensors.hierarchy import MAX_ANCESTORS, Hierarchy
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary

MAX_LISTED = 100_000  # the codes of one family in a table for which a model carries their entries
_STRAY_SHARE = 0.02  # an entry with no more than this of other codes' tokens is still itself


def _codes_in_use(kept: Iterable[Frames[Any]]) -> set[str]:
    frames = (read_frame(rows, name, "code") for rows in kept for name in ("events", "withheld"))
    return {code for frame in frames for code in frame["code"].unique()}


def _counts(rows: ArrayLike, columns: ArrayLike, shape: tuple[int, int]) -> sparse.csr_array:
    """How often each pair occurs."""
    rows = np.asarray(rows)
    return sparse.csr_array((np.ones(len(rows), np.int32), (rows, columns)), shape)


class Ancestry:
    """The ancestors of a delivery's codes, whether a vocabulary has them or not."""

    def __init__(self, hierarchies: Hierarchies, kept: Iterable[Frames[Any]]) -> None:
        self.rules = hierarchies.rules
        self._found: dict[str, list[str]] = {}
        self._numbers: dict[str, int] = {}  # of codes and ancestors, in the order of their coming
        self._lines: dict[str, list[int]] = {}  # by code, its own number and its ancestors'
        self._graphs: list[tuple[Links, LinkGraph]] = []
        self._linked: dict[str, LinkGraph] = {}
        in_use = _codes_in_use(kept) if hierarchies.tables else set()
        self._unfit: list[str] = []
        for table in hierarchies.tables:
            codes = [code for code in in_use if code.startswith(table.starts)]
            graph = LinkGraph(table.scan(), codes)
            self._graphs.append((table, graph))
            linked = {code: graph for code in codes if graph.ancestors(code)}
            self._linked = linked | self._linked
            if table.is_required and codes and not linked:
                self._unfit.append(table.block)
        self._in_tables = sorted(self._linked)

    def __bool__(self) -> bool:
        return bool(self.rules or self._graphs)

    def refuse_unfit_tables(self) -> None:
        for block in self._unfit:
            raise UsageError(
                f"source.events.{block}.ancestors: the table gives an ancestor for none of this "
                "block's codes. Check that `code` and `ancestor` are not swapped, and that the "
                "codes are spelled as in the data."
            )

    def of(self, code: str) -> list[str]:
        """Nearest first: those from a table, and then a rule's for the code or else for those."""
        if code not in self._found:
            shared = code.startswith(SHARED)
            self._found[code] = shared_ancestors(code) if shared else self._looked_up(code)
        return self._found[code]

    def _looked_up(self, code: str) -> list[str]:
        graph = self._linked.get(code)
        if graph is None:
            return [name for name in self._by_rule(code) if name not in SPECIAL_CODES]
        listed = graph.ancestors(code)
        for ancestor in listed:
            self._linked.setdefault(ancestor, graph)
        ruled = next(filter(None, map(self._by_rule, (code, *listed))), [])
        own = {code, *SPECIAL_CODES}
        return [name for name in dict.fromkeys(listed + ruled) if name not in own]

    def _by_rule(self, code: str) -> list[str]:
        rule = rule_for(code, self.rules)
        return ancestors_by_rule(code, rule) if rule else []

    def holders(self, tokens: pl.DataFrame) -> pl.DataFrame:
        """The `rows` and `subjects` of each `code` and ancestor, counting its descendants too."""
        codes, subjects = as_enum(tokens["code"]), tokens["subject_index"].to_numpy()
        lines = [self._lines.get(code) or self._line(code) for code in code_names(codes).to_list()]
        above = np.fromiter(chain.from_iterable(lines), np.int32)
        own = np.repeat(np.arange(len(lines)), list(map(len, lines)))
        below = _counts(above, own, (len(self._numbers), len(lines)))
        held = _counts(codes.to_physical(), subjects, (len(lines), subjects.max(initial=0) + 1))
        counts = below @ held  # (codes and ancestors, subjects)
        totals = {"rows": counts.sum(axis=1), "subjects": np.diff(counts.indptr)}
        names = pl.Series(list(self._numbers), dtype=pl.String)
        return pl.DataFrame({"code": names, **totals}).filter(pl.col("rows") > 0)

    def _line(self, code: str) -> list[int]:
        numbers = self._numbers
        self._lines[code] = [numbers.setdefault(n, len(numbers)) for n in (code, *self.of(code))]
        return self._lines[code]

    def listed(self, entries: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """By entry, the codes below it in the tables that say nothing of patients."""
        below, seen = defaultdict[str, list[str]](list), set(entries)
        for table, graph in self._graphs:
            if table.is_private:
                continue
            own = [entry for entry in entries if self._linked.get(entry) is graph]
            for code, entry in graph.descendants(own, MAX_LISTED).items():
                if code not in seen:
                    seen.add(code)
                    below[entry].append(code)
        return {entry: tuple(codes) for entry, codes in sorted(below.items())}

    def for_delivery(self, vocabulary: Vocabulary) -> Vocabulary:
        """It also places what only this delivery's mapping and tables can. No ID changes."""
        known = vocabulary.hierarchy
        if known is None:
            return vocabulary
        entries, delivered = set(vocabulary.codes[len(SPECIAL_CODES) :]), {}
        for code in self._in_tables:
            if code in entries or code in known.entry_of_listed:
                continue
            if entry := next(known_ones(self.of(code), entries, known.equivalents), None):
                delivered[code] = entry
        rules = tuple(dict.fromkeys([*known.rules, *self.rules]))
        if (rules, delivered) == (known.rules, vocabulary.delivered):
            return vocabulary
        return replace(vocabulary, hierarchy=replace(known, rules=rules), delivered=delivered)


def _equivalents(
    ancestry: Ancestry, codes: Iterable[str], common: Mapping[str, int]
) -> dict[str, str]:
    """Where `train` has one revision of ICD, a shared group has the same codes as an entry of it.

    The other revision's codes then get that entry, with all that was learnt for it.
    """
    below: dict[str, list[str]] = {name: [] for name in common}
    for code in codes:
        for name in below.keys() & (code, *ancestry.of(code)):
            below[name].append(code)
    twins: dict[tuple[str, ...], str] = {}
    for name in sorted(common, key=lambda name: (-len(ancestry.of(name)), name)):
        is_icd = any(ancestor.startswith(GROUP) for ancestor in ancestry.of(name))
        if is_icd and not name.startswith(GROUP):
            twins.setdefault(tuple(below[name]), name)
    groups = (name for name in sorted(common) if name.startswith(GROUP))
    return {name: twin for name in groups if (twin := twins.get(tuple(below[name])))}


def with_ancestors(
    vocabulary: Vocabulary,
    ancestry: Ancestry,
    tokens: Mapping[str, int],
    common: Mapping[str, int],
) -> Vocabulary:
    """`tokens` counts each token of `train`, kept or not. `common` gives the subjects of the codes
    and ancestors that enough subjects have, with their descendants, commonest first.
    """
    assert vocabulary.subjects
    own, kept = vocabulary.base_codes[len(SPECIAL_CODES) :], set(vocabulary.codes)
    base_of = {token: vocabulary.base_code(token) for token in tokens}
    ancestors = set(chain.from_iterable(map(ancestry.of, base_of.values())))
    equivalents = _equivalents(ancestry, set(base_of.values()), common)
    allowed = {*own, *(name for name in common if name in ancestors)} - equivalents.keys()

    def entries_above(code: str) -> Iterator[str]:
        # A group's twin may be the code itself, or lie below it.
        found = known_ones(ancestry.of(code), allowed, equivalents)
        return (name for name in found if name != code and code not in ancestry.of(name))

    @cache
    def line(code: str) -> list[str]:
        return list(dict.fromkeys(entries_above(code)))

    rows, strays = Counter[str](), Counter[str]()  # by the entry that the tokens get
    for token, count in tokens.items():
        base = base_of[token]
        if token in kept or (token in allowed and token in ancestors):
            rows[base] += count
            strays[base] += 0 if token in kept else count
        elif entry := next(entries_above(base), None):
            rows[entry] += count
            strays[entry] += count
    # An ancestor that no token reaches would be an entry with nothing learnt.
    reached = {*rows, *(name for entry in rows for name in line(entry)[:MAX_ANCESTORS])}
    above = {name for code in reached for name in line(code) if name in reached}
    added = [n for n in common if n not in kept and n in reached and (n in above or strays[n])]
    entries = list(dict.fromkeys([*own, *added]))
    lines = {code: [n for n in line(code) if n in reached][:MAX_ANCESTORS] for code in entries}

    total, with_descendants = max(sum(tokens.values()), 1), rows.copy()
    for entry, count in rows.items():
        with_descendants.update(dict.fromkeys(lines[entry], count))
    hierarchy = Hierarchy(
        ancestry.rules,
        ancestors={code: tuple(names) for code, names in lines.items() if names},
        groups=tuple(entries[len(own) :]),
        stand_ins=tuple(e for e in entries if strays[e] > _STRAY_SHARE * with_descendants[e]),
        stand_in_share=round(strays.total() / total, 2),
        equivalents={group: twin for group, twin in equivalents.items() if twin in reached},
        listed=ancestry.listed(entries),
    )
    subjects = vocabulary.subjects.codes | {n: common[n] for n in (*sorted(above), *added)}
    fitted = replace(
        vocabulary,
        codes=(*vocabulary.codes, *added),
        subjects=replace(vocabulary.subjects, codes=subjects),
        hierarchy=hierarchy,
        rare_share=round((sum(tokens.values()) - rows.total()) / total, 2),
    )
    return ancestry.for_delivery(fitted)
