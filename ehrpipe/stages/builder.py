"""Runs the jobs whose entries are missing, and remembers what ran and why."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from ehrpipe.config.settings import ExecutionSettings
from ehrpipe.errors import DamagedOutputError, EhrpipeError, UsageError, without_values
from ehrpipe.store.entries import Entry, Job, build_entry, digest_of, intact_entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record

Outcome = Entry | EhrpipeError
Execute = Callable[[Folder, Sequence[Job], int], list[Outcome]]  # at most so many jobs at once
Say = Callable[[str], None]
Result = TypeVar("Result")

_MOST_WORKERS = 8  # each holds a partition in memory, and Polars has threads of its own


def run_job(out: Folder, job: Job) -> Entry:
    """The stage boundary. Raises only an EhrpipeError, or an OSError that may pass if retried."""
    try:
        return build_entry(out, job)
    except Exception as error:
        safe = without_values(error, job.label)
    raise safe  # outside the handler, so that the original is not attached as context


def run_here(out: Folder, jobs: Sequence[Job], workers: int) -> list[Outcome]:
    def attempt(job: Job) -> Outcome:
        try:
            return run_job(out, job)
        except EhrpipeError as error:
            return error

    return in_threads([partial(attempt, job) for job in jobs], workers)


def in_threads(calls: Sequence[Callable[[], Result]], workers: int) -> list[Result]:
    if len(calls) == 1:
        return [calls[0]()]  # in this thread, where Ctrl-C reaches it
    pool = ThreadPoolExecutor(workers)
    try:
        return list(pool.map(lambda call: call(), calls))
    except Exception:
        pool.shutdown(cancel_futures=True)  # no job may outlast the lock
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a long read


def refuse_unused_cluster(execute: Execute, settings: ExecutionSettings) -> None:
    if settings.dask_address and execute is run_here:
        raise UsageError(
            "execution.dask_address: jobs reach Dask through Prefect. "
            "Leave out --no-prefect, or remove the setting."
        )


@dataclass
class Builder:
    out: Folder
    execute: Execute
    say: Say
    earlier: Sequence[Record] = ()  # newest first
    workers: int | None = None
    outputs: dict[str, str] = field(default_factory=dict)
    reruns: dict[str, dict[str, Any]] = field(default_factory=dict)
    repaired: dict[str, int] = field(default_factory=dict)  # damaged files, by stage

    @property
    def stages(self) -> dict[str, str]:
        return {stage: "ran" if count["ran"] else "cached" for stage, count in self.reruns.items()}

    def one(self, job: Job) -> Entry:
        return self.all([job])[0]

    def all(self, jobs: Sequence[Job]) -> list[Entry]:
        entries = []
        for outcome in self.attempt(jobs):
            if isinstance(outcome, EhrpipeError):
                raise outcome
            entries.append(outcome)
        return entries

    def attempt(
        self, jobs: Sequence[Job], on_work: Callable[[], None] | None = None
    ) -> list[Outcome]:
        """A stored entry is used only after all its files were hashed again."""
        workers = self.workers or min(os.cpu_count() or 1, _MOST_WORKERS)
        hashings = [partial(intact_entry, job.location(self.out)) for job in jobs]
        found: list[Outcome | None] = in_threads(hashings, workers)
        missing = [index for index, entry in enumerate(found) if entry is None]
        for job, entry in zip(jobs, found, strict=True):
            counts = self.reruns.setdefault(job.stage, {"ran": 0, "cached": 0, "why": []})
            counts["cached" if entry else "ran"] += 1
            if not entry:
                counts["why"] = sorted({*counts["why"], *self._why(job)})
                self.out.discard(job.location(self.out))
        for stage in dict.fromkeys(job.stage for job in jobs):
            self._announce(stage)
        if missing:
            if on_work:
                on_work()
            built = self.execute(self.out, [jobs[index] for index in missing], workers)
            for index, outcome in zip(missing, built, strict=True):
                found[index] = outcome
        for job, entry in zip(jobs, found, strict=True):
            if isinstance(entry, Entry):
                self.outputs[job.label] = entry.address
        return [outcome for outcome in found if outcome is not None]

    def _announce(self, stage: str) -> None:
        counts = self.reruns[stage]
        total = counts["ran"] + counts["cached"]
        share = f" {counts['ran']} of {total}" if total > 1 else ""
        state = f"running{share} ({'; '.join(counts['why'])})" if counts["ran"] else "cached"
        self.say(f"{stage}: {state}")

    def _why(self, job: Job) -> list[str]:
        if job.location(self.out).exists():
            try:
                damaged = len(Entry.open(job.location(self.out)).damaged_files())
            except DamagedOutputError:
                damaged = 1
            self.repaired[job.stage] = self.repaired.get(job.stage, 0) + damaged
            return ["its stored output was damaged"]
        record = next((record for record in self.earlier if job.label in record.outputs), None)
        if record is None:
            return ["new"]
        try:
            before = record.entry(self.out, job.label).inputs
        except DamagedOutputError:
            return ["its stored output was missing"]
        changed = [name for name, v in job.inputs.items() if before.get(name) != digest_of(v)]
        return [f"{name} changed" for name in changed]
