"""Fits a mapping to the files at hand, and collects everything that does not fit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

import polars as pl

from ehrpipe.config.convert import Keys, suggestion
from ehrpipe.config.layers import Layer
from ehrpipe.config.mapping import Ancestors, Columns, Descriptions, Events, Source, Splits, Table
from ehrpipe.errors import DataError, EhrpipeError, UsageError
from ehrpipe.sources.cells.dialect import Dialect
from ehrpipe.sources.cells.filters import spellings
from ehrpipe.sources.databases.fhir import is_ndjson
from ehrpipe.sources.databases.query import Query, TableMissingError, query_part
from ehrpipe.sources.databases.snapshot import Limits
from ehrpipe.sources.fields import code_needs, empty_cells, matching, needs, with_defaults
from ehrpipe.sources.files.decoding import check_encoding
from ehrpipe.sources.files.folders import loose_file
from ehrpipe.sources.files.table_names import (
    base_name,
    left_out,
    look_alike,
    match_files,
    table_key,
)
from ehrpipe.sources.files.workbooks import without_notes
from ehrpipe.sources.parts import (
    LINE,
    MALFORMED,
    Header,
    Part,
    changed_during_read,
    column_key,
    empty_table,
    is_row_of_data,
)

Wanted = Sequence[tuple[str, Columns]]  # each config key, with the columns of which it needs one


@dataclass(frozen=True)
class BoundFile:
    """A part with its mapped columns. Two are equal if reading them gives the same rows."""

    name: str
    fingerprint: str
    header: Header
    keys: tuple[str, ...]  # the mapped columns that this file has
    file: Part = field(compare=False)
    stamp: str = field(compare=False)
    assumed_encoding: frozenset[str] = field(default=frozenset(), compare=False)  # under a query
    lists_landmarks: bool = field(default=False, compare=False)  # as a cohort file does

    @property
    def reads(self) -> tuple[str, ...]:
        """The names of the delivery's parts from which its rows come."""
        return self.file.reads if isinstance(self.file, Query) else (self.name,)

    def cells(self, missing_values: Sequence[str]) -> Iterator[pl.DataFrame]:
        return self.file.cells(self.header, self.keys, missing_values)

    def listed_cells(self, missing_values: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Of a list of codes, which has no ledger to count a faulty row."""
        for cells in self.cells(missing_values):
            check_encoding(cells, self.file, self.header)
            self.refuse_broken(cells.filter(MALFORMED))
            yield cells

    def refuse_broken(self, rows: pl.DataFrame) -> None:
        if len(rows):
            raise UsageError(
                f"{self.name}, line {rows[LINE][0]}: a cell is missing or one too many. "
                "Correct the row."
            )

    def ensure_unchanged(self) -> None:
        if self.file.stamp() != self.stamp:
            raise changed_during_read(self.name)


@dataclass(frozen=True)
class Conventions:
    """What the source states about the cells of all its tables."""

    missing_values: tuple[str, ...]
    decimal: str
    time_zone: str | None
    century_from: int | None
    # Two-digit years depend on it, so a stage's key must.
    this_year: int = field(default_factory=lambda: date.today().year)


@dataclass(frozen=True)
class BoundTable:
    name: str
    table: Table
    files: tuple[BoundFile, ...]
    follow_up_column: str | None
    optional: bool
    conventions: Conventions
    crosswalk: BoundFile | None = None
    dictionary: tuple[BoundFile, ...] = ()
    # By column, what a model's training data settled. It decides where these files do not.
    dialects: dict[str, Dialect] = field(default_factory=dict)
    hierarchy: tuple[BoundFile, ...] = ()  # the table of its codes' ancestors
    needs_hierarchy: bool = False  # the user named that table, and no preset or model
    is_one_subject: bool = False  # then its cells are too few to outvote the model's dialects
    is_settled: bool = False  # then `dialects` are the whole delivery's, and no cell votes

    @property
    def missing_values(self) -> list[str]:
        return spellings(empty_cells(self.table, self.conventions.missing_values))

    def with_files(self, change: Callable[[BoundFile], BoundFile]) -> "BoundTable":
        return replace(
            self,
            files=tuple(map(change, self.files)),
            crosswalk=self.crosswalk and change(self.crosswalk),
            dictionary=tuple(map(change, self.dictionary)),
            hierarchy=tuple(map(change, self.hierarchy)),
        )

    @property
    def all_files(self) -> list[BoundFile]:
        return [*self.files, *self.dictionary, *self.hierarchy, *filter(None, [self.crosswalk])]

    def column_place(self, key: str) -> str:
        bound = next(bound for bound in self.files if key in bound.keys)
        name = next(name for name in bound.header.names if column_key(name) == key)
        return f'{bound.name}, column "{name}"'


@dataclass(frozen=True)
class Problem:
    check: str  # table_present, columns_present or file_readable
    table: str
    error: EhrpipeError


@dataclass
class Binding:
    limits: Limits = field(default_factory=Limits)
    tables: dict[str, BoundTable] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)  # optional tables with no file
    problems: list[Problem] = field(default_factory=list)
    columns_needed: dict[str, int] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)  # by stamp: a zip is hashed once
    unread: list[str] = field(default_factory=list)  # every delivered file that gives no row
    unread_parts: dict[str, list[str]] = field(default_factory=dict)  # those like a table's own


def bind(
    source: Source,
    files: Sequence[Part],
    layer: Callable[[Keys], Layer],
    dialects: Mapping[str, dict[str, Dialect]] | None = None,
) -> Binding:
    """`dialects` are those that a model stores, by table."""
    binding = Binding(Limits(source.timeout_minutes, source.max_extract_gb))
    binders = [
        _TableBinder(binding, files, layer, source, name, with_defaults(table, source))
        for name, table in source.tables.items()
    ]
    for binder in binders:
        binder.bind((dialects or {}).get(binder.name, {}))
    used = (bound for table in binding.tables.values() for bound in table.all_files)
    read = {name for bound in used for name in bound.reads}
    unread = [file for file in files if file.name not in read]
    binding.unread = [file.name for file in unread]
    for binder in binders:
        if binder.name in binding.tables:
            binder.refuse_left_out(unread)
    return binding


def bind_whole(file: Part, wanted: Sequence[str], encoding: str | None = None) -> BoundFile:
    """A small list that comes with the config, with all of its columns."""
    before = file.stamp()
    header = file.header(wanted, encoding)
    if not header.names:
        raise empty_table(file.name)
    keys = dict.fromkeys(column_key(name) for name in header.names)
    return BoundFile(file.name, file.fingerprint(), header, tuple(keys), file, before)


def _failed_check(error: EhrpipeError) -> str:
    return "table_present" if isinstance(error, UsageError) else "file_readable"


@dataclass(frozen=True)
class _TableBinder:
    binding: Binding
    files: Sequence[Part]
    layer: Callable[[Keys], Layer]
    source: Source
    name: str
    table: Table

    @property
    def keys(self) -> Keys:
        """Where the table stands in the config."""
        if isinstance(self.table, Events):
            return ("source", "events", self.name)
        if self.name == "follow_up":
            return ("source", "follow_up_ends", "periods")
        return ("task" if self.name == "landmarks" else "source", self.name)

    def place(self, key: str) -> str:
        keys = ("source", "follow_up_ends") if key == "follow_up" else (*self.keys, key)
        if key in ("subject_id", "visit_id") and not self.layer(keys).gives(keys):
            keys = ("source", key)
        return f"{self.layer(keys).origin}, {'.'.join(keys)}"

    def note(self, check: str, error: EhrpipeError) -> None:
        self.binding.problems.append(Problem(check, self.name, error))

    def bind(self, dialects: dict[str, Dialect]) -> None:
        table, source = self.table, self.source
        # A preset lists every table its format can have. A user's own mapping means what it says.
        may_lack = isinstance(table, Events) or self.name in ("deaths", "follow_up")
        optional = (
            may_lack and self.layer((*self.keys, "query" if table.query else "file")).folder is None
        )
        optional |= isinstance(table, Splits | Events) and table.optional
        follow_up = source.follow_up_ends
        column = follow_up.at if follow_up.rule == "column" and self.name == "subjects" else None
        wanted = [(key, columns) for key, columns in needs(table, column) if columns]
        try:
            found = self.parts(table, wanted, "file", optional=optional)
            if not found:
                self.binding.absent.append(self.name)
                return
            walk = table.crosswalk if isinstance(table, Events) else None
            crosswalk = self.require(walk, "crosswalk")[0] if walk else None
        except (UsageError, DataError) as error:
            self.note(_failed_check(error), error)
            return
        self.binding.columns_needed[self.name] = len(found) * len({names for _, names in wanted})
        problems = len(self.binding.problems)
        try:
            files = [self.columns(file, wanted, self.note) for file in dict.fromkeys(found)]
            if not any(file.header.names for file in files):
                raise empty_table(found[0].name)
            bound = BoundTable(
                self.name,
                table,
                tuple(file for file in files if file.header.names),  # Spark leaves empty parts
                column,
                optional,
                Conventions(
                    source.missing_values, source.decimal, source.time_zone, source.century_from
                ),
                bind_whole(crosswalk, ("from", "to"), source.encoding) if crosswalk else None,
                self.aid("descriptions"),
                dialects,
                self.aid("ancestors"),
                self.is_own("ancestors"),
            )
        except DataError as error:
            self.note("file_readable", error)
            return
        if len(self.binding.problems) == problems:
            self.binding.tables[self.name] = bound

    def refuse_left_out(self, unread: Sequence[Part]) -> None:
        table, files = self.table, self.binding.tables[self.name].files
        # FHIR files go by their contents, so there a name that is alike means nothing.
        own = [name for bound in files for name in bound.reads if not is_ndjson(name)]
        alike = look_alike(unread, own, table.file)
        self.binding.unread_parts[self.name] = [file.name for file in alike]
        by_name = {file.name: file for file in self.files}
        parts = [by_name[name] for name in own if name in by_name]
        if other := left_out(alike, parts, table.file, () if table.query else files[0].keys):
            error = UsageError(
                f"{self.layer(self.keys).origin}, {'.'.join(self.keys)}: {other.name} looks like a "
                "part of this table, but would not be read, and is no copy of a file that is. Move "
                "it out of the data, or list in `file` the files to read, each with its folder and "
                "ending."
            )
            self.note("table_present", error)
            del self.binding.tables[self.name]

    def parts(
        self, spec: Table | Descriptions | Ancestors, wanted: Wanted, key: str, *, optional: bool
    ) -> list[Part]:
        """What its `file` or `query` stands for. Only an optional table may have no parts."""
        mapped = [column for _, columns in wanted for column in columns]
        if spec.query is None:
            if optional and not any(self.find(pattern, key) for pattern in spec.file):
                return []
            found = [file for pattern in spec.file for file in self.require(pattern, key)]
            return without_notes(found, mapped)
        name = f"the query for {self.name}" + ("" if key == "file" else f" ({key})")
        try:
            return [query_part(name, spec.query, self.files, self.source, mapped)]
        except TableMissingError:
            if optional:
                return []
            raise

    def find(self, pattern: str, key: str) -> list[Part]:
        found = match_files(self.files, pattern, self.place(key))
        folder = self.layer((*self.keys, key, "file")).folder
        # Splits, cohorts and tables of codes may lie with the config. Records must be in the data.
        is_aid = key in ("crosswalk", "ancestors") or self.name in ("splits", "landmarks")
        path = (folder or Path()) / pattern
        if ((folder and is_aid) or Path(pattern).is_absolute()) and path.is_file():
            return [loose_file(path)]
        return found

    def require(self, pattern: str, key: str) -> list[Part]:
        if found := self.find(pattern, key):
            return found
        names = {base_name(file.name) for file in self.files}
        remedy = suggestion(table_key(pattern), names) or "Add the file, or correct the mapping."
        raise UsageError(f'{self.place(key)}: the data holds no table "{pattern}". {remedy}')

    def columns(
        self, file: Part, wanted: Wanted, note: Callable[[str, EhrpipeError], None]
    ) -> BoundFile:
        before = file.stamp()
        needed = {columns: key for key, columns in wanted}
        mapped = [column for columns in needed for column in columns]
        header = file.header(mapped, self.source.encoding)
        available = [column_key(name) for name in header.names]
        found = {
            columns: [key for name in columns for key in matching(column_key(name), available)]
            for columns in needed
        }
        keys = tuple(dict.fromkeys(key for hits in found.values() for key in hits))
        if not keys and header.delimiter and is_row_of_data(header.names):
            problem = "has no header line. Export it with the names of its columns."
            note("columns_present", UsageError(f"{self.place('file')}: {file.name} {problem}"))
            found = {}
        for columns, hits in found.items() if header.names else ():
            twice = [key for key in hits if available.count(key) > 1]
            if twice:
                problem = f'has two columns "{twice[0]}". Remove or rename one.'
            elif not hits and not all(name.endswith("?") for name in columns):
                names = header.names if keys else ()  # with no known name, it may be a row of data
                remedy = suggestion(columns[0], names) or "Export it, or correct the mapping."
                if header.delimiter and not columns[0].isascii() and not self.source.encoding:
                    remedy += " If the file is not UTF-8, set source.encoding."
                either = '" or "'.join(columns)
                problem = f'has no column "{either}". {remedy}'
            else:
                continue
            place = self.place(needed[columns])
            note("columns_present", UsageError(f"{place}: {file.name} {problem}"))
        fingerprints = self.binding.fingerprints
        if before not in fingerprints:
            fingerprints[before] = file.fingerprint()
        bound = BoundFile(file.name, fingerprints[before], header, keys, file, before)
        return replace(bound, lists_landmarks=self.name == "landmarks")

    def is_own(self, key: str) -> bool:
        """Whether the user named the table under this key."""
        origins = ((*self.keys, key, origin) for origin in ("file", "query"))
        return any(self.layer(keys).gives(keys) and self.layer(keys).folder for keys in origins)

    def aid(self, key: str) -> tuple[BoundFile, ...]:
        """The table of `descriptions` or `ancestors`. A preset's that does not fit is skipped."""
        spec: Descriptions | Ancestors | None = getattr(self.table, key, None)
        if spec is None or not (spec.file or spec.query):
            return ()
        other = [spec.text] if isinstance(spec, Descriptions) else code_needs(spec.ancestor)
        wanted = [(key, columns) for columns in (*code_needs(spec.code), *other)]
        is_own, misfits = self.is_own(key), list[EhrpipeError]()
        note = self.note if is_own else lambda _, error: misfits.append(error)
        try:
            found = self.parts(spec, wanted, key, optional=not is_own)
            bound = [self.columns(file, wanted, note) for file in found]
        except (UsageError, DataError) as error:
            note(_failed_check(error), error)
            return ()
        return () if misfits else tuple(file for file in bound if file.header.names)
