"""Small cohorts as plain Python, and the shards and label files that hold them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.tensors.labels import Prepared
from ehrpipe.tensors.shards import SEXES, SPLITS, SUMMARIES, Shard, write_shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, SPECIAL_KINDS, Scale, Vocabulary

VOCABULARY_SIZE = 40
RISKY_CODE = 5
VALUED_CODES = range(20, 30)


@dataclass(frozen=True)
class Visit:
    codes: Sequence[int]
    age: int = 60
    blocks: Sequence[int] | None = None
    gap_days: float = 30.0
    label: tuple[float, int] | None = None  # duration and event, at a landmark
    values: dict[int, float] = field(default_factory=dict)  # normal scores, by code
    stay_days: float = 0.0
    kind: int = 0


@dataclass(frozen=True)
class Subject:
    visits: Sequence[Visit]
    split: str = "train"
    sex: int = 1
    traits: dict[int, float] = field(default_factory=dict)  # NaN for a trait with no value


def vocabulary_of(size: int = VOCABULARY_SIZE) -> Vocabulary:
    return Vocabulary(
        (*SPECIAL_CODES, *(f"code {number}" for number in range(len(SPECIAL_CODES), size))),
        scales={f"code {number}": Scale((-3, 3), (-3, 3)) for number in VALUED_CODES},
        traits=("smoker", "height", "weight"),
        visit_kinds=(*SPECIAL_KINDS, "elective", "urgent"),
    )


def shard_of(subjects: Sequence[Subject]) -> Shard:
    visits = [(i, visit) for subject in subjects for i, visit in enumerate(subject.visits)]
    details = {}
    if any(visit.values for _, visit in visits):
        # A code with a value was measured twice, and rose by 1 to that value.
        last = np.array([v.values.get(code, np.nan) for _, v in visits for code in v.codes])
        rise = {"last": 0, "first": -1, "mean": -0.5, "lowest": -1, "highest": 0, "recent": 0}
        columns = [last + rise[name] if name in rise else last * 0 + 0.5 for name in SUMMARIES]
        details["values"] = np.column_stack(columns).astype(np.float16)
        details["counts"] = np.where(np.isnan(last), 1, 2).astype(np.uint16)
        details["elapsed_days"] = np.where(np.isnan(last), 0, 0.25).astype(np.float16)
    if any(subject.traits for subject in subjects):
        traits = [trait for subject in subjects for trait in subject.traits.items()]
        details["trait_offsets"] = np.cumsum([0, *(len(subject.traits) for subject in subjects)])
        details["trait_codes"] = np.array([code for code, _ in traits], np.int32)
        details["trait_values"] = np.array([value for _, value in traits], np.float32)
    return Shard(
        **details,
        stay_days=np.array([v.stay_days for _, v in visits], np.float32),
        visit_kinds=np.array([v.kind for _, v in visits], np.uint16),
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


def labels_of(subjects: Sequence[Subject], ids: Sequence[str]) -> pa.Table:
    visits = [(name, s, v) for name, s in zip(ids, subjects, strict=True) for v in s.visits]
    rows = [
        (index, *v.label, name, s.split, v.age, SEXES[s.sex])
        for index, (name, s, v) in enumerate(visits)
        if v.label
    ]
    types = {"visit_index": pa.int64(), "duration_days": pa.float64(), "event": pa.int8()}
    types |= {
        "subject_id": pa.string(),
        "split": pa.string(),
        "age": pa.int32(),
        "sex": pa.string(),
    }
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
    # Numbered within their split, so that leaving one split out renames nobody.
    numbers = {split: itertools.count() for split in SPLITS}
    ids = [f"{subject.split} {next(numbers[subject.split])}" for subject in subjects]
    for shard, start, end in zip(folders, bounds, bounds[1:], strict=False):
        write_shard(shard_of(subjects[start:end]), shard)
        pq.write_table(labels_of(subjects[start:end], ids[start:end]), shard / "labels.parquet")
    vocabulary_of(vocabulary_size).save(folder)
    labels = tuple(shard / "labels.parquet" for shard in folders)
    return Prepared(folders, labels, folder, "mortality", horizons_days, ("mortality",), (causes,))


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


def with_details(subjects: Sequence[Subject], seed: int = 0) -> list[Subject]:
    """The same subjects with values, stays and traits, none of which says anything."""
    random = np.random.default_rng(seed)

    def detailed(visit: Visit) -> Visit:
        values = {code: random.normal() for code in visit.codes if code in VALUED_CODES}
        return replace(
            visit, values=values, stay_days=random.uniform(0, 9), kind=random.integers(5)
        )

    def traits() -> dict[int, float]:
        return dict([(0, np.nan), (1, random.normal()), (2, random.normal())][random.integers(4) :])

    return [replace(s, visits=list(map(detailed, s.visits)), traits=traits()) for s in subjects]
