"""The time and peak memory of a command and its children."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Measure:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    auc: float | None = None


class FailedError(Exception):
    pass


def measure(
    command: Sequence[str], environment: dict[str, str], log: Path, limit: float, exit_code: int = 0
) -> Measure:
    """Memory is the largest sampled sum of resident sizes, so shared pages count for each user."""
    sizes, cpu_seconds, done = [0], {}, threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            sizes.append(0)
            with suppress(psutil.NoSuchProcess):
                for each in [process, *process.children(recursive=True)]:
                    sizes[-1] += each.memory_info().rss
                    cpu_seconds[each.pid] = sum(each.cpu_times()[:2])
            if time.perf_counter() - started > limit:
                stop()

    def stop() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    with log.open("w") as output:
        started = time.perf_counter()
        process = psutil.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd=log.parent,
            start_new_session=True,
        )
    threading.Thread(target=sample, daemon=True).start()
    try:
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    finally:
        done.set()
        stop()
    if seconds > limit:
        raise FailedError(f"over {limit:.0f} s")
    if (code := os.waitstatus_to_exitcode(status)) != exit_code:
        raise FailedError(f"exit code {code}: see {log.name}")
    # The kernel counts only the children that were waited for, and the samples miss their ends.
    cpu = max(usage.ru_utime + usage.ru_stime, sum(cpu_seconds.values()))
    return Measure(seconds, cpu, max(sizes))
