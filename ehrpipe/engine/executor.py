"""Runs the jobs whose entries are missing, and remembers what ran and why."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from ehrpipe.engine.stage import PACKAGE_VERSION, Job
from ehrpipe.errors import DamagedOutputError, EhrpipeError, without_values
from ehrpipe.progress import progress
from ehrpipe.results.summary import Summary
from ehrpipe.store.entries import Entry, build_entry, intact_entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.threads import in_threads

logger = logging.getLogger(__name__)

Facts = TypeVar("Facts")
JobResult = Entry[Any] | EhrpipeError

_MOST_WORKERS = 8  # each holds a partition in memory, and Polars has threads of its own


def run_job(out: Folder, job: Job[Any]) -> Entry[Any]:
    """The stage boundary. Raises only an EhrpipeError, or an OSError that may pass if retried."""
    try:
        return build_entry(out, job.location(out), job.inputs, job.fill)
    except Exception as error:
        safe = without_values(error, job.label)
    raise safe  # outside the handler, so that the original is not attached as context


class Runner:
    """Where jobs run: here in threads. flows/ has the runners for Prefect and for Dask."""

    def run(self, out: Folder, jobs: Sequence[Job[Any]], workers: int) -> Iterable[JobResult]:
        """A result for each job, in order, with at most `workers` jobs at once."""

        def attempt(job: Job[Any]) -> JobResult:
            try:
                return run_job(out, job)
            except EhrpipeError as error:
                return error

        return in_threads([partial(attempt, job) for job in jobs], workers)

    def reused(self, job: Job[Any]) -> None:
        """Hears of each job that need not run."""

    def ended(self, summary: Summary) -> None:
        """Hears how the command ended, while its folder is still locked."""


@dataclass
class Tally:
    """The jobs of one stage."""

    ran: int = 0
    cached: int = 0
    why: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        total = self.ran + self.cached
        share = f" {self.ran} of {total}" if total > 1 else ""
        return f"running{share} ({'; '.join(self.why)})" if self.ran else "cached"


@dataclass
class Executor:
    out: Folder
    runner: Runner
    earlier: Sequence[Record] = ()  # newest first; they tell why a job runs again
    workers: int | None = None
    outputs: dict[str, str] = field(default_factory=dict)  # label -> address in the store
    tallies: dict[str, Tally] = field(default_factory=dict)  # by stage
    repaired: dict[str, int] = field(default_factory=dict)  # damaged files, by stage

    @contextmanager
    def in_fold(self, prefix: str, number: int) -> Iterator["Executor"]:
        """For a graph that runs again. Its outputs are kept under labels of their own."""
        logger.info("fold %d", number + 1)
        within = replace(self, earlier=[run.fold(number) for run in self.earlier], outputs={})
        yield within
        self.outputs |= {f"{prefix}/{number}/{label}": at for label, at in within.outputs.items()}

    def one(self, job: Job[Facts]) -> Entry[Facts]:
        return self.all([job])[0]

    def all(self, jobs: Iterable[Job[Facts]]) -> list[Entry[Facts]]:
        """Runs them side by side. If one fails, none counts among the outputs."""
        jobs, entries = list(jobs), []
        for result in self.attempt(jobs):
            if isinstance(result, EhrpipeError):
                for job in jobs:
                    self.outputs.pop(job.label, None)
                raise result
            entries.append(result)
        return entries

    def attempt(self, jobs: Sequence[Job[Facts]]) -> list[Entry[Facts] | EhrpipeError]:
        """A stored entry is used only after all its files were hashed again."""
        workers = self.workers or min(os.cpu_count() or 1, _MOST_WORKERS)
        hashings: list[Callable[[], Entry[Any] | None]]
        hashings = [partial(intact_entry, job.location(self.out)) for job in jobs]
        results: dict[str, JobResult] = {}
        for job, entry in zip(jobs, list(in_threads(hashings, workers)), strict=True):
            tally = self.tallies.setdefault(job.stage.name, Tally())
            if entry:
                tally.cached += 1
                results[job.label] = entry
                self.runner.reused(job)
            else:
                tally.ran += 1
                tally.why = sorted({*tally.why, *self._why(job)})
                self.out.discard(job.location(self.out))
        stages = list(dict.fromkeys(job.stage.name for job in jobs))
        for name in stages:
            logger.info("%s: %s", name, self.tallies[name])
        if missing := [job for job in jobs if job.label not in results]:
            with progress(", ".join(stages), "parts", len(missing)) as advance:
                built = self.runner.run(self.out, missing, workers)
                for job, result in zip(missing, built, strict=True):
                    results[job.label] = result
                    advance(1)
        return [self._noted(job, results[job.label]) for job in jobs]

    def _noted(self, job: Job[Facts], result: JobResult) -> Entry[Facts] | EhrpipeError:
        if isinstance(result, EhrpipeError):
            return result
        self.outputs[job.label] = result.address
        return job.typed(result)

    def _why(self, job: Job[Any]) -> list[str]:
        if job.location(self.out).exists():
            damaged = 1
            with suppress(DamagedOutputError):
                damaged = len(Entry.open(job.location(self.out)).damaged_files())
            self.repaired[job.stage.name] = self.repaired.get(job.stage.name, 0) + damaged
            return ["its stored output was damaged"]
        record = next((record for record in self.earlier if job.label in record.outputs), None)
        if record is None:
            return ["new"]
        try:
            before = record.entry(self.out, job.label).inputs
        except DamagedOutputError:
            return ["its stored output was missing"]
        changed = [name for name, digest in job.inputs.items() if before.get(name) != digest]
        if PACKAGE_VERSION in changed:
            changed = [PACKAGE_VERSION]  # another release may name its arguments otherwise
        return [f"{name} changed" for name in changed]
