"""A flow of jobs that go wrong and quote a cell: `python faulty.py FOLDER CELL`."""

import errno
import json
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from ehrpipe.flows.tasks import RETRY_DELAYS_SECONDS, TaskRunner, reporting
from prefect import flow

from ehrpipe.engine.stage import stage
from ehrpipe.errors import DataError
from ehrpipe.store.folder import Folder

folder, cell = Path(sys.argv[1]), sys.argv[2]
attempts, running, most_at_once = Counter(), set(), [0]
first_two = threading.Barrier(2)


@stage(version=1)
def build(folder, name) -> None:
    attempts[name] += 1
    running.add(threading.get_ident())
    most_at_once.append(len(running))
    if attempts[name] == 1 and name in ("io", "data"):
        first_two.wait(timeout=60)  # it fails unless they run side by side
        time.sleep(0.3)  # in which a third job would start, if it could
    running.remove(threading.get_ident())
    if name == "io" and attempts[name] < 3:
        raise OSError(errno.EIO, cell)
    if name == "data":
        raise DataError("The data failed validation.")
    if name == "bug":
        raise ValueError(cell)


@flow
def faulty():
    with reporting():
        names = ["io", "data", "bug", "sound"]
        jobs = [build(name).of(name) for name in names]
        outcomes = TaskRunner().run(Folder.create(folder), jobs, 2)
        kinds = {
            name: type(outcome).__name__ for name, outcome in zip(names, outcomes, strict=True)
        }
        report = {"attempts": attempts, "outcomes": kinds, "most_at_once": max(most_at_once)}
        (folder / "report.json").write_text(json.dumps(report))
        raise ValueError(cell)


if __name__ == "__main__":
    import distributed  # noqa: F401  # it makes exceptions pickle with their context

    RETRY_DELAYS_SECONDS[:] = [0.1] * len(RETRY_DELAYS_SECONDS)
    faulty(return_state=True)
