"""The log of which model was put to use, which was not, and why. It is only ever added to."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store.documents import read_document, write_document
from ehrpipe.store.folder import PROMOTIONS, Folder, now

Action = Literal["promoted", "refused", "waiting", "rolled back"]


@dataclass(frozen=True)
class Event:
    run: str
    action: Action
    reason: str
    at: str


def read_events(out: Folder) -> list[Event]:
    """Oldest first."""
    path = out.root / PROMOTIONS
    if not path.exists():
        return []
    try:
        return [Event(**event) for event in read_document(path)["events"]]
    except (DamagedOutputError, KeyError, TypeError):
        raise DamagedOutputError(
            f"{path}: is damaged. Delete it, which forgets every `promote` and `rollback`, "
            "and then check `ehrpipe models`."
        ) from None


def add_events(out: Folder, runs: Iterable[str], action: Action, reason: str) -> None:
    """Under the folder's lock. The file is replaced whole, so a kill leaves the old or the new."""
    events = [*read_events(out), *(Event(run, action, reason, now()) for run in runs)]
    write_document(out.root / PROMOTIONS, {"events": list(map(asdict, events))}, out.file_mode)


def promoted_runs(events: Iterable[Event]) -> list[str]:
    """In the order in which they were last promoted, without those rolled back since."""
    runs: list[str] = []
    for event in events:
        if event.action in ("promoted", "rolled back"):
            runs = [run for run in runs if run != event.run]
            runs += [event.run] * (event.action == "promoted")
    return runs
