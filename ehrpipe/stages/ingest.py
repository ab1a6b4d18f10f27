"""ingest: one partition's typed rows become subjects, visits and events, or are set aside."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.config.mapping import Source
from ehrpipe.engine.stage import stage
from ehrpipe.sources.reading import load_part, read_ids
from ehrpipe.sources.row_groups import RowGroups, earliest_starts
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import write_frame
from ehrpipe.tables.ingest import ingest as apply_rules
from ehrpipe.validation.contracts import validated


@dataclass(frozen=True)
class IngestFacts:
    counts: dict[str, Any]  # the ledger, and what the checks need
    supplied: int  # subjects whose split was delivered
    may_train: int  # those whom the delivered splits put in train, or leave out


def kept_rows(ingested: Entry[Any]) -> Entry[None]:
    """Leaves out the rows set aside, whose line numbers shift when other subjects change."""
    return ingested.without("set_aside.arrow")


@stage(version=3)
def ingest(
    folder: Path,
    mapping: Source,
    rows: Mapping[str, Entry[None]],
    file_names: Mapping[str, list[str]],
    all_visits: Entry[Any] | None,
    partition: int,
) -> IngestFacts:
    def first_starts(ids: pl.Series) -> pl.DataFrame:
        """An event can name the visit of a subject in another partition."""
        assert all_visits
        return earliest_starts(read_ids(all_visits, "visit_id", "own"), ids)

    def load(table: str) -> RowGroups:
        groups = load_part(rows[table], partition)
        validated("row_keys", groups.heads)
        validated("row_cells", groups.own)
        return groups

    ingested = apply_rules(mapping, load, file_names, first_starts)
    validated("set_aside", ingested.frames["set_aside"])  # the gate checks the others
    for name, frame in ingested.frames.items():
        write_frame(frame, folder, name)
    supplied = ingested.frames["subjects"]["supplied_split"]
    return IngestFacts(
        counts=ingested.facts,
        supplied=supplied.count(),
        may_train=int((supplied.fill_null("train") == "train").sum()),
    )
