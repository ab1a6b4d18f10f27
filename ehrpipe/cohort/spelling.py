"""Which of a delivery's codes the entries of a set with `block` stand for.

Whether an entry covers a code depends on those two and the mapping alone, and on no other row.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import polars as pl

from ehrpipe.config.code_sets import CodeSet, Matches, plain_code, range_ends
from ehrpipe.config.mapping import Events, Source
from ehrpipe.config.task import Task
from ehrpipe.errors import UsageError
from ehrpipe.sources.fields import code_starts
from ehrpipe.sources.hierarchies import Links
from ehrpipe.store.stage_frames import Frames, scan_frame
from ehrpipe.tables.links import LinkGraph

_NAMES_A_SYSTEM = re.compile("icd|atc", re.IGNORECASE)
_SUGGESTS_ICD = re.compile("icd|diag|dx", re.IGNORECASE)
_ICD_10_OR_ATC, _ICD_9 = re.compile(r"[A-Z]\d[\dA-Z]{1,5}"), re.compile(r"\d{3,5}")


def coded_rows(partition: Frames[Any]) -> list[pl.LazyFrame]:
    """Every row that a set can match, under its code from before a roll-up and after it."""
    rows = [scan_frame(partition, name) for name in ("events", "unrolled", "traits", "withheld")]
    return [*rows, rows[-1].with_columns(code="source_code").drop_nulls("code")]


def _split(code: str, block: Events) -> tuple[str, str]:
    """The names of a system that cells put before the source's own code, and that code."""
    start = max(filter(code.startswith, code_starts(block)), key=len, default="")
    system, _, own = code.removeprefix(start).rpartition("//")
    return system and start + system, own


def _goes_by_prefix(code: str, name: str, block: Events) -> bool:
    """As in ICD and ATC. Elsewhere, as with 5091 and 50912, a shared start means nothing."""
    (system, own), spec = _split(code, block), block.ancestors
    if spec and spec.prefix_lengths:
        return True
    if system:
        return bool(_NAMES_A_SYSTEM.search(system))
    if spec:
        return bool(spec.system)
    own, words = plain_code(own).upper(), " ".join((name, *block.code))
    is_icd_9 = _ICD_9.fullmatch(own) and _SUGGESTS_ICD.search(words)
    return bool(is_icd_9 or _ICD_10_OR_ATC.fullmatch(own))


class _Entries:
    """One with `//` is held against the whole code, and any other against the source's own."""

    def __init__(self, codes: CodeSet) -> None:
        self._ranges = {text: range_ends(text) for text in codes.ranges}
        self._by_capitals = defaultdict[str, list[tuple[str, str]]](list)
        for entry in codes.entries:
            key = plain_code(entry.removesuffix("*"))
            # SAS writes "." for no value, which without its dot would start every code.
            if entry not in self._ranges and (key or entry == "*"):
                self._by_capitals[key.upper()].append((key, entry))

    def covering(self, whole: str, own: str, *, by_prefix: bool) -> Iterator[str]:
        for code in (own.replace(".", ""), whole.replace(".", "")):
            for length in range(len(code) + 1):
                for key, entry in self._by_capitals.get(code[:length].upper(), ()):
                    is_named = code == key or (entry.endswith("*") and code.startswith(key))
                    is_comparable = "//" in key or code == own.replace(".", "")
                    if is_comparable and (by_prefix or is_named):
                        yield entry
        code = own.replace(".", "").upper()
        for entry, (low, high) in self._ranges.items():
            if (by_prefix or len(code) == len(low)) and low <= code and code[: len(high)] <= high:
                yield entry


def _pairs(
    wanted: CodeSet, name: str, block: Events, codes: Sequence[str], links: Iterable[Links]
) -> Iterator[tuple[str, str]]:
    entries, graphs = _Entries(wanted), [LinkGraph(table.scan(), codes) for table in links]
    only = block.ancestors.only if block.ancestors else ""  # a suspicion is no diagnosis
    for code in (code for code in codes if code.startswith(only)):
        for above in (code, *(up for graph in graphs for up in graph.ancestors(code))):
            by_prefix = _goes_by_prefix(above, name, block)
            for entry in entries.covering(above, _split(above, block)[1], by_prefix=by_prefix):
                yield entry, code


def with_matches(
    task: Task,
    source: Source,
    ingests: Sequence[Frames[Any]],
    links_of: Callable[[str], Sequence[Links]],
) -> Task:
    if not any(wanted.block for wanted in task.code_sets.values()):
        return task
    distinct = (
        rows.select("block", "code").unique().cast({"code": pl.String}).collect()
        for partition in ingests
        for rows in coded_rows(partition)
    )
    in_use, delivered = pl.concat(distinct).unique(), ingests[0].facts.counts["blocks"]

    def matched(place: str, wanted: CodeSet) -> dict[str, Any]:
        if not wanted.block:
            return {}
        numbers = [n for n, name in enumerate(delivered) if name in wanted.block]
        pairs: set[tuple[str, str]] = set()
        for number in numbers:
            name, codes = delivered[number], in_use.filter(block=number)["code"].to_list()
            block = source.events[name]
            spec, links = block.ancestors, links_of(name)
            if spec and spec.has_table and not (links or spec.system or spec.prefix_lengths):
                raise UsageError(
                    f'{place}.block: the data lacks the table of ancestors of "{name}", so the '
                    "codes below an entry are unknown. Add it, or list whole codes without `block`."
                )
            pairs |= {*_pairs(wanted, name, block, codes, links)}
        return {"matches": Matches(tuple(numbers), tuple(sorted(pairs)))}

    return task.with_changed_sets(matched)
