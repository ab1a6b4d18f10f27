"""Runs one of the Python statements of commands.py, in a process of its own.

With a setup, only the statement is timed. It is repeated for two seconds, and the median is kept.
"""

import json
import os
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

REPEAT_SECONDS = 2


def clocks() -> tuple[float, float]:
    children = os.times()
    cpu_seconds = time.process_time() + children.children_user + children.children_system
    return time.perf_counter(), cpu_seconds


def main(statement: str, setup: str, variables: str) -> None:
    names = json.loads(variables)
    exec(setup, names)
    readings = [clocks()]
    while len(readings) == 1 or (setup and readings[-1][0] - readings[0][0] < REPEAT_SECONDS):
        exec(statement, names)
        readings.append(clocks())
    if setup:
        medians = [
            statistics.median(after - before for before, after in pairwise(clock))
            for clock in zip(*readings, strict=True)
        ]
        Path(names["to"]).with_suffix(".timing").write_text(json.dumps(medians))


if __name__ == "__main__":
    main(*sys.argv[1:])
