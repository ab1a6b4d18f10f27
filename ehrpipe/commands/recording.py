"""The one way in which a command ends: whatever happens, its summary says so.

A run is recorded first. Then its copies are refreshed: in its task's folder, and at the top.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ehrpipe.commands.upkeep import keeping_only
from ehrpipe.config.convert import to_tree
from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.errors import DamagedOutputError, EhrpipeError, explain, without_values
from ehrpipe.facts import Rerun
from ehrpipe.registry import history
from ehrpipe.report.page import render_report
from ehrpipe.results.summary import Status, Summary
from ehrpipe.store import records
from ehrpipe.store.documents import to_json, write_document
from ehrpipe.store.folder import (
    FAULTY_ROWS,
    PREDICTIONS,
    PUBLISHED,
    REJECTS,
    REPORT,
    SUMMARY,
    TASKS,
    Folder,
    now,
    task_folder,
)
from ehrpipe.store.publish import Written, publish, published, refuse_files_of_others
from ehrpipe.store.records import Record

Copies = dict[str, str | Path]  # a text or a stored file, by its place in the output folder

_RUNS_CONSULTED = 10  # for why a stage runs again


@dataclass
class Recording:
    """A command under way. It brings `summary` up to date as it learns more."""

    summary: Summary
    executor: Executor

    def ended_as(self, status: Status, message: str | None = None) -> Summary:
        tallies = self.executor.tallies
        return replace(
            self.summary,
            status=status,
            message=message,
            finished=None if status == "unfinished" else now(),
            stages={name: "ran" if tally.ran else "cached" for name, tally in tallies.items()},
            reruns={
                name: Rerun(ran=tally.ran, cached=tally.cached, why=tally.why)
                for name, tally in tallies.items()
            },
        )


@contextmanager
def ending(run: Recording, write: Callable[[Summary], None], report: Path | None) -> Iterator[None]:
    """Writes the summary after the block, also where it raises or is interrupted."""

    def end(status: Status, message: str | None = None) -> None:
        run.summary = run.ended_as(status, message)
        write(run.summary)
        if status != "interrupted":  # Ctrl-C waits for no server
            run.executor.runner.ended(run.summary)

    try:
        yield
    except Exception as error:
        safe = without_values(error, run.summary.command)
        with suppress(OSError):  # a full disk takes no record, and the first error says why
            end("failed", str(explain(safe)))
        if report and isinstance(error, EhrpipeError) and run.summary.verdict == "failed":
            raise type(error)(f"{error}\nReport: {report}") from None
        raise
    except BaseException:
        with suppress(OSError):
            end("interrupted", "The command was interrupted. Run it again to carry on from there.")
        raise
    end("passed")


def _results(out: Folder, record: Record, report: str) -> Copies:
    """The predictions are those of the task's latest sound data."""
    copies: Copies = {SUMMARY: to_json(record.summary), REPORT: report}
    sound = history.latest_sound(out, record.task)
    if sound and sound.has("predict"):
        with suppress(DamagedOutputError):  # `verify` reports it, and `train` repairs it
            copies[PREDICTIONS] = sound.entry(out, "predict").path(PREDICTIONS)
    return copies


def _refresh_copies(out: Folder, copies: Copies, folders: Collection[str]) -> None:
    """At the top, and in these tasks' folders. A copy of ours is replaced even if it was edited."""
    listed = published(out) or {}
    of_others = {
        name: digests
        for name, digests in listed.items()
        if name.startswith(f"{TASKS}/") and name.rpartition("/")[0] not in folders
    }

    def note(files: Written) -> None:
        write_document(out.root / PUBLISHED, {"files": {**of_others, **files}}, out.file_mode)

    publish(out, copies, dict.fromkeys({*listed, *copies} - of_others.keys()), note)


def _commit(out: Folder, record: Record, report: str, without_copies: Collection[str]) -> None:
    records.write_record(out, record)
    copies = _results(out, record, report)
    by_folder = {task_folder(record.task): dict(copies)}
    for task in without_copies:
        if latest := history.latest_run(out, task):
            its_report = render_report(history.summary_of(latest))
            by_folder[task_folder(task)] = _results(out, latest, its_report)
    for folder, results in by_folder.items():
        copies |= {f"{folder}/{name}": content for name, content in results.items()}
    for label, prefix in (("rejects", ""), ("validate", ""), ("data-docs", "data-docs/")):
        if record.has(label):
            with suppress(DamagedOutputError):  # `train` may have been given a part of a folder
                entry = record.entry(out, label)
                copies |= {prefix + name: entry.path(name) for name in entry.files}
    _refresh_copies(out, copies, by_folder)


def _refuse_files_of_others(out: Folder, tasks: Collection[str]) -> None:
    """A user's file can have the name of a copy that no run has made yet."""
    listed = published(out)
    if listed is None and records.run_ids(out):
        return  # the list is lost, and earlier runs may have written them all
    folders = map(task_folder, tasks)
    names = [f"{folder}/{name}" for folder in folders for name in (SUMMARY, REPORT, PREDICTIONS)]
    names += [PREDICTIONS, REJECTS, FAULTY_ROWS]
    refuse_files_of_others(out.root, names, dict.fromkeys(listed or {}))


@dataclass
class RunRecording(Recording):
    """A command that adds a run to an output folder."""

    config: Config
    inherited: dict[str, str]  # the entries of earlier runs that still hold for this one
    without_copies: list[str]  # other tasks that have no folder under tasks/ yet
    baseline: str | None = None  # the profile that drift was measured against

    def record(self, summary: Summary | None = None) -> Record:
        summary = summary or self.summary
        outputs = self.inherited | self.executor.outputs
        return Record(summary.run, to_tree(self.config), summary.to_dict(), outputs, self.baseline)

    def commit(self, summary: Summary) -> None:
        _commit(
            self.executor.out, self.record(summary), render_report(summary), self.without_copies
        )


@contextmanager
def recording(
    out: Folder,
    command: str,
    config: Config,
    runner: Runner,
    shown_as: Path,
    *,
    task_is_named: bool = True,
) -> Iterator[RunRecording]:
    """Inside the folder's lock. `shown_as` is the folder as the user wrote it."""
    records.repair_index(out)
    task, known, listed = config.task.name, history.tasks(out), published(out) or {}
    history.refuse_taken_name(out, config, known, is_named=task_is_named)
    others = [t for t in known if t != task and f"{task_folder(t)}/{SUMMARY}" not in listed]
    _refuse_files_of_others(out, [task, *others])
    earlier = list(islice(records.newest_first(out, skip_damaged=True), _RUNS_CONSULTED))
    earlier.sort(key=lambda run: run.task != task)  # the task's own come first
    summary = Summary.begin(records.next_run_id(out), command, config)
    executor = Executor(out, runner, earlier, config.execution.workers)
    run = RunRecording(summary, executor, config, {}, others)
    with (
        keeping_only(out, config.output.keep_runs, task),
        ending(run, run.commit, shown_as / REPORT),
    ):
        yield run
