"""Puts a trained model to use: risks, visit embeddings and the codes that move a risk."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ehrpipe.indices import spans
from ehrpipe.model.devices import choose_device
from ehrpipe.model.hazards import cumulative_incidence
from ehrpipe.model.occlusion import seen_at, with_each_removed
from ehrpipe.model.storage import load_model
from ehrpipe.tensors.batch import Inputs, send
from ehrpipe.tensors.buckets import length_buckets
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.vocabulary import EMPTY
from ehrpipe.tensors.windows import pad_windows, plan_windows

BATCH_TOKENS = {"cpu": 4096, "cuda": 16384}

VisitIndex = NDArray[np.integer[Any]]


class Scorer:
    """Scores visits in the windows that training gave them, in float32 on any device.

    `visit_index` counts the shard's visits, and may come in any order.
    """

    def __init__(self, bundle_folder: Path, device: str = "auto") -> None:
        stored = load_model(bundle_folder)
        self.horizons_days = stored.horizons_days
        self.vocabulary = stored.vocabulary
        self._device = choose_device(device)
        self._settings = stored.settings
        edges = stored.model.edges.tolist()
        self._horizon_bins = [edges.index(days) - 1 for days in stored.horizons_days]
        self._offsets = torch.tensor(stored.offsets or 0.0)
        self._model = stored.model.to(self._device)

    @torch.inference_mode()
    def risks(self, shard: Shard, visit_index: VisitIndex) -> NDArray[np.float64]:
        """(visits, horizons): the cumulative incidence of the outcome, recalibrated."""
        logits = self._model.head(self._embed(shard, visit_index)).cpu() + self._offsets
        return cumulative_incidence(logits)[:, self._horizon_bins, 0].numpy()

    @torch.inference_mode()
    def embeddings(self, shard: Shard, visit_index: VisitIndex) -> NDArray[np.float32]:
        """(visits, width): what the hazard head reads."""
        return self._embed(shard, visit_index).cpu().numpy()

    def explain(self, shard: Shard, visit_index: int, top: int = 5) -> list[tuple[int, float]]:
        """(code ID, risk less the risk without that code) at the longest horizon, largest first.

        It describes the model, and says nothing of cause and effect.
        """
        _require_visits(shard, np.array([visit_index]))
        record = seen_at(shard, visit_index, self._settings.window)
        codes = np.unique(record.codes[record.codes != EMPTY])
        variants = with_each_removed(record, codes)
        risks = self.risks(variants, variants.subject_offsets[1:] - 1)
        longest = risks[:, np.argmax(self.horizons_days)]
        changes = longest[0] - longest[1:]
        largest = np.argsort(-np.abs(changes), kind="stable")[:top]
        return [(int(codes[i]), float(changes[i])) for i in largest]

    def _embed(self, shard: Shard, visit_index: VisitIndex) -> Tensor:
        visit_index = np.asarray(visit_index, dtype=np.int64)
        _require_visits(shard, visit_index)
        order = np.argsort(visit_index, kind="stable")
        windows = plan_windows(shard, self._settings.window)
        needed, starts, counts = np.unique(
            windows.scoring(visit_index[order]), return_index=True, return_counts=True
        )
        embedded = torch.empty(len(order), self._settings.dimensions.width, device=self._device)
        for bucket in length_buckets(windows.lengths[needed], BATCH_TOKENS[self._device.type]):
            inputs = Inputs.of(pad_windows(shard, windows, needed[bucket])).to(self._device)
            places = order[spans(starts[bucket], counts[bucket])]
            rows = np.repeat(np.arange(len(bucket)), counts[bucket])
            visit_ids = visit_index[places] - windows.first_visit[needed[bucket]][rows]
            embedded[self._send(places)] = self._model.embed(
                inputs, self._send(rows), self._send(visit_ids)
            )
        return embedded

    def _send(self, index: VisitIndex) -> Tensor:
        return send(torch.from_numpy(index), self._device)


def _require_visits(shard: Shard, visit_index: VisitIndex) -> None:
    if ((visit_index < 0) | (visit_index >= len(shard.gap_days))).any():
        raise IndexError(f"visit_index must lie among the shard's {len(shard.gap_days)} visits")
