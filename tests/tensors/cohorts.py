"""Small cohorts as plain Python, and the shards and label files that hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.tensors.prepared import Prepared
from ehrpipe.tensors.shards import SPLITS, Shard, write_shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary

VOCABULARY_SIZE = 40
RISKY_CODE = 5


@dataclass(frozen=True)
class Visit:
    codes: Sequence[int]
    age: int = 60
    blocks: Sequence[int] | None = None
    gap_days: float = 30.0
    label: tuple[float, int] | None = None  # duration and event, at a landmark


@dataclass(frozen=True)
class Subject:
    visits: Sequence[Visit]
    split: str = "train"
    sex: int = 1


def shard_of(subjects: Sequence[Subject]) -> Shard:
    visits = [(i, visit) for subject in subjects for i, visit in enumerate(subject.visits)]
    return Shard(
        codes=np.array([code for _, v in visits for code in v.codes], np.int32),
        ages=np.array([v.age for _, v in visits for _ in v.codes], np.uint8),
        visit_ids=np.array([i for i, v in visits for _ in v.codes], np.int32),
        blocks=np.array([b for _, v in visits for b in v.blocks or [0] * len(v.codes)], np.uint8),
        visit_offsets=np.cumsum([0, *(len(v.codes) for _, v in visits)]),
        subject_offsets=np.cumsum([0, *(len(subject.visits) for subject in subjects)]),
        gap_days=np.array([v.gap_days if i else np.nan for i, v in visits], np.float32),
        sex=np.array([subject.sex for subject in subjects], np.uint8),
        split=np.array([SPLITS.index(subject.split) for subject in subjects], np.uint8),
    )


def labels_of(subjects: Sequence[Subject]) -> pa.Table:
    visits = [visit for subject in subjects for visit in subject.visits]
    rows = [(index, *visit.label) for index, visit in enumerate(visits) if visit.label]
    types = {"visit_index": pa.int64(), "duration_days": pa.float64(), "event": pa.int8()}
    return pa.table(
        {name: pa.array([row[i] for row in rows], types[name]) for i, name in enumerate(types)}
    )


def prepare(
    folder: Path,
    subjects: Sequence[Subject],
    *,
    shards: int = 2,
    horizons_days: tuple[int, ...] = (30, 365),
    causes: int = 1,
    vocabulary_size: int = VOCABULARY_SIZE,
) -> Prepared:
    """The subjects keep their order from shard to shard."""
    bounds = np.linspace(0, len(subjects), shards + 1).astype(int)
    folders = tuple(folder / f"shard-{number}" for number in range(shards))
    for shard, start, end in zip(folders, bounds, bounds[1:], strict=False):
        write_shard(shard_of(subjects[start:end]), shard)
        pq.write_table(labels_of(subjects[start:end]), shard / "labels.parquet")
    ordinary = (f"code {number}" for number in range(len(SPECIAL_CODES), vocabulary_size))
    Vocabulary((*SPECIAL_CODES, *ordinary)).save(folder)
    labels = tuple(shard / "labels.parquet" for shard in folders)
    return Prepared(folders, labels, folder, "mortality", horizons_days, causes)


def random_subjects(
    count: int, seed: int = 0, *, most_codes: int = 6, hazard_ratio: float = 1.0
) -> list[Subject]:
    """Visits come every 60 days until death, so a record's length gives its outcome away.

    The hazard is constant but for `hazard_ratio`, which applies from the first visit on to
    subjects whose visits hold RISKY_CODE. No other code says anything.
    """
    random = np.random.default_rng(seed)
    subjects = []
    for _ in range(count):
        risky = [RISKY_CODE] if random.random() < 0.3 else []
        death_day = random.exponential(700 / (hazard_ratio if risky else 1))
        age = int(random.integers(20, 85))
        visits = []
        for day in range(0, min(int(death_day) + 1, int(random.integers(60, 900))), 60):
            others = random.integers(
                RISKY_CODE + 1, VOCABULARY_SIZE, random.integers(most_codes) + 1
            )
            left = death_day - day
            visits.append(
                Visit(
                    codes=risky + np.unique(others).tolist(),
                    age=age + day // 365,
                    gap_days=float(random.integers(1, 400)),
                    label=(min(left, 365), int(left <= 365)),
                )
            )
        split = SPLITS[random.choice(3, p=[0.5, 0.15, 0.35])]
        subjects.append(Subject(visits, split, sex=int(random.integers(3))))
    return subjects
