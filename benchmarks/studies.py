"""What more landmarks and more outcomes cost. The figures of each table come from one process.

python benchmarks/studies.py
"""

import statistics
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
SUBJECTS, ROUNDS = 6_000, 3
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
# The defaults, but with every epoch, so that early stopping decides no ratio.
TRAINING = {"training.epochs": 6, "training.patience": 6}


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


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
        before, seconds = size(), timed(partial(prepare, every))
        megabytes = (size() - before) / 1e6
        print(f"{HOURS // every:>3} landmarks a stay: {seconds:5.1f} s, {megabytes:5.1f} MB")


def more_outcomes(folder: Path) -> None:
    """All of `ehrpipe train`: the blend, its baselines, calibration, predictions and metrics."""
    simulate(folder / "cohort", SUBJECTS)

    def train(count: int, name: str, **settings: object) -> float:
        out = folder / f"{name}-{count}"
        task = {"task.outcomes": dict(list(OUTCOMES.items())[:count])}
        ehrpipe.prepare(folder / "cohort", out, settings=task)
        return timed(partial(ehrpipe.train, out, settings=TRAINING | settings))

    train(1, "warm-up", **{"model.kind": "linear", "evaluation.baselines": False})
    ratios = []
    for number in range(ROUNDS):
        one, three = (train(count, f"round-{number}") for count in (1, 3))
        print(f"One outcome takes {one:.1f} s, and three take {three:.1f} s")
        ratios.append(three / one)
    print(f"The median ratio is {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        more_landmarks(Path(scratch))
        more_outcomes(Path(scratch))
