"""What more landmarks and more outcomes cost. Each figure is a ratio of CPU times in one process.

python benchmarks/studies.py
"""

import tempfile
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import ehrpipe
from ehrpipe.simulation.mimic import simulate

STAYS, CODES, HOURS = 100, 10, 30 * 24
MAPPING = """
source:
  subject_id: id
  subjects: {file: stays, birth: birth, death: death}
  visits: {file: stays, start: start, end: end}
  events:
    results: {file: results, code: "LAB//{code}", value: value, time: time}
  follow_up_ends: 2020-12-31
"""
OUTCOMES = {"death": "death", "readmission": "next_visit", "bleed": {"prefixes": "DX//ICD10//K92"}}
# A fixed number of epochs, so that early stopping does not decide the ratio.
TRAINING = {
    "training.epochs": 3,
    "training.patience": 3,
    "training.cross_validate": False,
    "evaluation.baselines": False,
}


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def write_stays(folder: Path) -> None:
    """Thirty days each, with a result for every code every hour."""
    start = datetime(2020, 1, 1, 8)
    end = pl.lit(start + timedelta(hours=HOURS + 1))
    stays = pl.select(id=pl.int_range(STAYS), birth=pl.lit("1950-01-01"), start=start, end=end)
    stays.with_columns(death=pl.when(pl.col("id") % 4 == 0).then(end)).write_parquet(
        folder / "stays.parquet"
    )
    row = pl.int_range(STAYS * CODES * HOURS)
    pl.select(
        id=row // (CODES * HOURS),
        code=row % CODES,
        time=start + pl.duration(hours=row // CODES % HOURS),
        value=np.random.default_rng(0).normal(size=STAYS * CODES * HOURS).round(2),
    ).write_parquet(folder / "results.parquet")
    (folder / "ehrpipe.yaml").write_text(MAPPING)


def more_landmarks(folder: Path) -> None:
    """The tables are read once. What is timed is every stage that depends on the landmarks."""
    data, out = folder / "stays", folder / "stays-out"
    data.mkdir()
    write_stays(data)

    def size() -> int:
        return sum(path.stat().st_size for path in (out / "store").rglob("*") if path.is_file())

    def prepare(every: int) -> None:
        times = [f"{hour}h" for hour in range(every, HOURS + 1, every)]
        ehrpipe.prepare(data, out, settings={"task.landmarks": {"after_visit_start": times}})

    prepare(every=HOURS)
    for every in (48, 24, 12, 6):
        before, seconds = size(), cpu_seconds(partial(prepare, every))
        megabytes = (size() - before) / 1e6
        print(f"{HOURS // every:>3} landmarks a stay: {seconds:5.1f} s, {megabytes:5.1f} MB")


def more_outcomes(folder: Path) -> None:
    """All of `ehrpipe train`: fitting, calibration, predictions and metrics."""
    simulate(folder / "cohort", 1000)

    def train(count: int, kind: str) -> float:
        out = folder / f"{kind}-{count}"
        task = {"task.outcomes": dict(list(OUTCOMES.items())[:count])}
        ehrpipe.prepare(folder / "cohort", out, settings=task)
        return cpu_seconds(partial(ehrpipe.train, out, settings=TRAINING | {"model.kind": kind}))

    train(1, "linear")  # to import torch
    for kind in ("behrt", "blend"):
        one, three = train(1, kind), train(3, kind)
        print(f"{kind}: one outcome takes {one:.1f} s, and three {three / one:.2f} times that")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        more_landmarks(Path(scratch))
        more_outcomes(Path(scratch))
