"""Whether a cell is one that the mapping names. Its type in the file makes no difference."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import polars as pl

from ehrpipe.config.mapping import Condition
from ehrpipe.sources.cells.text import text
from ehrpipe.sources.fields import matching
from ehrpipe.sources.parts import column_key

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


def with_yes_and_no(test: Condition) -> Condition:
    """For a flag, `Y`, `Yes`, `true` and `1` say the same. A lone `T` or `F` may be any word."""

    def widened(values: tuple[str, ...]) -> tuple[str, ...]:
        given = {value.lower() for value in values}
        answers = ({word, digit, *others} for word, _, digit, *others in _TRUTHS)
        return (*values, *(text for same in answers if same & given for text in same))

    return replace(test, is_=widened(test.is_), not_=widened(test.not_))


def is_named(
    cells: pl.Series, values: Sequence[str], prefixes: Sequence[str] = (), *, exactly: bool = False
) -> pl.Series:
    """Unless `exactly`, letter case and the composing of accents make no difference."""

    def fits(cell: pl.Expr, whole: Iterable[str], starts: Iterable[str]) -> pl.Expr:
        return pl.any_horizontal(cell.is_in(list(whole)), *map(cell.str.starts_with, starts))

    cell, column = pl.col("cell"), cells.fill_null("").to_frame("cell")
    if exactly or all(word.lower() == word.upper() for word in (*values, *prefixes)):
        return column.select(fits(cell, values, prefixes)).to_series()
    whole, starts = (
        [unicodedata.normalize("NFC", w.lower()) for w in words] for words in (values, prefixes)
    )
    found = column.unique().filter(
        fits(cell.str.to_lowercase().str.normalize("NFC"), whole, starts)
    )
    return column["cell"].is_in(found["cell"].implode())


def _cells(cells: pl.DataFrame, column: str) -> tuple[str, pl.Series]:
    key = (*matching(column_key(column), cells.columns), column_key(column))[0]
    return key, cells.with_columns(CELL=text(cells.schema, key))["CELL"]


def passes(
    cells: pl.DataFrame, tests: Mapping[str, Condition], codes: Collection[str] = ()
) -> pl.Series:
    """`codes` are the columns that are compared to the letter: as codes, 250 and 250.0 differ."""

    def among(column: str, values: Sequence[str], prefixes: Sequence[str]) -> pl.Series:
        key, texts = _cells(cells, column)
        named = values if key in codes else meanings(values, cells.schema.get(key))
        return is_named(texts, named, prefixes, exactly=key in codes)

    passed = pl.repeat(True, len(cells), eager=True)
    for column, test in tests.items():
        if test.is_ or test.prefix:
            passed &= among(column, test.is_, test.prefix)
        if test.not_ or test.not_prefix:
            passed &= ~among(column, test.not_, test.not_prefix)
    return passed


def near_misses(cells: pl.DataFrame, tests: Mapping[str, Condition], codes: Collection[str]) -> int:
    """How many codes differ from one that a filter names only in their letter case."""
    count = 0
    for column, test in tests.items():
        key, texts = _cells(cells, column)
        named = (*test.is_, *test.not_), (*test.prefix, *test.not_prefix)
        if key in codes:
            count += int((is_named(texts, *named) & ~is_named(texts, *named, exactly=True)).sum())
    return count
