"""A delivery cut down to one subject's rows, which are then read as any others are.

A database sends little else. Of frames and Parquet files, the IDs are read first and the other
columns only around the rows that match. Anything else is read whole. In each case, the rows are
chosen by their IDs as `RowReader` will type them.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from ehrpipe.config.mapping import Columns, Events
from ehrpipe.errors import UsageError
from ehrpipe.sources.binding import Binding, BoundFile, BoundTable
from ehrpipe.sources.cells.text import exact_text, first_text, without_float_ending
from ehrpipe.sources.cells.typed_columns import typed_cells
from ehrpipe.sources.databases.snapshot import Frame, LivePart, Snapshot, cells_within, extract
from ehrpipe.sources.databases.sql import Read, Relation
from ehrpipe.sources.files.decoding import check_encoding
from ehrpipe.sources.files.folders import SourceFile
from ehrpipe.sources.files.object_stores import local
from ehrpipe.sources.parts import LINE, OF_OTHERS, Header, column_key
from ehrpipe.sources.reading import surveyed

_IDS_PER_QUERY = 300  # SQL Server takes 2,100 parameters, and SQLite 1,000 terms


@dataclass(frozen=True, eq=False)
class Chosen:
    """A `Part` that holds some of another's cells."""

    name: str
    columns: tuple[str, ...]
    blocks: tuple[pl.DataFrame, ...] = field(repr=False)
    size = 0

    def header(self, wanted: Collection[str] = (), encoding: str | None = None) -> Header:
        return Header(self.columns, sum(map(len, self.blocks)))

    def cells(
        self, header: Header, keys: Sequence[str], missing_values: Sequence[str]
    ) -> Iterator[pl.DataFrame]:
        return iter(self.blocks)

    def fingerprint(self) -> str:
        return hashlib.sha256("".join(b.write_csv() for b in self.blocks).encode()).hexdigest()

    def stamp(self) -> str:
        return "chosen"


def _ids(cells: pl.DataFrame, columns: Columns) -> pl.Series:
    texts = cells.with_columns(exact_text(cells[k]) for k in map(column_key, columns) if k in cells)
    return without_float_ending(texts.with_columns(ID=first_text(texts.schema, columns))["ID"])


def names_one_subject(table: BoundTable) -> bool:
    columns, found = table.table.subject_id, set[str]()
    for file in table.files:
        for cells in replace(file, keys=_keys_in(file, columns)).cells(table.missing_values):
            found.update(_ids(cells, columns).drop_nulls().unique().head(2))
            if len(found) > 1:
                return False
    return bool(found)


def _keys_in(file: BoundFile, columns: Columns) -> tuple[str, ...]:
    return tuple(key for key in dict.fromkeys(map(column_key, columns)) if key in file.keys)


def _ids_in(table: BoundTable, columns: Columns) -> set[str]:
    blocks = (cells for file in table.files for cells in file.cells(()))
    return {one for cells in blocks for one in _ids(cells, columns).drop_nulls()}


@dataclass(frozen=True)
class _Search:
    """For the rows of a table that have one of these IDs in the first filled of these columns."""

    table: BoundTable
    columns: Columns
    ids: Sequence[str] = field(repr=False)
    snapshot: Snapshot

    def _matching(self, cells: pl.DataFrame) -> pl.DataFrame:
        return cells.filter(_ids(cells, self.columns).is_in(self.ids))

    def in_file(self, whole: BoundFile) -> BoundFile:
        bound = replace(whole, file=local(whole.file, self.snapshot))
        is_possible = self.ids and _keys_in(bound, self.columns)
        blocks = list(
            filter(len, map(self._matching, self._candidates(bound) if is_possible else ()))
        )
        assumed = {
            key for cells in blocks for key in check_encoding(cells, bound.file, bound.header)
        }
        whole.ensure_unchanged()
        return _holding(replace(whole, assumed_encoding=frozenset(assumed)), blocks)

    def _candidates(self, bound: BoundFile) -> Iterator[pl.DataFrame]:
        keys, missing = _keys_in(bound, self.columns), self.table.missing_values
        part, header = bound.file, bound.header
        if isinstance(part, Relation):
            columns, id_columns = tuple(header.names_of(bound.keys)), tuple(header.names_of(keys))
            for start in range(0, len(self.ids), _IDS_PER_QUERY):
                some = replace(self, ids=self.ids[start : start + _IDS_PER_QUERY])
                read = Read(part.name, part.sql, columns, id_columns, tuple(some.ids))
                batches = part.database.batches(read, self.snapshot)
                yield from map(some._matching, typed_cells(part.name, batches, missing))
        elif isinstance(part, Frame):
            lines = self._lines(replace(bound, keys=keys), missing)
            for cells in part.rows_at(lines - 1).cells(header, bound.keys, missing):
                yield cells.with_columns(lines.gather(cells[LINE] - 1))
        elif type(part) is SourceFile and not header.delimiter:  # Parquet
            lines = self._lines(replace(bound, keys=keys), missing)
            yield from part.cells(replace(header, only_lines=tuple(lines)), bound.keys, missing)
        else:
            yield from cells_within(self.snapshot, part, header, bound.keys, missing)

    def _lines(self, bound: BoundFile, missing: Sequence[str]) -> pl.Series:
        found = (self._matching(cells)[LINE] for cells in bound.cells(missing))
        return pl.concat([pl.Series(LINE, [], pl.UInt32), *found])

    def found(self) -> BoundTable:
        files = tuple(map(self.in_file, self.table.files))
        return replace(self.table, files=files, is_one_subject=True)


def _holding(bound: BoundFile, blocks: Sequence[pl.DataFrame]) -> BoundFile:
    part = Chosen(bound.name, bound.header.names, tuple(blocks))
    header = replace(bound.header, rows=part.header().rows)
    return replace(
        bound, file=part, header=header, fingerprint=part.fingerprint(), stamp=part.stamp()
    )


def _with_others(own: BoundTable, search: _Search, subject: str) -> BoundTable:
    """Adds the visits of other subjects that the search finds, marked to be set aside."""
    files = []
    for chosen, whole in zip(own.files, search.table.files, strict=True):
        blocks = list(chosen.cells(()))
        for cells in search.in_file(whole).cells(()):
            others = cells.filter(_ids(cells, own.table.subject_id).ne_missing(subject))
            blocks += [others.with_columns(pl.lit(True).alias(OF_OTHERS))] if len(others) else []
        files.append(_holding(chosen, blocks))
    return replace(own, files=tuple(files))


def _spelled_as_in_batch(own: BoundTable, whole: BoundTable, snapshot: Snapshot) -> BoundTable:
    """`01/02/2024` means what the other subjects' dates say, whatever the model was trained on."""

    def at_hand(bound: BoundFile) -> BoundFile:
        part = local(bound.file, snapshot)
        if isinstance(part, LivePart) and not isinstance(part, Frame):  # frames stay off the disk
            part = extract(part, bound.header.names_of(bound.keys), snapshot)
        return replace(bound, file=part)

    if not surveyed(own).needs_other_rows:
        return own
    survey = surveyed(replace(whole, files=tuple(map(at_hand, whole.files))))
    return replace(own, dialects=survey.settle(whole.column_place), is_settled=True)


def of_one_subject(binding: Binding, subject: str, snapshot: Snapshot) -> Binding:
    whole = binding.tables
    if any(isinstance(table.files[0].file, Chosen) for table in whole.values()):
        return binding
    if "\0" in subject or subject.encode(errors="replace").decode() != subject:
        raise _unknown_subject()
    subject = without_float_ending(pl.Series([subject.strip()])).item()
    tables = {}
    for name, bound in whole.items():
        if bound.table.subject_id:
            tables[name] = _Search(bound, bound.table.subject_id, [subject], snapshot).found()
            if name == "subjects" and not any(file.header.rows for file in tables[name].files):
                raise _unknown_subject()
    visit_id: Columns = getattr(whole["visits"].table, "visit_id", ()) if "visits" in whole else ()
    own = _ids_in(tables["visits"], visit_id) if visit_id else set()
    # Another subject's visit decides whether an event is used, if the event names that visit.
    named: set[str] = set()
    for name, bound in whole.items():
        if isinstance(block := bound.table, Events) and block.subject_from_visit:
            tables[name] = _Search(bound, block.visit_id, sorted(own), snapshot).found()
            named |= own
        elif isinstance(block, Events) and block.visit_id:
            named |= _ids_in(tables[name], block.visit_id) - own
    if visit_id and named:
        search = _Search(whole["visits"], visit_id, sorted(named), snapshot)
        tables["visits"] = _with_others(tables["visits"], search, subject)
    tables = {name: _spelled_as_in_batch(tables[name], whole[name], snapshot) for name in whole}
    return replace(binding, tables=tables)


def _unknown_subject() -> UsageError:
    return UsageError(
        "--subject: the table of subjects has no row with that ID. Give it as the data spells it, "
        "with any zeros in front and in the same case."
    )
