"""Why a model gave a risk: the record is scored again without each of its codes in turn."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ehrpipe.indices import offsets_of
from ehrpipe.tensors.shards import DEFAULTS, TOKEN_ARRAYS, TRAIT_ARRAYS, Shard, join_shards
from ehrpipe.tensors.vocabulary import EMPTY, Vocabulary

EXPLAINED_TOKENS = 2_000_000  # of the copies of records that are scored at once

Parts = dict[tuple[str, bool], list[int]]  # by code and whether it is a trait, its IDs


@dataclass(frozen=True)
class Reason:
    code: str  # never with a bin
    description: str | None
    risk_added: float  # at the longest horizon: the risk less the risk without this code
    is_trait: bool
    index: int  # of its last token, into the vocabulary's traits or else its codes


def find_reasons(
    records: Sequence[Shard],
    tests: Sequence[Mapping[str, str]],
    risks: Callable[[Shard], NDArray[np.float64]],
    vocabulary: Vocabulary,
    descriptions: Mapping[str, str],
) -> Iterator[list[Reason]]:
    """For each record, which is one subject's. `risks` scores each subject's last visit."""
    parts = [_parts(*pair, vocabulary) for pair in zip(records, tests, strict=True)]
    copies = (copy for pair in zip(records, parts, strict=True) for copy in _copies(*pair))
    scored = (risk for some in _joined(copies) for risk in risks(some).tolist())
    for own in parts:
        whole = next(scored)
        found = [
            Reason(code, descriptions.get(code), whole - next(scored), is_trait, ids[0])
            for (code, is_trait), ids in own.items()
        ]
        yield sorted(found, key=lambda reason: (-abs(reason.risk_added), reason.code))


def _parts(record: Shard, tests: Mapping[str, str], vocabulary: Vocabulary) -> Parts:
    """Each one's IDs start with that of its last token."""
    parts: Parts = {}
    for is_trait, held in enumerate((record.codes[record.codes != EMPTY], record.trait_codes)):
        names = vocabulary.traits if is_trait else vocabulary.codes
        for index in dict.fromkeys(held[::-1].tolist()):
            entry = vocabulary.base_code(names[index])
            parts.setdefault((tests.get(entry, entry), bool(is_trait)), []).append(index)
    return parts


def _copies(record: Shard, parts: Parts) -> Iterator[Shard]:
    """The whole record, and then the record without each part."""
    yield record
    for (_, is_trait), ids in parts.items():
        if is_trait:
            yield _without_traits(record, np.isin(record.trait_codes, ids))
        else:
            yield _without_tokens(record, np.isin(record.codes, ids))


def _joined(records: Iterable[Shard]) -> Iterator[Shard]:
    some, tokens = [], 0
    for record in records:
        some.append(record)
        if (tokens := tokens + len(record.codes)) >= EXPLAINED_TOKENS:
            yield join_shards(some)
            some, tokens = [], 0
    if some:
        yield join_shards(some)


def _without_tokens(record: Shard, removed: NDArray[np.bool_]) -> Shard:
    """A visit that loses all its tokens holds [EMPTY]."""
    kept, starts = ~removed, record.visit_offsets[:-1]
    emptied = starts[~np.logical_or.reduceat(kept, starts)]
    kept[emptied] = True
    arrays = {name: getattr(record, name).copy() for name in TOKEN_ARRAYS if record.holds(name)}
    blank = {"codes": EMPTY} | DEFAULTS
    for name in arrays.keys() & blank.keys():
        arrays[name][emptied] = blank[name]
    arrays = {name: array[kept] for name, array in arrays.items()}
    return replace(record, visit_offsets=offsets_of(kept)[record.visit_offsets], **arrays)


def _without_traits(record: Shard, removed: NDArray[np.bool_]) -> Shard:
    arrays = {name: getattr(record, name)[~removed] for name in TRAIT_ARRAYS}
    return replace(record, trait_offsets=offsets_of(~removed)[record.trait_offsets], **arrays)
