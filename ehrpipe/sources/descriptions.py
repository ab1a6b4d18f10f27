"""describe: the descriptions of the codes in use, from the delivery's dictionaries."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from ehrpipe.config.mapping import Events
from ehrpipe.engine.stage import stage
from ehrpipe.schemas.contracts import validated
from ehrpipe.sources.binding import BoundTable
from ehrpipe.sources.cells.code_templates import code_from
from ehrpipe.sources.cells.text import first_text
from ehrpipe.sources.files.decoding import UNDECODABLE
from ehrpipe.sources.parts import MALFORMED
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import read_frame, write_frame


def _descriptions(
    bound: BoundTable, missing: Sequence[str], codes: pl.Series
) -> Iterator[pl.DataFrame]:
    block = bound.table
    assert isinstance(block, Events) and block.descriptions
    # A rolled-up code takes the description of the code that is spelled like it, not of a child.
    spec = block.descriptions
    block = replace(block, prefix_length=None)
    for file in bound.dictionary:
        for cells in file.cells(missing):
            found = cells.filter(~pl.col(MALFORMED)).select(
                code=code_from(cells.schema, spec.code, block),
                description=first_text(cells.schema, spec.text).str.replace_all(UNDECODABLE, "?"),
            )
            yield found.drop_nulls().filter(pl.col("code").is_in(codes.implode())).unique()
        file.ensure_unchanged()


@stage(version=5)
def describe(
    folder: Path,
    dictionaries: Sequence[BoundTable],
    missing_values: Sequence[str],
    codes: Entry[None],
) -> None:
    in_use = read_frame(codes, "codes")["code"]
    found = [
        rows for table in dictionaries for rows in _descriptions(table, missing_values, in_use)
    ]
    none = pl.DataFrame(schema={"code": pl.String, "description": pl.String})
    described = pl.concat([none, *found]).group_by("code").min().sort("code")
    write_frame(validated("descriptions", described), folder, "descriptions")
