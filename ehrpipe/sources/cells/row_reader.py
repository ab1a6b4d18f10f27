"""One table's cells as typed rows: the mapped fields, with `file`, `line` and `reason`.

A time `x` comes with `x_is_date`, and those that may be compared by the hour with `x_offset`.
Side-by-side codes and crosswalks can give one line several rows. Where codes are shortened or
crossed, `source_code` has them as they were before.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import polars as pl

from ehrpipe.config.mapping import PLACEHOLDER, Condition, Events, Periods, Subjects, Time, Visits
from ehrpipe.schemas.reasons import IS_KEPT, Reason, first_reason, has_reason
from ehrpipe.sources.binding import BoundTable
from ehrpipe.sources.cells.code_templates import code_from, cross, is_damaged, is_unmapped
from ehrpipe.sources.cells.dialect import Tally
from ehrpipe.sources.cells.filters import is_named, meanings, near_misses, passes, with_yes_and_no
from ehrpipe.sources.cells.sexes import read_sexes
from ehrpipe.sources.cells.text import (
    EXPONENT_FORM,
    as_codes,
    blanked,
    exact_text,
    first_text,
    has_marks,
    without_float_ending,
)
from ehrpipe.sources.cells.time_fields import TimeReader, age_as_read, is_top_coded
from ehrpipe.sources.cells.times import choose, no_times
from ehrpipe.sources.cells.values import as_category, is_doubtful, no_values, parse_values
from ehrpipe.sources.fields import (
    SODIUM,
    as_template,
    empty_cells,
    flag_fields,
    matching,
    sodium_columns,
    text_fields,
    time_fields,
)
from ehrpipe.sources.parts import LINE, MALFORMED, OF_OTHERS, column_key

FILE = "FILE"
_USED = "USED"  # neither malformed nor filtered
# `PROCEDURE//ICD/` of PROCEDURE//ICD//9//3893, `LAB/` of LAB//50912//mg/dL, `CPT4/` of CPT4/99213.
_FAMILY = r"^[^/]+/(/[A-Z][A-Z\d_]*/)?"
_IDS = ("subject_id", "visit_id")


@dataclass(frozen=True)
class RowReader:
    """Types the blocks of one table, and counts into its tally."""

    bound: BoundTable
    tally: Tally
    crosswalk: pl.DataFrame | None

    @cached_property
    def times(self) -> TimeReader:
        return TimeReader(self.bound, self.tally)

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

    def _without_sodium_for_nothing(self, cells: pl.DataFrame, block: Events) -> pl.DataFrame:
        """`NA` is a code only where the row has a result, and no other column to fall back on."""
        texts = [key for key, dtype in cells.schema.items() if dtype == pl.String]
        spelled = [key for key in texts if (cells[key] == SODIUM).any()]
        emptied = cells.with_columns(pl.col(spelled).replace(SODIUM, None))
        has_result = first_text(cells.schema, block.value).is_not_null()
        return emptied.with_columns(
            pl.when(has_result).then(cells[key]).otherwise(key).alias(key)
            for key in spelled
            if key in sodium_columns(block)
        )

    def rows(self, cells: pl.DataFrame) -> pl.DataFrame:
        table, codes = self.bound.table, self._code_keys(cells)
        missing = self.bound.conventions.missing_values
        if isinstance(table, Events) and empty_cells(table, missing) != missing:
            cells = self._without_sodium_for_nothing(cells, table)
        fields = text_fields(table)
        named = (*fields.get("kind", ()), *fields.get("unit", ()), *getattr(table, "category", ()))
        coded = [key for key in dict.fromkeys((*codes, *map(column_key, named))) if key in cells]
        ids = [column_key(column) for name in _IDS for column in fields.get(name, ())]
        cells = cells.with_columns(exact_text(cells[key]) for key in {*coded, *ids} if key in cells)
        marked = [key for key in coded if has_marks(cells[key])]
        cells = cells.with_columns(as_codes(cells[key], self.tally.survey) for key in marked)
        schema = cells.schema
        used = ~cells[MALFORMED] & passes(cells, table.where, codes)
        cells = cells.with_columns(used.alias(_USED))
        self.tally.counts["filter_cells"] += len(cells) * len(table.where)
        self.tally.counts["filter_near_misses"] += near_misses(cells, table.where, codes)
        rows = cells.select(
            line=LINE,
            reason=pl.coalesce(
                Reason.MALFORMED_ROW.where(pl.col(MALFORMED)),
                Reason.FILTERED.where(~pl.col(_USED)),
            ),
            **{name: first_text(schema, columns) for name, columns in fields.items()},
            file=FILE,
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
            rows = rows.with_columns(self._flag(cells, name, tests))
        if isinstance(table, Subjects):
            sexes, unclear = read_sexes(rows["sex"], table.sex, self.tally.survey)
            self.tally.counts["sexes"] += rows["sex"].filter(cells[_USED]).count()
            self.tally.counts.update(f"sex_{sex}" for sex in sexes.drop_nulls().unique())
            self.tally.counts["unclear_sex"] += int((unclear & cells[_USED]).sum())
            ages = {
                "birth_age": age_as_read(schema, table.birth),
                "is_top_age": is_top_coded(schema, table.birth),
            }
            rows = rows.with_columns(sexes, *cells.with_columns(**ages).select(*ages))
        if isinstance(table, Events):
            return self._events(rows, cells, table, marked=bool(set(marked) & set(codes)))
        if OF_OTHERS in cells:
            return rows.with_columns(reason=Reason.FILTERED.where(pl.lit(True)))
        return rows

    def _flag(self, cells: pl.DataFrame, name: str, tests: Mapping[str, Condition]) -> pl.Series:
        """False where there is no test, or the file has none of the columns that are tested."""
        can_tell = any(matching(column_key(column), cells.columns) for column in tests)
        if name == "at_discharge" and not can_tell:
            self.tally.counts["unknown_timing"] += len(cells)
        tests = {column: with_yes_and_no(test) for column, test in tests.items()}
        return (~cells[MALFORMED] & passes(cells, tests) & can_tell).alias(name)

    def _families(self, cells: pl.DataFrame) -> pl.Series | None:
        """The start of each row's code, if the row itself says what kind of event it is."""
        block = self.bound.table
        if not isinstance(block, Events) or block.each:
            return None
        template = as_template(block.code[0])
        start = template[: max(template.rfind("{"), 0)]
        if "{" in start:
            whole = replace(block, unmapped=(), strip_dots=False, prefix_length=None)
            return cells.with_columns(FAMILY=code_from(cells.schema, [start], whole))["FAMILY"]
        if not template.startswith("{"):
            return None
        codes = cells.with_columns(CODE=code_from(cells.schema, block.code, block))["CODE"]
        distinct = codes.unique()
        return codes.replace_strict(distinct, distinct.str.extract(_FAMILY, 0), default=None)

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
            parsed = self.times.read(cells, name, time, skipped, self._families(cells))
        unreadable = pl.lit(parsed["given"] & parsed["time"].is_null())
        unreadable &= ~has_reason(Reason.FILTERED)
        rows = rows.with_columns(
            parsed["time"].alias(name),
            parsed["is_date"].fill_null(False).alias(f"{name}_is_date"),
            first_reason("reason", Reason.UNREADABLE_TIME.where(unreadable)),
        )
        if time and name not in ("birth", "follow_up") and not isinstance(table, Periods):
            rows = rows.with_columns(parsed["offset"].alias(f"{name}_offset"))
        if time and time.delay and isinstance(table, Events):
            rows = rows.with_columns(parsed["sampled"])
        if name != "death":
            return rows
        return rows.with_columns(death_given=parsed["given"], death_span_days=parsed["span"])

    def _decimal(self, key: str, votes: Mapping[str, int]) -> str:
        stated = self.bound.conventions.decimal
        return self.tally.survey.ask(key, "decimal", votes) if stated == "auto" else stated

    def _values(self, cells: pl.DataFrame, block: Events) -> pl.DataFrame:
        values = no_values(len(cells))
        given = pl.repeat(False, len(cells), eager=True)
        # Spreadsheets part cells by semicolons in the countries that write 1.250 for 1250.
        has_semicolons = any(file.header.delimiter == ";" for file in self.bound.files)
        for rank, key in enumerate(key for key in map(column_key, block.value) if key in cells):
            # Cells that an earlier column outranks still show how this one spells its numbers.
            column = blanked(cells[key], ~cells[_USED])
            more = parse_values(column, partial(self._decimal, key), dots_in_doubt=has_semicolons)
            values = choose(given, values, more) if rank else more
            given |= column.is_not_null()
        unread = values["value"].is_null() & values["value_text"].is_null()
        self.tally.counts["values"] += int(given.sum())
        self.tally.counts["unreadable_values"] += int((given & unread).sum())
        if not (block.operator.column or block.category):
            return values
        beside = cells.with_columns(
            SIGN=first_text(cells.schema, block.operator.column),
            CATEGORY=first_text(cells.schema, block.category),
        )
        category, is_number = pl.col("CATEGORY"), pl.col("value").is_not_null()
        above = is_number & is_named(beside["SIGN"], meanings(block.operator.above))
        below = is_number & is_named(beside["SIGN"], meanings(block.operator.below))
        side = pl.when(above).then(1).when(below).then(-1)
        category = pl.when(~is_number & ~category.is_in(block.unmapped)).then(as_category(category))
        return values.hstack(beside.select("CATEGORY")).select(
            "value",
            value_bound=pl.coalesce("value_bound", side.cast(pl.Int8)),
            value_text=pl.coalesce(category, "value_text"),
            unit="unit",
        )

    def _count_results(self, rows: pl.DataFrame) -> None:
        numbers = rows["code"].filter(rows["value"].is_not_null()).drop_nulls()
        self.tally.numbers.update(dict(numbers.value_counts().rows()))
        if rows["value_text"].count():
            words = rows.select("code", "value_text").drop_nulls("value_text")
            doubtful = is_doubtful(words["value_text"])
            self.tally.counts["unreadable_values"] += int(doubtful.sum())
            codes = words["code"].filter(~doubtful).drop_nulls()
            self.tally.words.update(dict(codes.value_counts().rows()))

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
            codes = {"code": found["CODE"]}
            if block.prefix_length or block.crosswalk:
                whole = code_from(cells.schema, block.code, replace(block, prefix_length=None))
                codes["source_code"] = cells.with_columns(CODE=whole)["CODE"]
            return rows.with_columns(**codes).with_columns(
                first_reason(
                    "reason",
                    Reason.DAMAGED_ID.where(pl.lit(found["DAMAGED"])),
                    Reason.UNMAPPED.where(absent & unmapped),
                    nothing.where(absent & ~unmapped),
                )
            )

        if block.value or block.category:
            values = self._values(cells, block)
            rows = rows.with_columns(*values.drop("unit"), rows["unit"].fill_null(values["unit"]))
        if block.each:
            names = [name for name in cells.columns if name not in (LINE, MALFORMED, FILE, _USED)]
            keys = [key for name in block.each for key in matching(column_key(name), names)]
            wide = [coded(cells.with_columns(each=pl.col(key)), Reason.NO_CODE) for key in keys]
            # The first column stands for the line even if empty, so that no line vanishes.
            rows = pl.concat([wide[0], *(more.drop_nulls("code") for more in wide[1:])])
            rows = rows.sort("file", "line", maintain_order=True)
        else:
            rows = coded(cells, Reason.MISSING_CODE)
        if block.value and not block.category:
            self._count_results(rows)
        if self.crosswalk is None:
            return rows
        known = cross(rows.filter(IS_KEPT).select("code").with_row_index(), self.crosswalk)
        self.tally.counts["crosswalk_rows"] += known["index"].n_unique()
        self.tally.counts["crosswalk_misses"] += int((~known["crossed"]).sum())
        return cross(rows, self.crosswalk).drop("crossed")
