"""Walks a table of ancestors, which may list each code's parents or all of its ancestors.

As in a crosswalk, a cell is a whole code or what follows its last `//`. What stands before that is
the code's family, which its ancestors then share.
"""

from collections.abc import Collection, Iterable, Sequence

import polars as pl

_CODE, _ANCESTOR = pl.col("code"), pl.col("ancestor")


def _split(name: str) -> tuple[str, str]:
    family, separator, bare = name.rpartition("//")
    return family + separator, bare


def _in_family(family: str, cell: str) -> str:
    return cell if "//" in cell else family + cell


class LinkGraph:
    """The part of a table that lies above some codes."""

    def __init__(self, rows: pl.LazyFrame, codes: Collection[str]) -> None:
        self._rows = rows
        self._parents: dict[str, list[str]] = {}
        self._above: dict[str, set[str]] = {}
        asked: set[str] = set()
        cells = {*codes, *(_split(code)[1] for code in codes)}
        while cells:
            asked |= cells
            found = rows.filter(_CODE.is_in(list(cells))).group_by("code").agg(_ANCESTOR.unique())
            parents = dict(found.collect().iter_rows())
            self._parents |= parents
            cells = {cell for some in parents.values() for cell in some} - asked
        self._cells = {*self._parents, *(cell for some in self._parents.values() for cell in some)}

    def _cell(self, name: str) -> tuple[str, str]:
        """The family that the table leaves out, and how it writes this code."""
        return ("", name) if name in self._cells else _split(name)

    def _closure(self, cell: str) -> set[str]:
        if cell not in self._above:
            found: set[str] = set()
            level = {cell}
            while level := {up for one in level for up in self._parents.get(one, ())} - found:
                found |= level
            self._above[cell] = found - {cell}
        return self._above[cell]

    def _nearest_first(self, cells: Iterable[str]) -> list[str]:
        return sorted(cells, key=lambda cell: (-len(self._closure(cell)), cell))

    def ancestors(self, name: str) -> list[str]:
        family, cell = self._cell(name)
        return [_in_family(family, up) for up in self._nearest_first(self._closure(cell))]

    def descendants(self, entries: Sequence[str], limit: int) -> dict[str, str]:
        """The nearest of these entries for the codes of the whole table, or the closest of them."""
        spelled = {
            entry: found for entry in entries if (found := self._cell(entry))[1] in self._cells
        }
        placed: dict[str, str] = {}
        for family in sorted({family for family, _ in spelled.values()}, reverse=True):
            own = {cell: e for e, (other, cell) in spelled.items() if other in (family, "")}
            cells = self._nearest_first(own)
            for cell, rank in self._ranks_below(cells).head(limit).iter_rows():
                placed.setdefault(_in_family(family, cell), own[cells[rank]])
        return placed

    def _ranks_below(self, cells: list[str]) -> pl.DataFrame:
        """Each other code below one of these cells, with the least index of such a cell."""
        news = pl.DataFrame({"code": cells}).with_row_index("rank").select("code", "rank")
        best = news.clear()
        while len(news):
            reached = self._rows.join(news.lazy().rename({"code": "ancestor"}), "ancestor")
            ranks = reached.filter(~_CODE.is_in(cells)).group_by("code").agg(pl.min("rank"))
            better = pl.concat([best, ranks.collect()]).group_by("code").min()
            news, best = better.join(best, ["code", "rank"], "anti"), better
        return best.sort("rank", "code")
