"""Reads, once for a command, all that is not a file on this machine's disk."""

import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from ehrpipe.sources.binding import Binding, BoundFile
from ehrpipe.sources.databases.fhir import unread_resources
from ehrpipe.sources.databases.query import Query
from ehrpipe.sources.databases.snapshot import Extract, LivePart, Snapshot, extract
from ehrpipe.sources.databases.sql import Relation, hold
from ehrpipe.sources.files.object_stores import local

logger = logging.getLogger(__name__)


def with_extracts(binding: Binding, folder: Path) -> Binding:
    """The same binding, with every part replaced by a file in `folder` unless it is one already.

    The connections are closed when this returns, so no stage and no worker needs a password.
    """
    columns: dict[LivePart, dict[str, None]] = defaultdict(dict)
    for table in binding.tables.values():
        for bound in table.all_files:
            if isinstance(bound.file, LivePart):
                columns[bound.file] |= dict.fromkeys(bound.header.names_of(bound.keys))
    queries = [part for part in columns if isinstance(part, Query)]
    inputs = [one for query in queries for _, view in query.views for one in view]
    wanted = [*columns.items(), *((one.part, one.header.names_of(one.keys)) for one in inputs)]
    with Snapshot(folder, binding.limits) as snapshot:
        hold([(part, names) for part, names in wanted if isinstance(part, Relation)], snapshot)
        extracts: dict[object, Extract] = {}
        for part, names in columns.items():
            batches = part.batches(list(names), snapshot)
            extracts[part] = extract(part, list(names), batches, snapshot.new_path())
            logger.info("Rows extracted from %s: %s", part.name, f"{extracts[part].rows:,}")
        assumed: dict[object, frozenset[str]] = {q: q.assumed_encoding(snapshot) for q in queries}
        types = {kind for query in queries for kind in query.resource_types}
        exports = {query.resources(snapshot) for query in queries if query.resource_types}
        unread = sorted(name for path in exports for name in unread_resources(path, types))

        def on_disk(bound: BoundFile) -> BoundFile:
            if bound.file in extracts:
                file = replace(extracts[bound.file], name=bound.name)
                return replace(
                    bound,
                    file=file,
                    header=file.header(),
                    fingerprint=file.digest,
                    stamp=file.digest,
                    assumed_encoding=assumed.get(bound.file, frozenset()),
                )
            copy = local(bound.file, snapshot)
            if copy is bound.file:
                return bound
            fingerprint = snapshot.once(copy.stamp(), copy.fingerprint)
            return replace(bound, file=copy, fingerprint=fingerprint, stamp=copy.stamp())

        tables = {
            name: replace(
                table,
                files=tuple(map(on_disk, table.files)),
                crosswalk=table.crosswalk and on_disk(table.crosswalk),
                dictionary=tuple(map(on_disk, table.dictionary)),
                hierarchy=tuple(map(on_disk, table.hierarchy)),
            )
            for name, table in binding.tables.items()
        }
    return replace(binding, tables=tables, unread=[*binding.unread, *unread])
