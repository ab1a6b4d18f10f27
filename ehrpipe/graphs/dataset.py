"""From a delivery to checked rows. No key here holds anything of a task, so tasks share them."""

from dataclasses import dataclass, replace

from ehrpipe.engine.executor import Executor
from ehrpipe.engine.plan import Plan
from ehrpipe.sources.descriptions import describe
from ehrpipe.sources.reading import Reading, read_tables
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import only_frames
from ehrpipe.tables.ingest import IngestFacts, ingest, kept_rows
from ehrpipe.validation import gx_host, row_checks
from ehrpipe.validation.checks import Measured


@dataclass(frozen=True)
class DataSet:
    """A delivery, built and checked as far as its tables allowed. A list goes by partition."""

    reading: Reading
    ingests: list[Entry[IngestFacts]]  # none where the subjects or visits could not be read
    checked: list[Entry[Measured]]
    ledger: Entry[Measured] | None = None  # None where no study can be built on the rows

    @property
    def kept(self) -> list[Entry[None]]:
        return [kept_rows(entry) for entry in self.ingests]


def dataset(run: Executor, plan: Plan) -> DataSet:
    """Reads, cleans and checks all that it can, so that one run reports every problem.

    A task's cohort table is read beside the others, by a job of its own, and is left to the study.
    """
    reading, parts = read_tables(run, plan), range(plan.partitions)
    if not reading.can_be_built:
        return DataSet(reading, [], [])
    if run.tallies["read"].ran:
        gx_host.start_second_process()  # new rows will have to be checked
    source = replace(plan.config.source, landmarks=None)
    reads = {name: entry for name, entry in reading.entries.items() if name in source.tables}
    shared = replace(reading, entries=reads)
    ingests = run.all(
        ingest(source, shared.partition(p), shared.file_names, reads.get("visits"), p).of(p)
        for p in parts
    )
    checked = run.all(row_checks.check_rows(kept_rows(ingests[p])).of(p) for p in parts)
    if not all(entry.facts.keeps_contracts for entry in checked):
        return DataSet(reading, ingests, checked)
    ledger = run.one(row_checks.ledger(reads, ingests, checked, source))
    if plan.model is None:
        run.one(describe(reading.dictionaries, source.missing_values, only_frames(ledger, "codes")))
    return DataSet(reading, ingests, checked, ledger)
