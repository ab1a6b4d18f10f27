"""Which landmarks a model has learnt from. Its output folder can tell, and its zip cannot."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ehrpipe.registry import history
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.labels import read_labels


@dataclass(frozen=True)
class Learnt:
    landmarks: pa.Table  # `subject_id` and `prediction_time` of those in `train` or `tuning`
    cut: datetime | None  # with a split by date, nothing from then on was learnt

    def includes(self, subject_ids: pa.Array, times: pa.Array) -> NDArray[np.bool_]:
        """Any landmark of such a subject counts, since its label may have been another's."""
        subjects = pc.unique(self.landmarks["subject_id"].cast(pa.string()))
        seen = pc.is_in(subject_ids.cast(pa.string()), value_set=subjects)
        if self.cut:
            seen = pc.and_(seen, pc.less(times, pa.scalar(self.cut, times.type)))
        return np.asarray(seen.to_numpy(zero_copy_only=False), bool)


def _label_table(out: Folder, record: Record) -> pa.Table:
    """Who, when and in which split, in the order of the label files."""
    columns = ["subject_id", "prediction_time", "split"]
    files = (entry.path("labels.parquet") for entry in record.entries(out, "labels"))
    return pa.concat_tables(read_labels(path, columns) for path in files)


def learnt_from(out: Folder, record: Record) -> Learnt:
    trainer = history.trainer_of(out, record)
    labels = _label_table(out, trainer)
    used = labels.filter(pc.not_equal(labels["split"].cast(pa.string()), "held_out"))
    return Learnt(used.drop_columns("split"), history.config_of(trainer).splits.cut)
