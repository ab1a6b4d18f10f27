"""The one way in which a command ends: whatever happens, its summary says so."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ehrpipe.commands import publishing
from ehrpipe.commands.upkeep import keeping_only
from ehrpipe.config.convert import to_tree
from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Executor, Runner
from ehrpipe.errors import EhrpipeError, explain, without_values
from ehrpipe.results.summary import Status, Summary
from ehrpipe.store import records
from ehrpipe.store.folder import REPORT, Folder, now
from ehrpipe.store.records import Record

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
            reruns={name: vars(tally) for name, tally in tallies.items()},
        )


@contextmanager
def ending(
    run: Recording, publish: Callable[[Summary], None], report: Path | None
) -> Iterator[None]:
    """Publishes the summary after the block, also where it raises or is interrupted."""

    def end(status: Status, message: str | None = None) -> None:
        run.summary = run.ended_as(status, message)
        publish(run.summary)
        if status != "interrupted":  # Ctrl-C waits for no server
            run.executor.runner.ended(run.summary)

    try:
        yield
    except Exception as error:
        safe = without_values(error, run.summary.command)
        with suppress(OSError):  # a full disk takes no record, and the first error says why
            end("failed", explain(safe).message)
        if report and isinstance(error, EhrpipeError) and run.summary.verdict == "failed":
            raise type(error)(f"{error}\nReport: {report}") from None
        raise
    except BaseException:
        with suppress(OSError):
            end("interrupted", "The command was interrupted. Run it again to carry on from there.")
        raise
    end("passed")


@dataclass
class RunRecording(Recording):
    """A command that adds a run to an output folder."""

    config: Config
    inherited: dict[str, str]  # the entries of earlier runs that still hold for this one
    baseline: str | None = None  # the profile that drift was measured against

    def record(self, summary: Summary | None = None) -> Record:
        summary = summary or self.summary
        outputs = self.inherited | self.executor.outputs
        return Record(summary.run, to_tree(self.config), summary.to_dict(), outputs, self.baseline)

    def commit(self, summary: Summary) -> None:
        publishing.commit(self.executor.out, self.record(summary))


@contextmanager
def recording(
    out: Folder, command: str, config: Config, runner: Runner, shown_as: Path
) -> Iterator[RunRecording]:
    """Inside the folder's lock. `shown_as` is the folder as the user wrote it."""
    records.repair_index(out)
    publishing.refuse_files_of_others(out)
    earlier = list(islice(records.newest_first(out, skip_damaged=True), _RUNS_CONSULTED))
    summary = Summary.begin(records.next_run_id(out), command, config)
    run = RunRecording(
        summary, Executor(out, runner, earlier, config.execution.workers), config, {}
    )
    with keeping_only(out, config.output.keep_runs), ending(run, run.commit, shown_as / REPORT):
        yield run
