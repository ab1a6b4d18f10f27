"""How the landmarks of `train` and `tuning` are cut into folds, alike for every family of model.

A model is fitted without each validation fold and judged on it, and the family is the mean of those
models. A large cohort has one validation fold, which is `tuning`. In a small one every fold has its
turn, so that no choice hangs on a few dozen events.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ehrpipe.indices import Indices
from ehrpipe.tensors.labels import OCCURRED, label_columns, read_labels

FOLDS = 5
# With this many subjects who have each outcome, `tuning` alone can settle a choice.
ENOUGH_TUNING_CASES = 500
# Groups of `splits.by` that hold more on average are sites, whose subjects are different people.
MOST_SUBJECTS_OF_A_PERSON = 10


def subject_hashes(subject_ids: pa.ChunkedArray) -> Indices:
    """Numbers of 0 or more that stand for the IDs, however the subjects fell into shards."""

    def hashed(subject_id: str) -> int:
        digest = hashlib.blake2b(subject_id.encode(), digest_size=8, person=b"folds").digest()
        return int.from_bytes(digest) >> 1

    ids = subject_ids.cast(pa.string()).combine_chunks().dictionary_encode()
    hashes = np.array([hashed(subject_id) for subject_id in ids.dictionary.to_pylist()], np.int64)
    return np.asarray(hashes[ids.indices.to_numpy()])


def person_hashes(label_files: Sequence[Path], subject: Indices) -> Indices:
    """What folds and intervals keep together: a small group of `splits.by`, or else a subject.

    Where each stay is a subject, as in eICU, one death would otherwise count several times.
    """
    if "split_group" not in label_columns(label_files[0]):
        return subject
    group = subject_hashes(read_labels(label_files, ["split_group"])["split_group"])
    are_small = len(np.unique(subject)) <= MOST_SUBJECTS_OF_A_PERSON * len(np.unique(group))
    return group if are_small else subject


def assign_folds(
    person: Indices, is_tuning: NDArray[np.bool_], event: NDArray[np.int8]
) -> tuple[Indices, int]:
    """Each landmark's fold, and how many folds, from 0 on, are validation folds.

    `person` holds hashes, and `event` is (landmarks, outcomes). No fold is empty, and `tuning`, if
    there is any, is fold 0.
    """
    fold = np.where(is_tuning, -1, person % (FOLDS - int(is_tuning.any())))
    in_use, fold = np.unique(fold, return_inverse=True)
    cases = min(len(np.unique(person[is_tuning & is_case])) for is_case in event.T == OCCURRED)
    return fold, 1 if cases >= ENOUGH_TUNING_CASES else len(in_use)
