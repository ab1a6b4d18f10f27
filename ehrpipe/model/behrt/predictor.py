"""Runs a stored BEHRT on a shard, in the windows that training gave it, in float32."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ehrpipe.indices import Indices, spans
from ehrpipe.model.behrt.devices import choose_device, full_batch_tokens, window_rule
from ehrpipe.model.behrt.storage import load_model
from ehrpipe.tensors.batch import Inputs, send
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.windows import length_buckets, pad_windows, plan_windows

# Of the logits. The linear path reads every code so far, also those that no window has room for.
LINEAR_SHARE = 0.5

VisitIndex = NDArray[np.integer[Any]]


class BehrtPredictor:
    """`visit_index` counts the shard's visits, and may come in any order."""

    def __init__(self, folder: Path, device: str = "auto") -> None:
        self.stored = load_model(folder)
        self._device = choose_device(device)
        self._networks = [network.to(self._device) for network in self.stored.networks]

    @property
    def folds(self) -> int:
        """How many networks there are. Network k did not learn from fold k."""
        return len(self._networks)

    @torch.inference_mode()
    def logits(
        self, shard: Shard, visit_index: VisitIndex, fold: int | None = None
    ) -> NDArray[np.float32]:
        """(visits, outcomes, bins, causes), not recalibrated: the networks' mean, or one's."""
        folds = range(self.folds) if fold is None else [fold]
        first, visit_index = self._networks[0], np.asarray(visit_index, dtype=np.int64)
        outcomes, causes = first.has_cause.shape
        shape = (len(visit_index), outcomes, len(first.edges) - 1, causes)
        on_device = torch.empty(shape, device=self._device)
        for places, inputs, rows, visit_ids in self._batches(shard, visit_index):
            each = [self._networks[k](inputs, rows, visit_ids) for k in folds]
            on_device[self._send(places)] = torch.stack(each).mean(0)
        logits = on_device.cpu().numpy()
        if paths := self.stored.linear_paths:
            for places, block in paths[0].features.blocks(shard, visit_index):
                linear = np.mean([paths[k].logits_of(block) for k in folds], axis=0)
                logits[places] += LINEAR_SHARE * (linear - logits[places])
        return logits

    @torch.inference_mode()
    def embeddings(self, shard: Shard, visit_index: VisitIndex) -> NDArray[np.float32]:
        """(visits, width): what the first network's hazard head reads."""
        width = self.stored.settings.dimensions.width
        embedded = torch.empty(len(visit_index), width, device=self._device)
        for places, inputs, rows, visit_ids in self._batches(shard, visit_index):
            embedded[self._send(places)] = self._networks[0].embed(inputs, rows, visit_ids)
        return embedded.cpu().numpy()

    def _batches(
        self, shard: Shard, visit_index: VisitIndex
    ) -> Iterator[tuple[Indices, Inputs, Tensor, Tensor]]:
        """Some places in `visit_index`, their windows, and the row and visit ID of each."""
        visit_index = np.asarray(visit_index, dtype=np.int64)
        if ((visit_index < 0) | (visit_index >= len(shard.gap_days))).any():
            raise IndexError(f"visit_index must lie among the shard's {len(shard.gap_days)} visits")
        order = np.argsort(visit_index, kind="stable")
        windows = plan_windows(shard, window_rule(self.stored.settings, self._device))
        needed, starts, counts = np.unique(
            windows.scoring(visit_index[order]), return_index=True, return_counts=True
        )
        batch_tokens = full_batch_tokens(self.stored.settings, self._device)
        for bucket in length_buckets(windows.rule.padded(windows.lengths[needed]), batch_tokens):
            inputs = Inputs.of(pad_windows(shard, windows, needed[bucket])).to(self._device)
            places = order[spans(starts[bucket], counts[bucket])]
            rows = np.repeat(np.arange(len(bucket)), counts[bucket])
            visit_ids = visit_index[places] - windows.first_visit[needed[bucket]][rows]
            yield places, inputs, self._send(rows), self._send(visit_ids)

    def _send(self, index: Indices) -> Tensor:
        return send(torch.from_numpy(index), self._device)
