"""`ehrpipe validate` on a million failing rows, against the same rows clean.

python benchmarks/failing_rows.py [--rounds 3]
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

from ehrpipe.simulation.mimic import simulate

ROWS = 1_000_000
FAULTS = {
    "clean": pl.all(),
    "unknown subjects": pl.format("x{}", pl.int_range(ROWS)).alias("subject_id"),
    "unreadable times": pl.format("soon {}", pl.int_range(ROWS)).alias("starttime"),
    "malformed rows": pl.lit("one cell,too many").alias("drug"),
}


def seconds(data: Path, out: Path, exit_code: int) -> float:
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "ehrpipe", "validate", data, "--out", out, "--no-prefect"]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != exit_code:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def main(scratch: Path, rounds: int) -> None:
    simulate(scratch / "source", 16_000, scenario="benchmark")
    table = scratch / "source" / "hosp" / "prescriptions.csv.gz"
    rows = pl.read_csv(table, infer_schema=False).head(ROWS)
    rows = rows.with_columns(pl.all().str.replace_all('[,"]', " "))
    table.unlink()
    for name, fault in FAULTS.items():
        shutil.copytree(scratch / "source", scratch / name)
        path = scratch / name / "hosp" / "prescriptions.csv"
        rows.with_columns(fault).write_csv(path, quote_style="never")
    times: dict[str, list[float]] = {name: [] for name in FAULTS}
    for _ in range(rounds):
        for name in FAULTS:
            times[name].append(seconds(scratch / name, scratch / "out", 3 * (name != "clean")))
    for name, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own, times["clean"], strict=True))
        print(f"{name}: {statistics.median(own):.1f} s, {ratio:.2f} times the clean run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), parser.parse_args().rounds)
