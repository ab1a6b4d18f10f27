"""One table's cells as typed rows: the mapped fields, with `file`, `line` and `reason`.

A time `x` comes with `x_is_date`. Side-by-side codes and crosswalks can give one line several rows.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

import polars as pl

from ehrpipe.config.mapping import Condition, Events, Periods, Time, Visits
from ehrpipe.errors import UsageError
from ehrpipe.sources import spelling
from ehrpipe.sources.binding import BoundFile, BoundTable
from ehrpipe.sources.codes import as_text, code_from, cross, first_text, is_unmapped, text
from ehrpipe.sources.connectors.parts import LINE, MALFORMED, column_key
from ehrpipe.sources.fields import matching, text_fields, time_fields
from ehrpipe.sources.reasons import IS_KEPT, Reason, first_reason
from ehrpipe.sources.times import SHORT_YEAR, TIME, DayOrder, parse_times, stated_order
from ehrpipe.threads import one_ahead

_SPREADSHEET_NUMBER = r"^-?\d([.,]\d+)?[eE]\+\d+$"
_FAR_FUTURE = datetime(2500, 1, 1)  # MIMIC's shifted dates stay well below it
_USED = "USED"  # neither malformed nor filtered


def _holds(cell: pl.Expr, condition: Condition) -> pl.Expr:
    def starts(prefixes: Sequence[str]) -> pl.Expr:
        return pl.any_horizontal(False, *(cell.str.starts_with(prefix) for prefix in prefixes))

    chosen = cell.is_in(condition.is_) | starts(condition.prefix)
    refused = cell.is_in(condition.not_) | starts(condition.not_prefix)
    return (chosen if condition.is_ or condition.prefix else pl.lit(True)) & ~refused


def _has_plus(ids: pl.Series) -> bool:
    return bool(ids.filter(ids.ne_missing(ids.shift())).str.contains("+", literal=True).any())


def _from_parts(schema: pl.Schema, time: Time) -> pl.Expr:
    """An ISO date where the parts are whole numbers. Anything else stays unreadable."""

    def part(columns: Sequence[str]) -> pl.Expr:
        return first_text(schema, columns).str.replace(r"\.0*$", "")

    year = part(time.year)
    if time.age:
        age = part(time.age).str.replace(r"[.,]\d*$", "")
        born = year.cast(pl.Int32, strict=False) - age.cast(pl.Int32, strict=False)
        year = pl.when((year + age).is_not_null()).then(born.cast(pl.String).fill_null("?"))
    rest = [
        part(columns).fill_null("0").str.zfill(2).replace("00", "01")
        for columns in (time.month, time.day)
    ]
    return pl.concat_str(year, *rest, separator="-")


@dataclass
class RowReader:
    bound: BoundTable
    missing_values: tuple[str, ...]
    decimal: str
    crosswalk: pl.DataFrame | None = None
    counts: Counter[str] = field(default_factory=Counter)
    day_orders: dict[str, DayOrder] = field(default_factory=dict)
    _marks: dict[str, spelling.Decimal] = field(default_factory=dict)

    def blocks(self) -> Iterator[pl.DataFrame]:
        """At least one block, so that an empty table still has its columns."""
        first = self.bound.files[0]
        no_cells = dict.fromkeys(first.keys, pl.String) | {LINE: pl.UInt32, MALFORMED: pl.Boolean}
        yield self._rows(pl.DataFrame(schema=no_cells), 0)
        for index, bound in enumerate(self.bound.files):
            for cells in one_ahead(self._cells(bound)):
                self.counts["rows"] += len(cells)
                yield self._rows(cells, index)

    def _cells(self, bound: BoundFile) -> Iterator[pl.DataFrame]:
        return bound.cells(self.missing_values)

    def _used(self, schema: pl.Schema) -> pl.Expr:
        where = self.bound.table.where.items()
        tests = (_holds(text(schema, name).fill_null(""), test) for name, test in where)
        return pl.all_horizontal(~pl.col(MALFORMED), *tests)

    def _column(self, key: str) -> Iterator[pl.Series]:
        """A second pass over one column, for the spellings that a single cell leaves open."""
        for bound in self.bound.files:
            for cells in self._cells(bound) if key in bound.keys else ():
                if cells.schema[key] == pl.String:
                    yield cells.filter(self._used(cells.schema))[key]

    def _place(self, key: str) -> str:
        bound = next(bound for bound in self.bound.files if key in bound.keys)
        name = next(name for name in bound.header.names if column_key(name) == key)
        return f'{bound.file.name}, column "{name}"'

    def _rows(self, cells: pl.DataFrame, file: int) -> pl.DataFrame:
        table, schema = self.bound.table, cells.schema
        cells = cells.with_columns(self._used(schema).alias(_USED))
        rows = cells.select(
            line=LINE,
            reason=pl.coalesce(
                Reason.MALFORMED_ROW.where(pl.col(MALFORMED)),
                Reason.FILTERED.where(~pl.col(_USED)),
            ),
            **{name: first_text(schema, columns) for name, columns in text_fields(table).items()},
        ).with_columns(file=pl.lit(file, pl.UInt32))
        for name, time in time_fields(table, self.bound.follow_up_column).items():
            rows = self._with_time(rows, name, self._time(cells, name, time))
        for name in ("subject_id", "visit_id"):
            if name in rows and _has_plus(rows[name]):
                damaged = Reason.DAMAGED_ID.where(pl.col(name).str.contains(_SPREADSHEET_NUMBER))
                rows = rows.with_columns(first_reason("reason", damaged))
        return self._events(rows, cells, table) if isinstance(table, Events) else rows

    def _with_time(self, rows: pl.DataFrame, name: str, parsed: pl.DataFrame) -> pl.DataFrame:
        time = parsed["time"]
        unreadable = pl.lit(parsed["given"] & time.is_null()) & ~pl.col("reason").eq_missing(
            Reason.FILTERED.value
        )
        rows = rows.with_columns(
            time.alias(name),
            parsed["is_date"].fill_null(False).alias(f"{name}_is_date"),
            first_reason("reason", Reason.UNREADABLE_TIME.where(unreadable)),
        )
        return rows.with_columns(death_given=parsed["given"]) if name == "death" else rows

    def _time(self, cells: pl.DataFrame, name: str, time: Time | None) -> pl.DataFrame:
        """`time` and `is_date` from the first filled cell, and `given`: whether one was filled."""
        parsed = pl.select(time=pl.repeat(None, len(cells), dtype=TIME), is_date=False, given=False)
        if time is None:
            return parsed
        formats = time.time_format or self.bound.table.time_format
        keys = [key for key in map(column_key, time.column) if key in cells.columns]
        columns = [cells[key] for key in keys]
        if time.year:
            columns = [cells.with_columns(PARTS=_from_parts(cells.schema, time))["PARTS"]]
        for column in columns:
            if not column.dtype.is_temporal():
                column = as_text(column)
                if name == "birth":
                    column = column.str.replace(r"^(\d{4})$", "$1-01-01")
            # A visit that is filtered out may still be the only record of a death.
            in_any_row = name == "death" and isinstance(self.bound.table, Visits)
            skipped = cells[MALFORMED] if in_any_row else ~cells[_USED]
            usable = column.set(skipped | parsed["given"], None)
            order = partial(self._day_order, column.name, formats)
            more = parse_times(usable, () if time.year else formats, order)
            if not time.year:
                self._refuse_short_years(usable, more["time"])
            more = more.with_columns(given=column.is_not_null())
            done = parsed["given"]
            parsed = pl.DataFrame([parsed[c].zip_with(done, more[c]) for c in parsed.columns])
        parsed = self._without_placeholders(parsed, name)
        if time.midnight_is_date:
            midnight = pl.col("time") == pl.col("time").dt.truncate("1d")
            parsed = parsed.with_columns(is_date=midnight)
        return parsed

    def _without_placeholders(self, parsed: pl.DataFrame, name: str) -> pl.DataFrame:
        """9999-12-31 means "not yet" for a death or an end. Else it is a fault."""
        far = (pl.col("time") >= _FAR_FUTURE).fill_null(False)
        if name == "follow_up" or (name == "end" and isinstance(self.bound.table, Periods)):
            return parsed.with_columns(pl.col("time").clip(upper_bound=_FAR_FUTURE))
        given = pl.col("given") & ~far if name in ("death", "end") else pl.col("given")
        return parsed.with_columns(time=pl.when(~far).then("time"), given=given)

    def _day_order(self, key: str, formats: Sequence[str]) -> DayOrder:
        if key not in self.day_orders:
            order = stated_order(formats)
            self.day_orders[key] = order or spelling.settle_day_order(
                self._column(key), self._place(key)
            )
        return self.day_orders[key]

    def _refuse_short_years(self, cells: pl.Series, times: pl.Series) -> None:
        if times.null_count() > cells.null_count() and times.is_null().all():
            filled = cells.drop_nulls()
            if len(filled) > 1 and filled.str.contains(SHORT_YEAR).all():
                raise UsageError(
                    f"{self._place(cells.name)}: the years have two digits, which leaves the "
                    "century open. Export four digits, or set source.time_format, "
                    'for example to "%m/%d/%y" (1970 to 2069).'
                )

    def _decimal(self, cells: pl.Series) -> spelling.Decimal | None:
        if self.decimal != "auto":
            return "comma" if self.decimal == "comma" else "point"
        key = cells.name
        if key not in self._marks and spelling.has_decimal_commas(cells):
            self._marks[key] = spelling.settle_decimal(self._column(key), self._place(key))
        return self._marks.get(key)

    def _values(self, cells: pl.DataFrame, block: Events) -> pl.Series:
        values = pl.repeat(None, len(cells), dtype=pl.Float32, eager=True)
        given = pl.repeat(False, len(cells), eager=True)
        for key in (key for key in map(column_key, block.value) if key in cells.columns):
            column = cells[key].set(~cells[_USED] | given, None)
            numbers = spelling.parse_numbers(column, partial(self._decimal, column))
            values, given = values.zip_with(given, numbers), given | column.is_not_null()
        self.counts["values"] += int(given.sum())
        self.counts["unreadable_values"] += int((given & values.is_null()).sum())
        return values.alias("value")

    def _events(self, rows: pl.DataFrame, cells: pl.DataFrame, block: Events) -> pl.DataFrame:
        def coded(cells: pl.DataFrame, nothing: Reason) -> pl.DataFrame:
            found = cells.with_columns(
                CODE=code_from(cells.schema, block.code, block),
                UNMAPPED=is_unmapped(cells.schema, block),
            )
            absent = pl.col("code").is_null()
            unmapped = pl.lit(found["UNMAPPED"])
            return rows.with_columns(code=found["CODE"]).with_columns(
                first_reason(
                    "reason",
                    Reason.UNMAPPED.where(absent & unmapped),
                    nothing.where(absent & ~unmapped),
                )
            )

        rows = rows.with_columns(self._values(cells, block))
        if block.each:
            names = [name for name in cells.columns if name not in (LINE, MALFORMED, _USED)]
            keys = [key for name in block.each for key in matching(column_key(name), names)]
            wide = [coded(cells.with_columns(each=pl.col(key)), Reason.NO_CODE) for key in keys]
            # The first column stands for the line even if empty, so that no line vanishes.
            rows = pl.concat([wide[0], *(more.drop_nulls("code") for more in wide[1:])])
            rows = rows.sort("line", maintain_order=True)
        else:
            rows = coded(cells, Reason.MISSING_CODE)
        if self.crosswalk is None:
            return rows
        known = cross(rows.filter(IS_KEPT).select("code").with_row_index(), self.crosswalk)
        self.counts["crosswalk_rows"] += known["index"].n_unique()
        self.counts["crosswalk_misses"] += int((~known["crossed"]).sum())
        return cross(rows, self.crosswalk).drop("crossed")
