"""Which of each task's models is in use, by a log of decisions that is only ever added to."""

import getpass
import os
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store import records
from ehrpipe.store.documents import write_document
from ehrpipe.store.entries import read_sealed, sealed
from ehrpipe.store.folder import PROMOTIONS, Folder, now
from ehrpipe.store.records import Record
from ehrpipe.store.upgrade import old_records

Action = Literal["promoted", "refused", "waiting", "rolled back", "replaced"]


@dataclass(frozen=True)
class Event:
    run: str
    task: str
    action: Action
    reason: str
    at: str
    weights: str | None = None  # their digest, by which the model is known if it is trained again
    by: str | None = None  # None where an earlier release made the decision


def who() -> str:
    """The account that runs this process, and its machine."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's account may have no name
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"


def read_log(out: Folder) -> list[dict[str, Any]]:
    """Oldest first."""
    path = out.root / PROMOTIONS
    if not path.exists():
        return []
    try:
        return list(read_sealed(path, optional=True)["events"])
    except (DamagedOutputError, KeyError, TypeError):
        raise DamagedOutputError(
            f"{path}: is damaged. Delete it, which forgets every `promote` and `rollback`, "
            "and then check `ehrpipe models`."
        ) from None


def _told_by_the_runs(models: Mapping[str, Record | None]) -> list[dict[str, Any]]:
    """What the runs that the log lacks say of themselves."""
    events: list[dict[str, Any]] = []
    for run_id, record in sorted(models.items()):
        if record:
            told = {"run": run_id, "at": record.summary["finished"] or ""}
            events.append(told | old_records.decision_of(record.summary))
        else:  # it may have replaced the model of any task
            promoted = {e.get("task"): e for e in events if e["action"] == "promoted"}
            events += [
                e | {"run": run_id, "reason": "Its record is damaged."} for e in promoted.values()
            ]
    return events


@dataclass(frozen=True)
class Standings:
    """A folder's models, and what was decided about each."""

    out: Folder
    runs: list[Record]  # the intact ones, newest first
    # By the run that trained it, with the first run that still holds it. A run whose record is
    # damaged keeps its place, with None, so that no older model moves up.
    models: dict[str, Record | None]
    events: list[Event]  # oldest first

    @classmethod
    def read(cls, out: Folder) -> "Standings":
        runs = {run_id: records.intact_record(out, run_id) for run_id in records.run_ids(out)}
        intact = [run for run in reversed(runs.values()) if run]
        models: dict[str, Record | None] = {run_id: None for run_id in runs if not runs[run_id]}
        models |= {run.trained_in: run for run in intact if run.has_model}
        log = read_log(out)
        logged = {event["run"] for event in log}
        unlogged = _told_by_the_runs({run: models[run] for run in models.keys() - logged})
        tasks = {run_id: run.task for run_id, run in models.items() if run}
        events = old_records.with_tasks([*unlogged, *log], tasks, intact[0].task if intact else "")
        return cls(out, intact, models, [Event(**event) for event in events])

    def in_use(self, task: str) -> dict[str, Record | None]:
        """In the order of their last promotion, so the current model is the last.

        A promotion counts only once its run has passed, and until it is rolled back.
        """
        promoted: dict[str, Record | None] = {}
        for event in self.events:
            if event.task == task and event.run in self.models:
                promoted.pop(event.run, None)
                if event.action == "promoted":
                    promoted[event.run] = self.models[event.run]
        return promoted

    @property
    def tasks_in_use(self) -> list[str]:
        return sorted(filter(self.in_use, {event.task for event in self.events}))

    @property
    def tasks(self) -> list[str]:
        in_use, summaries = self.tasks_in_use, [run.summary for run in self.runs]
        return sorted({*in_use, *old_records.task_names(summaries, in_use)})

    def current(self, task: str) -> Record | None:
        run_id, record = next(reversed(self.in_use(task).items()), ("", None))
        if run_id and record is None:
            raise DamagedOutputError(
                f"{self.out.root / 'runs' / run_id}.json: the record of the current model of "
                f'"{task}" is missing or damaged. Train again, or choose another model with '
                "`ehrpipe rollback` or `ehrpipe promote`."
            )
        return record

    def previous(self, task: str) -> Record | None:
        """The last model in use but for the current one. Runs on the same data give the same."""
        current, *earlier = [*reversed(self.in_use(task).values()), None]
        address = current and current.model_address
        return next((run for run in earlier if run and run.model_address != address), None)

    def rollback_of(self, record: Record) -> Event | None:
        """That of this run's weights, under whichever ID, unless they were promoted since."""
        wanted = record.weights_digest(self.out)
        events = [event for event in self.events if event.task == record.task]
        runs = {
            event.run
            for event in events
            if event.weights == wanted
            or ((run := self.models.get(event.run)) and run.weights_digest(self.out) == wanted)
        }
        moves = [e for e in events if e.run in runs and e.action in ("promoted", "rolled back")]
        return moves[-1] if moves and moves[-1].action == "rolled back" else None

    def add(
        self, task: str, runs: Mapping[str, Record | None], action: Action, reason: str
    ) -> None:
        """An event for each run, under the folder's lock. A kill leaves the old log or the new."""
        weights = {name: run.weights_digest(self.out) for name, run in runs.items() if run}
        added = (Event(run, task, action, reason, now(), weights.get(run), who()) for run in runs)
        log = {"events": [asdict(event) for event in (*self.events, *added)]}
        write_document(self.out.root / PROMOTIONS, sealed(log), self.out.file_mode)
