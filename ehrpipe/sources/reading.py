"""Reads a table: its files become typed rows, in partitions of subjects, under one dialect."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import numpy as np
import polars as pl

from ehrpipe.sources.binding import BoundFile, BoundTable
from ehrpipe.sources.cells.dialect import Dialect, Survey, Tally
from ehrpipe.sources.cells.filters import spellings
from ehrpipe.sources.cells.time_fields import refuse_short_years
from ehrpipe.sources.fields import empty_cells
from ehrpipe.sources.files.csv_rows import SMALL_FILE_BYTES, read_together
from ehrpipe.sources.files.decoding import check_encoding
from ehrpipe.sources.files.folders import SourceFile
from ehrpipe.sources.parts import LINE, MALFORMED, ROWS_PER_BLOCK
from ehrpipe.sources.rows import FILE, RowReader
from ehrpipe.threads import one_ahead

Files = dict[int, BoundFile]  # by their number in the table

_FILES_TOGETHER = 32  # one faulty line has them all parsed again


@dataclass(frozen=True)
class ReadFacts:
    rows: int
    counts: dict[str, int]  # what the checks of this table need
    files: list[str]
    dialects: dict[str, Dialect]  # by column; a model stores them


def read_rows(
    bound: BoundTable,
    write: Callable[[Iterator[pl.DataFrame]], object],
    crosswalk: pl.DataFrame | None = None,
) -> ReadFacts:
    """Hands the blocks to `write`. A second call must replace what the first wrote."""
    survey = Survey(bound.dialects)

    def one_pass() -> Tally:
        reader = RowReader(bound, Tally(survey), crosswalk)
        write(_blocks(reader))
        return reader.tally

    tally = one_pass()
    refuse_short_years(tally, bound.column_place)
    dialects = survey.settle(bound.column_place)
    if survey.changed_its_answer:
        tally = one_pass()
    counts = tally.counts
    # A word among a code's numbers is kept as a category, but is more likely a failed test.
    counts["unreadable_values"] += sum(
        words for code, words in tally.words.items() if words < tally.numbers[code]
    )
    names = [file.name for file in bound.files]
    return ReadFacts(counts.pop("rows", 0), dict(sorted(counts.items())), names, dialects)


def _blocks(reader: RowReader) -> Iterator[pl.DataFrame]:
    """At least one, so that an empty table still has its columns."""
    is_empty = True
    for cells in one_ahead(_cells(reader.bound, reader.tally.survey)):
        is_empty = False
        reader.tally.counts["rows"] += len(cells)
        yield reader.rows(cells)
    if is_empty:
        own = {LINE: pl.UInt32, MALFORMED: pl.Boolean, FILE: pl.UInt32}
        keys = reader.bound.files[0].keys
        yield reader.rows(pl.DataFrame(schema=dict.fromkeys(keys, pl.String) | own))


def _cells(bound: BoundTable, survey: Survey) -> Iterator[pl.DataFrame]:
    """Small files share a block, since typing one costs the same however few rows it has."""
    missing = spellings(empty_cells(bound.table, bound.conventions.missing_values))
    waiting: list[pl.DataFrame] = []
    rows = 0
    for files in _runs_of_small_files(dict(enumerate(bound.files))):
        for cells in _as_one(files, missing, survey) or _one_by_one(files, missing, survey):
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


def _runs_of_small_files(files: Files) -> Iterator[Files]:
    """Neighbouring small text files with the same header. Any other part comes alone."""

    def layout(number: int) -> object:
        file, header = files[number].file, files[number].header
        is_text = isinstance(file, SourceFile) and header.delimiter and not header.from_folders
        return replace(header, rows=0) if is_text and file.size <= SMALL_FILE_BYTES else number

    for _, alike in groupby(files, layout):
        numbers = list(alike)
        for start in range(0, len(numbers), _FILES_TOGETHER):
            yield {number: files[number] for number in numbers[start : start + _FILES_TOGETHER]}


def _as_one(files: Files, missing: Sequence[str], survey: Survey) -> list[pl.DataFrame]:
    """Nothing, where they cannot be parsed together."""
    first, *others = files.values()
    packed = [bound.file for bound in files.values() if isinstance(bound.file, SourceFile)]
    if not (others and (found := read_together(packed, first.header, first.keys, missing))):
        return []
    cells, counts = found
    for file, end, count in zip(files.values(), accumulate(counts), counts, strict=True):
        _note_encoding(cells.slice(end - count, count), file, survey)
    return [cells.with_columns(pl.Series(FILE, np.repeat(list(files), counts), pl.UInt32))]


def _one_by_one(files: Files, missing: Sequence[str], survey: Survey) -> Iterator[pl.DataFrame]:
    for number, file in files.items():
        for cells in file.cells(missing):
            _note_encoding(cells, file, survey)
            yield cells.with_columns(pl.lit(number, pl.UInt32).alias(FILE))


def _note_encoding(cells: pl.DataFrame, file: BoundFile, survey: Survey) -> None:
    for key in check_encoding(cells, file.file, file.header):
        survey.ask(key, "encoding", {"cp1252": 1})
