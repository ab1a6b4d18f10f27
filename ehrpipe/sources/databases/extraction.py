"""Reads, once for a command, all that is not a file on this machine's disk."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import polars as pl

from ehrpipe.sources.binding import Binding, BoundFile
from ehrpipe.sources.databases.fhir import unread_resources
from ehrpipe.sources.databases.query import Query
from ehrpipe.sources.databases.snapshot import Frame, LivePart, Snapshot, extract
from ehrpipe.sources.databases.sql import Relation, hold
from ehrpipe.sources.files.object_stores import local
from ehrpipe.sources.one_subject import of_one_subject
from ehrpipe.sources.parts import Part

logger = logging.getLogger(__name__)


def with_extracts(binding: Binding, folder: Path | None, subject: str | None = None) -> Binding:
    """The same binding, with every part replaced by a file in `folder` unless it is one already.

    With no folder, parts become frames. With a subject, tables of records keep only that one's.
    The connections are closed when this returns, so no stage and no worker needs a password.
    """
    columns = _live_columns(binding)
    queries = [part for part in columns if isinstance(part, Query)]
    inputs = [one for query in queries for _, view in query.views for one in view]
    wanted = [*columns.items(), *((one.part, one.header.names_of(one.keys)) for one in inputs)]
    with Snapshot(folder, binding.limits) as snapshot:
        hold([(part, names) for part, names in wanted if isinstance(part, Relation)], snapshot)
        if subject is not None:
            binding = of_one_subject(binding, subject, snapshot)
        extracts: dict[object, Part] = {
            part: _extracted(part, names, snapshot, on_disk=folder is not None)
            for part, names in _live_columns(binding).items()
        }

        def at_hand(bound: BoundFile) -> BoundFile:
            if isinstance(bound.file, Query):
                bound = replace(bound, assumed_encoding=bound.file.assumed_encoding(snapshot))
            if part := extracts.get(bound.file):
                bound = replace(bound, header=part.header())
                part = replace(part, name=bound.name)  # type: ignore[type-var]
                fingerprint = part.fingerprint()
            elif (part := local(bound.file, snapshot)) is not bound.file:
                fingerprint = snapshot.once(part.stamp(), part.fingerprint)
            else:
                return bound
            return replace(bound, file=part, fingerprint=fingerprint, stamp=part.stamp())

        tables = {name: table.with_files(at_hand) for name, table in binding.tables.items()}
        types = {kind for query in queries for kind in query.resource_types}
        exports = {query.resources(snapshot) for query in queries if query.resource_types}
        unread = sorted(name for path in exports for name in unread_resources(path, types))
    return replace(binding, tables=tables, unread=[*binding.unread, *unread])


def _live_columns(binding: Binding) -> dict[LivePart, list[str]]:
    """A part that several tables map is read once, with the columns of them all."""
    columns: dict[LivePart, dict[str, None]] = defaultdict(dict)
    for table in binding.tables.values():
        for bound in table.all_files:
            if isinstance(bound.file, LivePart):
                columns[bound.file] |= dict.fromkeys(bound.header.names_of(bound.keys))
    return {part: list(names) for part, names in columns.items()}


def _extracted(part: LivePart, columns: list[str], snapshot: Snapshot, *, on_disk: bool) -> Part:
    if on_disk:
        stored = extract(part, columns, snapshot)
        logger.info("Rows extracted from %s: %s", part.name, f"{stored.rows:,}")
        return stored
    if isinstance(part, Frame):
        return part
    blocks = [pl.DataFrame(batch) for batch in part.batches(columns, snapshot)]
    rows = pl.concat(blocks) if blocks else pl.DataFrame(schema=dict.fromkeys(columns, pl.String))
    return Frame(part.name, tuple(columns), rows.lazy())
