"""The time and peak memory of a command and its children."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.1

Command = list[str | Path]


@dataclass(frozen=True)
class Measure:
    seconds: float
    peak_bytes: int
    disk_bytes: int = 0
    rows: int = 0  # as ehrpipe counts them
    samples_per_second: float | None = None


def run(command: Command, work: Path, settings: dict[str, str] | None = None) -> Measure:
    """Memory is the largest sampled sum of resident sizes, so shared pages count for each user."""
    # The peers start their own tools by name. A home of its own keeps every cache in `work`, and
    # leaving out PREFECT_* keeps a configured server out of the timing.
    environment = {
        **{key: value for key, value in os.environ.items() if not key.startswith("PREFECT_")},
        "PATH": f"{Path(command[0]).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(work),
        **(settings or {}),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    sizes, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            sizes.append(resident_bytes(process.pid))

    with (work / "log").open("w") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, cwd=work)
        threading.Thread(target=sample, daemon=True).start()
        status = process.wait()
        seconds = time.perf_counter() - started
        done.set()
    if status:
        tail = (work / "log").read_text()[-3000:]
        sys.exit(f"{tail}\n{' '.join(map(str, command))} ended with {status}")
    return Measure(seconds, max(sizes))


def resident_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total
