"""The log of which model was put to use, which was not, and why. It is only ever added to."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Literal

from ehrpipe.errors import DamagedOutputError
from ehrpipe.store.documents import write_document
from ehrpipe.store.entries import read_sealed, sealed
from ehrpipe.store.folder import PROMOTIONS, Folder, now

Action = Literal["promoted", "refused", "waiting", "rolled back"]


@dataclass(frozen=True)
class Event:
    run: str
    action: Action
    reason: str
    at: str
    weights: str | None = None  # their digest, by which the model is known if it is trained again


def read_events(out: Folder) -> list[Event]:
    """Oldest first."""
    path = out.root / PROMOTIONS
    if not path.exists():
        return []
    try:
        return [Event(**event) for event in read_sealed(path, optional=True)["events"]]
    except (DamagedOutputError, KeyError, TypeError):
        raise DamagedOutputError(
            f"{path}: is damaged. Delete it, which forgets every `promote` and `rollback`, "
            "and then check `ehrpipe models`."
        ) from None


def add_events(out: Folder, weights: Mapping[str, str | None], action: Action, reason: str) -> None:
    """One for each run, under the folder's lock. A kill leaves the old file or the new."""
    added = (Event(run, action, reason, now(), digest) for run, digest in weights.items())
    log = {"events": [asdict(event) for event in (*read_events(out), *added)]}
    write_document(out.root / PROMOTIONS, sealed(log), out.file_mode)


def promoted_runs(events: Iterable[Event]) -> list[str]:
    """In the order in which they were last promoted, without those rolled back since."""
    runs: list[str] = []
    for event in events:
        runs = [run for run in runs if run != event.run]
        if event.action == "promoted":
            runs.append(event.run)
    return runs
