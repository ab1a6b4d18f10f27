"""From a delivery to checked rows. No key here holds anything of a task, so tasks share them."""

from dataclasses import dataclass, replace

from ehrpipe.engine.executor import Executor
from ehrpipe.engine.plan import Plan
from ehrpipe.graphs import measuring
from ehrpipe.sources.descriptions import describe
from ehrpipe.sources.reading import Reading, read_tables
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import only_frames
from ehrpipe.tables.ingest import IngestFacts, ingest, kept_rows


@dataclass(frozen=True)
class DataSet:
    """A delivery, built and checked as far as its tables allowed. A list goes by partition."""

    reading: Reading
    ingests: list[Entry[IngestFacts]]  # none where the subjects or visits could not be read
    found: measuring.Found

    @property
    def kept(self) -> list[Entry[None]]:
        return [kept_rows(entry) for entry in self.ingests]


def dataset(run: Executor, plan: Plan) -> DataSet:
    """Reads, cleans and checks all that it can, so that one run reports every problem.

    A task's cohort table is read beside the others, by a job of its own, and is left to the study.
    """
    reading, parts = read_tables(run, plan), range(plan.partitions)
    if not reading.can_be_built:
        return DataSet(reading, [], measuring.Found())
    source = replace(plan.config.source, landmarks=None)
    reads = {name: entry for name, entry in reading.entries.items() if name in source.tables}
    shared = replace(reading, entries=reads)
    ingests = run.all(
        ingest(source, shared.partition(p), shared.file_names, reads.get("visits"), p).of(p)
        for p in parts
    )
    found = measuring.of_rows(run, plan, reads, ingests)
    if isinstance(found.ledger, Entry) and plan.model is None:
        codes = only_frames(found.ledger, "codes")
        run.one(describe(reading.dictionaries, source.missing_values, codes))
    return DataSet(reading, ingests, found)
