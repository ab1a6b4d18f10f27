"""Whether a cell is one that the mapping names. Its type in the file makes no difference."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import polars as pl

from ehrpipe.config.mapping import Condition
from ehrpipe.sources.connectors.parts import column_key
from ehrpipe.sources.text import text

_TRUTHS = (("true", "t", "1", "yes", "y"), ("false", "f", "0", "no", "n"))


def spellings(values: Iterable[str]) -> list[str]:
    """With the ways in which a typed column spells them: `1` as `1.0`, a date with its midnight."""
    found = set(values)
    for value in tuple(found):
        if number := re.fullmatch(r"(-?(?:0|[1-9]\d*))(?:\.(\d*?)0*)?", value):
            whole, fraction = number[1], number[2] or ""
            found.add(f"{whole}.{fraction}".rstrip("."))
            found |= {whole + mark + fraction + "0" * n for mark in ".," for n in range(1, 7)}
        elif day := re.fullmatch(r"(\d{4}-\d\d-\d\d)([ T]00:00:00(\.0+)?)?", value):
            endings = ("", ".000", ".000000", ".0000000", "Z")
            found |= {day[1], *(f"{day[1]}{t}00:00:00{end}" for t in " T" for end in endings)}
    return sorted(found)


def meanings(values: Sequence[str], dtype: pl.DataType | None = None) -> list[str]:
    """`spellings`, and for a yes or a no also what each database writes for it."""
    found = set(spellings(values))
    given = {value.lower().removesuffix(".0") for value in values}
    for word, letter, digit, *others in _TRUTHS:
        if word in given or (dtype == pl.Boolean and given & {letter, digit, *others}):
            found |= {word, word.title(), word.upper(), letter, *spellings([digit])}
        elif digit in given:
            found |= {word, word.title(), word.upper()}
    return sorted(found)


def _named(
    schema: pl.Schema, column: str, values: Sequence[str], codes: Collection[str]
) -> Sequence[str]:
    # As codes, 250 and 250.0 differ.
    key = column_key(column)
    return values if key in codes else meanings(values, schema.get(key))


def passes(schema: pl.Schema, tests: Mapping[str, Condition], codes: Collection[str]) -> pl.Expr:
    """`codes` are the columns that are compared to the letter."""

    def holds(column: str, test: Condition) -> pl.Expr:
        cell = text(schema, column).fill_null("")

        def among(values: Sequence[str], prefixes: Sequence[str]) -> pl.Expr:
            starts = (cell.str.starts_with(prefix) for prefix in prefixes)
            return pl.any_horizontal(cell.is_in(_named(schema, column, values, codes)), *starts)

        chosen = among(test.is_, test.prefix) if test.is_ or test.prefix else pl.lit(True)
        return chosen & ~among(test.not_, test.not_prefix)

    return pl.all_horizontal(True, *(holds(column, test) for column, test in tests.items()))


def near_misses(cells: pl.DataFrame, tests: Mapping[str, Condition], codes: Collection[str]) -> int:
    """How many cells differ from a value that a filter names only in their letter case."""
    count = 0
    for column, test in tests.items():
        key, values = column_key(column), (*test.is_, *test.not_)
        if cells.schema.get(key) == pl.String and any(v.lower() != v.upper() for v in values):
            distinct = cells[key].alias("cell").value_counts()
            alike = pl.col("cell").str.to_lowercase().is_in([value.lower() for value in values])
            named = pl.col("cell").is_in(_named(cells.schema, column, values, codes))
            count += int(distinct.filter(alike & ~named)["count"].sum())
    return count
