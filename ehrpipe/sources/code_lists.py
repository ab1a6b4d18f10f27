"""Lists of codes that come with a config, and a task's sets of codes against the mapping."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.config.code_sets import CodeList, CodeSet, range_ends
from ehrpipe.config.convert import suggestion
from ehrpipe.config.layers import Layer, deciding_layer
from ehrpipe.config.mapping import Events, Source
from ehrpipe.config.task import Task
from ehrpipe.errors import UsageError
from ehrpipe.sources.binding import BoundFile, bind_whole
from ehrpipe.sources.cells.text import text
from ehrpipe.sources.fields import code_starts
from ehrpipe.sources.files.decoding import line_blocks
from ehrpipe.sources.files.folders import is_parquet, loose_file
from ehrpipe.sources.parts import column_key

# A list may hold ranges among its codes. Outside ICD, 2160-0 is one code.
_RANGE_WITH_LETTERS = r"[A-Za-z]\d\d[\w.]*\s*[-\u2013]\s*[A-Za-z]\d\d[\w.]*"
_ICD_RANGE = r"[A-Za-z]?\d[\w.]*\s*[-\u2013]\s*[A-Za-z]?\d[\w.]*"


def read_list(
    bound: BoundFile, columns: Sequence[str], purpose: str, *, has_gaps: bool = False
) -> pl.DataFrame:
    """These columns of a crosswalk or a code list, of which no row may be lost.

    A list `has_gaps` if its empty cells belong to rows that are about another of its columns.
    """
    name = bound.file.name
    if not set(columns) <= set(bound.keys):
        wanted = " and ".join(f'"{column}"' for column in columns)
        raise UsageError(f"{name}: {purpose} needs a header line with {wanted}. Add it.")
    blocks = list(replace(bound, keys=tuple(columns)).listed_cells(()))
    if not sum(map(len, blocks)):
        raise UsageError(f"{name}: {purpose} has no rows. Fill it in.")
    rows = pl.concat(blocks, how="diagonal")
    rows = rows.with_columns(
        text(rows.schema, column).str.normalize("NFC").alias(column) for column in columns
    )
    if not has_gaps:
        bound.refuse_broken(rows.filter(pl.any_horizontal(pl.col(columns).is_null())))
    return rows.select(columns).drop_nulls().unique().sort(columns)


def _listed_codes(listing: CodeList, folder: Path, place: str) -> list[str]:
    """A column of a table, or one code a line."""
    path, column = folder / listing.file, listing.column or "code"
    if not path.is_file():
        raise UsageError(f"{place}: there is no file {path}. Correct the path.")
    bound, key = bind_whole(loose_file(path), [column]), column_key(column)
    if key not in bound.keys:
        if not (listing.column or is_parquet(bound.name)):
            lines = b"".join(line_blocks(loose_file(path))).decode().splitlines()
            if not any(re.search("[,;\t]", line) for line in lines):
                return [line.strip() for line in lines if line.strip()]
        remedy = suggestion(column, bound.header.names) or "Name one of its header in `column`."
        raise UsageError(f'{place}: {bound.name} has no column "{column}". {remedy}')
    if list(map(column_key, bound.header.names)).count(key) > 1:
        raise UsageError(f'{place}: {bound.name} has two columns "{column}". Rename one.')
    codes = read_list(bound, [key], "a code list", has_gaps=bool(listing.column))[key]
    if codes.is_empty():
        raise UsageError(f'{place}: the column "{column}" of {bound.name} is empty. Fill it in.')
    return codes.to_list()


def _is_icd(block: Events | None) -> bool:
    return bool(block and block.ancestors and block.ancestors.system == "icd")


def _check_block(name: str, codes: Sequence[str], source: Source, place: str) -> None:
    if not (block := source.events.get(name)):
        remedy = suggestion(name, source.events) or f"It has: {', '.join(source.events)}."
        raise UsageError(f'{place}.block: source.events has no block "{name}". {remedy}')
    for other, earlier in list(source.events.items())[: list(source.events).index(name)]:
        is_alike = (earlier.file, earlier.query, earlier.where, code_starts(earlier)) == (
            (block.file, block.query, block.where, code_starts(block))
        )
        if is_alike and block.input and earlier.input:
            raise UsageError(
                f'{place}.block: a code of "{name}" that "{other}" has too is a repeat, and would '
                f"be missed. Set source.events.{name}.input to false, or start its codes otherwise."
            )
    if _is_icd(block) and "proc" not in name.lower():
        # 42 would cover the diseases of the heart, where 042 is HIV.
        for code in (code for code in codes if re.fullmatch(r"\d\d?(\.\d+)?", code)):
            raise UsageError(
                f'{place}: "{code}" is too short for an ICD diagnosis. Restore the leading zeros '
                "that a spreadsheet took, or list it under `prefixes`."
            )


def _loaded(source: Source, layers: Sequence[Layer], key: str, wanted: CodeSet) -> dict[str, Any]:
    layer = deciding_layer(layers, (*key.split("."), "code_list"))
    place, codes = f"{layer.origin}, {key}", wanted.codes
    if wanted.code_list:
        codes += (*_listed_codes(wanted.code_list, layer.folder or Path(), f"{place}.code_list"),)
    is_icd = any(_is_icd(source.events.get(name)) for name in wanted.block)
    shape = _ICD_RANGE if is_icd else _RANGE_WITH_LETTERS
    listed = dict.fromkeys(code for code in codes if wanted.block and re.fullmatch(shape, code))
    codes, ranges = tuple(code for code in codes if code not in listed), (*wanted.ranges, *listed)
    try:
        ends = [end for spelled in ranges for end in range_ends(spelled)]
    except ValueError as error:
        raise UsageError(f"{place}.{error}") from None
    for name in wanted.block:
        _check_block(name, (*codes, *ends), source, place)
    return {"codes": codes, "ranges": ranges, "code_list": None}


def with_code_lists(task: Task, source: Source, layers: Sequence[Layer]) -> Task:
    """The codes become part of the task, so that a model needs no list to score."""
    return task.with_changed_sets(partial(_loaded, source, layers))
