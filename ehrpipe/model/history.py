"""The whole history of some landmarks as tensors, for BEHRT's linear path."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ehrpipe.indices import Indices
from ehrpipe.model.features import Features
from ehrpipe.tensors.batch import send
from ehrpipe.tensors.shards import Shard, take_records


class History(NamedTuple):
    """The entries of a sparse matrix, with a row per landmark and the columns of `Features`."""

    landmarks: int
    rows: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def of(cls, features: Features, shard: Shard, visit_index: Indices) -> "History":
        # The records are taken out first, so that the cost does not grow with the shard.
        owners = np.searchsorted(shard.subject_offsets, visit_index, side="right") - 1
        subjects, record = np.unique(owners, return_inverse=True)
        first, end = shard.subject_offsets[subjects], shard.subject_offsets[subjects + 1]
        records = take_records(shard, first, end)
        own_index = visit_index - first[record] + records.subject_offsets[record]
        parts = [(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.float32))]
        for places, block in features.blocks(records, own_index):
            parts.append((places.repeat(block.sizes), block.columns, block.values))
        entries = (torch.from_numpy(np.concatenate(part)) for part in zip(*parts, strict=True))
        return cls(len(visit_index), *entries)

    def to(self, device: torch.device | str) -> "History":
        return History(self.landmarks, *(send(tensor, device) for tensor in self[1:]))
