"""Which entry of the vocabulary stands for a code: its own, or its nearest known ancestor's."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

import polars as pl

from ehrpipe.tables.icd import icd_ancestors
from ehrpipe.tensors.hierarchy import Rule
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, UNK, Vocabulary

_ATC = re.compile(r"[A-Z](\d\d([A-Z]([A-Z](\d\d)?)?)?)?", re.IGNORECASE)
_ATC_LEVELS = (5, 4, 3, 1)


def ids_in(names: pl.Series, listed: tuple[str, ...], first: int, *, default: int) -> pl.Series:
    """Each name's index in `listed`, from `first` on: no code may pass for a special token."""
    return names.cast(pl.String).replace_strict(
        pl.Series(listed[first:], dtype=pl.String),
        pl.int_range(first, len(listed), dtype=pl.Int32, eager=True),
        default=default,
        return_dtype=pl.Int32,
    )


def rule_for(name: str, rules: Sequence[Rule]) -> Rule | None:
    """That of the template which says most of the name. Of equals, the first."""
    best = None
    for rule in rules:
        if name.startswith(rule.start) and (best is None or len(rule.start) > len(best.start)):
            best = rule
    return best


@lru_cache(maxsize=2**17)  # each partition asks for most of the same codes
def ancestors_by_rule(name: str, rule: Rule) -> list[str]:
    """Nearest first."""
    if 0 < rule.separators < name.count("//"):  # it ends in a result in words
        return []
    separator = "/" if rule.system else "//"  # MEDS writes its parents as ICD9CM/428.0
    between, found, code = name.removeprefix(rule.start).rpartition(separator)
    family, lengths = rule.start + between + found, rule.prefix_lengths
    if rule.system:
        # Where a column names each row's system, a code's shape alone must not decide.
        if between and rule.system[:3] not in family.lower():
            return []
        if rule.system != "atc":
            return icd_ancestors(family, code, is_procedure=rule.system == "icd_procedures")
        lengths = _ATC_LEVELS if _ATC.fullmatch(code) else ()
    return [family + code[:n] for n in sorted(set(lengths), reverse=True) if n < len(code)]


def known_ones(
    ancestors: Iterable[str], entries: Container[str], equivalents: Mapping[str, str]
) -> Iterator[str]:
    """Nearest first. A group and its equivalent give one entry twice."""
    for ancestor in ancestors:
        if (name := equivalents.get(ancestor, ancestor)) in entries:
            yield name


def stand_in(code: str, vocabulary: Vocabulary, entries: Container[str]) -> str | None:
    """The entry for a base code that has none of its own."""
    hierarchy = vocabulary.hierarchy
    assert hierarchy
    if listed := hierarchy.entry_of_listed.get(code) or vocabulary.delivered.get(code):
        return listed
    rule = rule_for(code, hierarchy.rules)
    above = hierarchy.ancestors.get(code) or (ancestors_by_rule(code, rule) if rule else ())
    return next(known_ones(above, entries, hierarchy.equivalents), None)


def code_ids(names: pl.Series, vocabulary: Vocabulary) -> pl.Series:
    """`names` are distinct, and a result's name ends in its bin."""
    first = len(SPECIAL_CODES)
    ids = ids_in(names, vocabulary.codes, first, default=UNK)
    unknown = (ids == UNK).arg_true()
    if vocabulary.hierarchy is None or unknown.is_empty():
        return ids
    entries = set(vocabulary.codes[first:])
    bases = map(vocabulary.base_code, names[unknown].to_list())
    found = [stand_in(code, vocabulary, entries) for code in bases]
    placed = ids_in(pl.Series(found, dtype=pl.String), vocabulary.codes, first, default=UNK)
    return ids.scatter(unknown, placed.fill_null(UNK))
