"""One table's cells as typed rows: the mapped fields, with `file`, `line` and `reason`.

A time `x` comes with `x_is_date`, and those that may be compared by the hour with `x_offset`.
Side-by-side codes and crosswalks can give one line several rows.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import polars as pl

from ehrpipe.config.mapping import PLACEHOLDER, Events, Periods, Subjects, Time, Visits
from ehrpipe.sources.binding import BoundTable
from ehrpipe.sources.codes import code_from, cross, is_damaged, is_unmapped
from ehrpipe.sources.connectors.decoding import decoded, wrong_encoding
from ehrpipe.sources.connectors.parts import LINE, MALFORMED, ROWS_PER_BLOCK, column_key
from ehrpipe.sources.dialect import Dialect, Survey
from ehrpipe.sources.fields import as_template, flag_fields, matching, text_fields, time_fields
from ehrpipe.sources.filters import meanings, near_misses, passes, spellings
from ehrpipe.sources.reasons import IS_KEPT, Reason, first_reason, has_reason
from ehrpipe.sources.sexes import read_sexes
from ehrpipe.sources.text import (
    EXPONENT_FORM,
    as_codes,
    blanked,
    exact_text,
    first_text,
    has_marks,
    without_float_ending,
)
from ehrpipe.sources.time_fields import TimeReader, age_as_read, is_top_coded
from ehrpipe.sources.times import choose, no_times
from ehrpipe.sources.values import as_category, is_doubtful, no_values, parse_values
from ehrpipe.threads import one_ahead

_FILE = "FILE"
_USED = "USED"  # neither malformed nor filtered
_IDS = ("subject_id", "visit_id")


@dataclass(frozen=True)
class Findings:
    rows: int
    counts: dict[str, int]  # what the checks of this table need
    dialects: dict[str, Dialect]  # by column


def read_rows(
    bound: BoundTable,
    write: Callable[[Iterator[pl.DataFrame]], object],
    crosswalk: pl.DataFrame | None = None,
) -> Findings:
    """Hands the table's blocks to `write`. A second call must replace what the first wrote."""
    survey = Survey(bound.dialects)
    reader = _RowReader(bound, survey, crosswalk)
    write(reader.blocks())
    reader.times.refuse_short_years()
    dialects = survey.settle(reader.place)
    if survey.changed_its_answer:
        reader = _RowReader(bound, survey, crosswalk)
        write(reader.blocks())
    counts = reader.counts
    # A word among a code's numbers is kept as a category, but is more likely a failed test.
    counts["unreadable_values"] += sum(
        words for code, words in reader.words.items() if words < reader.numbers[code]
    )
    return Findings(counts.pop("rows", 0), dict(sorted(counts.items())), dialects)


@dataclass
class _RowReader:
    bound: BoundTable
    survey: Survey
    crosswalk: pl.DataFrame | None
    counts: Counter[str] = field(default_factory=Counter)
    numbers: Counter[str] = field(default_factory=Counter)  # results, by code
    words: Counter[str] = field(default_factory=Counter)

    @cached_property
    def times(self) -> TimeReader:
        return TimeReader(self.bound, self.survey, self.counts, self.place)

    def place(self, key: str) -> str:
        bound = next(bound for bound in self.bound.files if key in bound.keys)
        name = next(name for name in bound.header.names if column_key(name) == key)
        return f'{bound.name}, column "{name}"'

    def blocks(self) -> Iterator[pl.DataFrame]:
        """At least one block, so that an empty table still has its columns."""
        own = {LINE: pl.UInt32, MALFORMED: pl.Boolean, _FILE: pl.UInt32}
        is_empty = True
        for cells in one_ahead(self._cells()):
            is_empty = False
            self.counts["rows"] += len(cells)
            yield self._rows(cells)
        if is_empty:
            yield self._rows(
                pl.DataFrame(schema=dict.fromkeys(self.bound.files[0].keys, pl.String) | own)
            )

    def _cells(self) -> Iterator[pl.DataFrame]:
        """Small files share a block, since typing one costs the same however few rows it has."""
        missing = spellings(self.bound.conventions.missing_values)
        waiting: list[pl.DataFrame] = []
        rows = 0
        for index, bound in enumerate(self.bound.files):
            for cells in bound.cells(missing):
                for key in (key for key, dtype in cells.schema.items() if dtype == pl.Binary):
                    if stated := bound.header.encoding:
                        raise wrong_encoding(bound.name, stated)
                    self.survey.ask(key, "encoding", {"cp1252": 1})
                cells = decoded(cells, bound.name, missing)
                cells = cells.with_columns(pl.lit(index, pl.UInt32).alias(_FILE))
                if waiting and cells.schema != waiting[0].schema:
                    yield pl.concat(waiting, rechunk=True)
                    waiting, rows = [], 0
                waiting.append(cells)
                rows += len(cells)
                if rows >= ROWS_PER_BLOCK // 4:
                    yield pl.concat(waiting, rechunk=True)
                    waiting, rows = [], 0
        if waiting:
            yield pl.concat(waiting, rechunk=True)

    def _code_keys(self, cells: pl.DataFrame) -> list[str]:
        """The columns whose cells become part of a code."""
        table = self.bound.table
        if not isinstance(table, Events):
            return []
        named = [c for template in table.code for c in PLACEHOLDER.findall(as_template(template))]
        keys = (
            k for name in (*named, *table.each) for k in matching(column_key(name), cells.columns)
        )
        return [key for key in dict.fromkeys(keys) if key == key.lower()]

    def _rows(self, cells: pl.DataFrame) -> pl.DataFrame:
        table, codes = self.bound.table, self._code_keys(cells)
        fields = text_fields(table)
        named = (*fields.get("kind", ()), *fields.get("unit", ()), *getattr(table, "category", ()))
        coded = [key for key in dict.fromkeys((*codes, *map(column_key, named))) if key in cells]
        ids = [column_key(column) for name in _IDS for column in fields.get(name, ())]
        cells = cells.with_columns(exact_text(cells[key]) for key in {*coded, *ids} if key in cells)
        marked = [key for key in coded if has_marks(cells[key])]
        cells = cells.with_columns(as_codes(cells[key], self.survey) for key in marked)
        schema = cells.schema
        used = ~pl.col(MALFORMED) & passes(schema, table.where, codes)
        cells = cells.with_columns(used.alias(_USED))
        self.counts["filter_cells"] += len(cells) * len(table.where)
        self.counts["filter_near_misses"] += near_misses(cells, table.where, codes)
        rows = cells.select(
            line=LINE,
            reason=pl.coalesce(
                Reason.MALFORMED_ROW.where(pl.col(MALFORMED)),
                Reason.FILTERED.where(~pl.col(_USED)),
            ),
            **{name: first_text(schema, columns) for name, columns in fields.items()},
            file=_FILE,
        )
        for name in _IDS:
            if name in rows and has_marks(rows[name]):
                damaged = Reason.DAMAGED_ID.where(pl.col(name).str.contains(f"^{EXPONENT_FORM}"))
                rows = rows.with_columns(
                    first_reason("reason", damaged), without_float_ending(rows[name])
                )
        for name, time in time_fields(table, self.bound.follow_up_column).items():
            rows = self._with_time(rows, cells, name, time)
        for name, tests in flag_fields(table).items():
            is_set = ~pl.col(MALFORMED) & passes(schema, tests, ()) & bool(tests)
            rows = rows.with_columns(cells.select(is_set.alias(name)))
        if isinstance(table, Subjects):
            sexes, unclear = read_sexes(rows["sex"], table.sex)
            self.counts["sexes"] += rows["sex"].filter(cells[_USED]).count()
            self.counts["unclear_sex"] += int((unclear & cells[_USED]).sum())
            ages = {
                "birth_age": age_as_read(schema, table.birth),
                "is_top_age": is_top_coded(schema, table.birth),
            }
            rows = rows.with_columns(sexes, *cells.with_columns(**ages).select(*ages))
        if isinstance(table, Events):
            return self._events(rows, cells, table, marked=bool(set(marked) & set(codes)))
        return rows

    def _with_time(
        self, rows: pl.DataFrame, cells: pl.DataFrame, name: str, time: Time | None
    ) -> pl.DataFrame:
        table = self.bound.table
        # A visit that is filtered out may still be the only record of a death.
        skipped = (
            cells[MALFORMED] if name == "death" and isinstance(table, Visits) else ~cells[_USED]
        )
        if time is None:
            parsed = no_times(len(cells)).with_columns(given=False)
        else:
            parsed = self.times.read(cells, name, time, skipped)
        unreadable = pl.lit(parsed["given"] & parsed["time"].is_null())
        unreadable &= ~has_reason(Reason.FILTERED)
        rows = rows.with_columns(
            parsed["time"].alias(name),
            parsed["is_date"].fill_null(False).alias(f"{name}_is_date"),
            first_reason("reason", Reason.UNREADABLE_TIME.where(unreadable)),
        )
        if time and name not in ("birth", "follow_up") and not isinstance(table, Periods):
            rows = rows.with_columns(parsed["offset"].alias(f"{name}_offset"))
        if name != "death":
            return rows
        return rows.with_columns(death_given=parsed["given"], death_span_days=parsed["span"])

    def _decimal(self, key: str, votes: Mapping[str, int]) -> str:
        stated = self.bound.conventions.decimal
        return self.survey.ask(key, "decimal", votes) if stated == "auto" else stated

    @cached_property
    def _has_semicolons(self) -> bool:
        """Spreadsheets part cells by semicolons in the countries that write 1.250 for 1250."""
        return any(bound.header.delimiter == ";" for bound in self.bound.files)

    def _values(self, cells: pl.DataFrame, block: Events) -> pl.DataFrame:
        values = no_values(len(cells))
        given = pl.repeat(False, len(cells), eager=True)
        for rank, key in enumerate(key for key in map(column_key, block.value) if key in cells):
            # Cells that an earlier column outranks still show how this one spells its numbers.
            column = blanked(cells[key], ~cells[_USED])
            more = parse_values(
                column, partial(self._decimal, key), dots_in_doubt=self._has_semicolons
            )
            values = choose(given, values, more) if rank else more
            given |= column.is_not_null()
        unread = values["value"].is_null() & values["value_text"].is_null()
        self.counts["values"] += int(given.sum())
        self.counts["unreadable_values"] += int((given & unread).sum())
        if not (block.operator.column or block.category):
            return values
        beside = cells.with_columns(
            SIGN=first_text(cells.schema, block.operator.column),
            CATEGORY=first_text(cells.schema, block.category),
        )
        sign, category, is_number = (
            pl.col("SIGN"),
            pl.col("CATEGORY"),
            pl.col("value").is_not_null(),
        )
        above = is_number & sign.is_in(meanings(block.operator.above))
        below = is_number & sign.is_in(meanings(block.operator.below))
        side = pl.when(above).then(1).when(below).then(-1)
        category = pl.when(~is_number & ~category.is_in(block.unmapped)).then(as_category(category))
        return values.hstack(beside.select("SIGN", "CATEGORY")).select(
            "value",
            value_bound=pl.coalesce("value_bound", side.cast(pl.Int8)),
            value_text=pl.coalesce(category, "value_text"),
        )

    def _tally(self, rows: pl.DataFrame) -> None:
        if rows["value_text"].count():  # blocks of plain numbers are spared the count
            numbers = rows["code"].filter(rows["value"].is_not_null())
            self.numbers.update(dict(numbers.value_counts().rows()))
            words = rows.select("code", "value_text").drop_nulls("value_text")
            doubtful = is_doubtful(words["value_text"])
            self.counts["unreadable_values"] += int(doubtful.sum())
            self.words.update(dict(words["code"].filter(~doubtful).value_counts().rows()))

    def _events(
        self, rows: pl.DataFrame, cells: pl.DataFrame, block: Events, *, marked: bool
    ) -> pl.DataFrame:
        """`marked`: a code may have passed through a float."""

        def coded(cells: pl.DataFrame, nothing: Reason) -> pl.DataFrame:
            found = cells.with_columns(
                CODE=code_from(cells.schema, block.code, block),
                UNMAPPED=is_unmapped(cells.schema, block),
                DAMAGED=is_damaged(cells.schema, block) if marked else False,
            )
            absent = pl.col("code").is_null()
            unmapped = pl.lit(found["UNMAPPED"])
            return rows.with_columns(code=found["CODE"]).with_columns(
                first_reason(
                    "reason",
                    Reason.DAMAGED_ID.where(pl.lit(found["DAMAGED"])),
                    Reason.UNMAPPED.where(absent & unmapped),
                    nothing.where(absent & ~unmapped),
                )
            )

        if block.value or block.category:
            rows = rows.hstack(self._values(cells, block))
        if block.each:
            names = [name for name in cells.columns if name not in (LINE, MALFORMED, _FILE, _USED)]
            keys = [key for name in block.each for key in matching(column_key(name), names)]
            wide = [coded(cells.with_columns(each=pl.col(key)), Reason.NO_CODE) for key in keys]
            # The first column stands for the line even if empty, so that no line vanishes.
            rows = pl.concat([wide[0], *(more.drop_nulls("code") for more in wide[1:])])
            rows = rows.sort("file", "line", maintain_order=True)
        else:
            rows = coded(cells, Reason.MISSING_CODE)
        if block.value and not block.category:
            self._tally(rows)
        if self.crosswalk is None:
            return rows
        known = cross(rows.filter(IS_KEPT).select("code").with_row_index(), self.crosswalk)
        self.counts["crosswalk_rows"] += known["index"].n_unique()
        self.counts["crosswalk_misses"] += int((~known["crossed"]).sum())
        return cross(rows, self.crosswalk).drop("crossed")
