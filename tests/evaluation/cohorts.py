"""Small prepared folders, built from plain lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.tensors.prepared import Prepared
from ehrpipe.tensors.shards import SEXES, SPLITS, Shard, write_shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary

CODES = 40
RISKY_CODE = 7


@dataclass(frozen=True)
class Visit:
    codes: Sequence[int]
    duration_days: float = 365
    event: int = 0
    gap_days: float = 100
    risk: float = 0.1  # true, at one year


@dataclass(frozen=True)
class Subject:
    visits: Sequence[Visit]
    split: str = "held_out"
    age: int = 70
    sex: str = "female"


def draw_subjects(count: int, seed: int = 0) -> list[Subject]:
    """The outcome depends on age and one code. A rival event and censoring each hide a third."""
    rng = np.random.default_rng(seed)
    subjects = []
    for _ in range(count):
        age, visits = int(rng.integers(30, 90)), []
        for _ in range(rng.integers(1, 4)):
            codes = {*rng.integers(8, CODES, 4).tolist(), *[RISKY_CODE] * (rng.random() < 0.3)}
            rate = 0.2 * np.exp((age - 60) / 30) * (5 if RISKY_CODE in codes else 1)
            years = [min(rng.exponential(2), 1), rng.exponential(1 / rate), rng.exponential(2)]
            risk = rate / (rate + 0.5) * -np.expm1(-(rate + 0.5))
            visits.append(Visit(sorted(codes), 365 * min(years), int(np.argmin(years)), risk=risk))
        split = str(rng.choice(SPLITS, p=[0.5, 0.15, 0.35]))
        subjects.append(Subject(visits, split, age, str(rng.choice(SEXES[1:]))))
    return subjects


def true_risks(subjects: Sequence[Subject]) -> np.ndarray:
    return np.array([visit.risk for subject in subjects for visit in subject.visits])[:, None]


def write_prepared(
    folder: Path, subjects: Sequence[Subject], horizons_days: tuple[int, ...] = (365,)
) -> Prepared:
    """Three shards, of which the middle one is empty."""
    folder.mkdir(exist_ok=True)
    codes = SPECIAL_CODES + tuple(f"code {index}" for index in range(len(SPECIAL_CODES), CODES))
    Vocabulary(codes).save(folder)
    half = len(subjects) // 2
    shards = tuple(folder / f"shard-{index}" for index in range(3))
    for shard, part in zip(shards, (subjects[:half], [], subjects[half:]), strict=True):
        _write_part(shard, part)
    labels = tuple(shard / "labels.parquet" for shard in shards)
    return Prepared(shards, labels, folder, "test", horizons_days, causes=2)


def _write_part(folder: Path, subjects: Sequence[Subject]) -> None:
    rows = [
        (index, subject, number, visit)
        for index, subject in enumerate(subjects)
        for number, visit in enumerate(subject.visits)
    ]
    sizes = [len(visit.codes) for *_, visit in rows]
    ages = [subject.age for _, subject, _, _ in rows]
    shard = Shard(
        codes=np.array([code for *_, visit in rows for code in visit.codes]),
        ages=np.repeat(ages, sizes),
        visit_ids=np.repeat([number for _, _, number, _ in rows], sizes),
        blocks=np.zeros(sum(sizes)),
        visit_offsets=np.cumsum([0, *sizes]),
        subject_offsets=np.cumsum([0, *(len(subject.visits) for subject in subjects)]),
        gap_days=np.array([visit.gap_days if number else np.nan for _, _, number, visit in rows]),
        sex=np.array([SEXES.index(subject.sex) for subject in subjects]),
        split=np.array([SPLITS.index(subject.split) for subject in subjects]),
    )
    write_shard(shard, folder)
    labels = {
        "subject_index": pa.array([index for index, *_ in rows], pa.int32()),
        "visit_index": pa.array(range(len(rows)), pa.int64()),
        "duration_days": pa.array([visit.duration_days for *_, visit in rows], pa.float64()),
        "event": pa.array([visit.event for *_, visit in rows], pa.int8()),
        "split": pa.array([subject.split for _, subject, _, _ in rows], pa.string()),
        "age": pa.array(ages, pa.uint8()),
        "sex": pa.array([subject.sex for _, subject, _, _ in rows], pa.string()),
    }
    pq.write_table(pa.table(labels), folder / "labels.parquet")
