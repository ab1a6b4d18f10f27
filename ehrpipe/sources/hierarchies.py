"""What a delivery and its mapping say of the codes' ancestors. links: a table of them, as read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
import pyarrow.parquet as pq

from ehrpipe.config.mapping import PLACEHOLDER, Events, Source
from ehrpipe.engine.stage import stage
from ehrpipe.sources.binding import Binding, BoundFile
from ehrpipe.sources.cells.code_templates import code_from
from ehrpipe.sources.fields import as_template
from ehrpipe.store.entries import Entry
from ehrpipe.tensors.hierarchy import Rule

if TYPE_CHECKING:
    from ehrpipe.engine.executor import Executor

_FILE = "links.parquet"
_NO_LINKS = pl.DataFrame(schema={"code": pl.String, "ancestor": pl.String})


@dataclass(frozen=True)
class LinkTable:
    """A table of ancestors, and all that decides how its cells are read."""

    files: tuple[BoundFile, ...]
    code: tuple[str, ...]
    ancestor: tuple[str, ...]
    strip_dots: bool
    missing_values: tuple[str, ...]

    def blocks(self) -> Iterator[pl.DataFrame]:
        """A row with an empty cell, as a root has, links nothing."""
        spelling = Events(file=("",), code=self.code, strip_dots=self.strip_dots)
        yield _NO_LINKS
        for bound in self.files:
            header = replace(bound.header, spreads_lists=True)
            for cells in replace(bound, header=header).listed_cells(self.missing_values):
                yield cells.select(
                    code=code_from(cells.schema, self.code, spelling),
                    ancestor=code_from(cells.schema, self.ancestor, spelling),
                ).filter(pl.col("code") != pl.col("ancestor"))
            bound.ensure_unchanged()


@stage(version=1)
def links(folder: Path, table: LinkTable) -> None:
    with pq.ParquetWriter(folder / _FILE, _NO_LINKS.to_arrow().schema) as writer:
        for block in table.blocks():
            writer.write_table(block.to_arrow())


@dataclass(frozen=True)
class Links:
    """One block's table of ancestors."""

    block: str
    starts: tuple[str, ...]  # of the codes that it is for
    rows: Entry[None] | pl.DataFrame
    is_private: bool
    is_required: bool  # the user named it, so it must fit the block's codes

    def scan(self) -> pl.LazyFrame:
        if isinstance(self.rows, Entry):
            return pl.scan_parquet(self.rows.path(_FILE), glob=False)
        return self.rows.lazy()


@dataclass(frozen=True)
class Hierarchies:
    rules: tuple[Rule, ...] = ()  # none, unless a block has ancestors
    tables: tuple[Links, ...] = ()


def _rules(name: str, block: Events) -> Iterator[Rule]:
    spec = block.ancestors
    for template in map(as_template, block.code):
        rule = Rule(PLACEHOLDER.split(template)[0], template.count("//"))
        if spec and "{" in template and template.startswith(spec.only):
            is_procedure = spec.system == "icd" and "proc" in name.lower()
            system = "icd_procedures" if is_procedure else spec.system
            rule = replace(rule, system=system, prefix_lengths=spec.prefix_lengths)
        yield rule


def _needed(rules: Sequence[Rule]) -> tuple[Rule, ...]:
    """A rule that gives no ancestors is kept only to shield its codes from a wider one."""
    giving = [rule for rule in rules if rule.system or rule.prefix_lengths]
    starts = tuple(rule.start for rule in giving)
    return tuple(dict.fromkeys([*giving, *(r for r in rules if r.start.startswith(starts))]))


def links_of(source: Source, binding: Binding, run: "Executor | None", name: str) -> list[Links]:
    """One block's table, if it has one, whether or not the block is an input."""
    block = replace(source.events[name], input=True)
    return list(hierarchies(replace(source, events={name: block}), binding, run).tables)


def hierarchies(source: Source, binding: Binding, run: "Executor | None") -> Hierarchies:
    """With no executor the tables are held in memory. One that several blocks name is read once."""
    rules, tables, read = list[Rule](), list[Links](), dict[LinkTable, Entry[None] | pl.DataFrame]()
    for name, block in source.events.items():
        if name not in binding.tables or block.static or not block.input:
            continue
        own, bound, spec = list(_rules(name, block)), binding.tables[name], block.ancestors
        rules += own
        if not (spec and (bound.hierarchy or bound.needs_hierarchy)):
            continue
        table = LinkTable(
            bound.hierarchy, spec.code, spec.ancestor, block.strip_dots, source.missing_values
        )
        if table not in read:
            read[table] = run.one(links(table).of(name)) if run else pl.concat(table.blocks())
        starts = tuple(rule.start for rule in own if rule.start.startswith(spec.only))
        tables.append(Links(name, starts, read[table], spec.private, bound.needs_hierarchy))
    return Hierarchies(_needed(rules), tuple(tables))
