"""Puts a trained model to use: risks, visit embeddings and the codes that move a risk."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ehrpipe.model.behrt_predictor import BehrtPredictor, VisitIndex
from ehrpipe.model.hazards import cumulative_incidence
from ehrpipe.model.occlusion import history_at, without_tokens
from ehrpipe.tensors.shards import Shard, join_shards
from ehrpipe.tensors.vocabulary import EMPTY


class Scorer:
    """Scores visits in the windows that training gave them, in float32 on any device.

    `visit_index` counts the shard's visits, and may come in any order.
    """

    def __init__(self, bundle_folder: Path, device: str = "auto") -> None:
        self._behrt = BehrtPredictor(bundle_folder, device)
        stored = self._behrt.stored
        self.horizons_days = stored.horizons_days
        self.vocabulary = stored.vocabulary
        edges = stored.networks[0].edges.tolist()
        self._horizon_bins = [edges.index(days) - 1 for days in stored.horizons_days]
        self._offsets = torch.tensor(stored.offsets or 0.0)

    @torch.inference_mode()
    def risks(self, shard: Shard, visit_index: VisitIndex) -> NDArray[np.float64]:
        """(visits, horizons): the cumulative incidence of the outcome, recalibrated."""
        logits = torch.from_numpy(self._behrt.logits(shard, visit_index)[:, 0]) + self._offsets
        return cumulative_incidence(logits)[:, self._horizon_bins, 0].numpy()

    @torch.inference_mode()
    def embeddings(self, shard: Shard, visit_index: VisitIndex) -> NDArray[np.float32]:
        """(visits, width): what the hazard head reads."""
        return self._behrt.embeddings(shard, visit_index)

    def explain(self, shard: Shard, visit_index: int, top: int = 5) -> list[tuple[int, float]]:
        """(code ID, risk less the risk without that code) at the longest horizon, largest first.

        It describes the model, and says nothing of cause and effect.
        """
        record = history_at(shard, visit_index)
        codes = np.unique(record.codes[record.codes != EMPTY])
        variants = join_shards(
            [record, *(without_tokens(record, record.codes == c) for c in codes)]
        )
        risks = self.risks(variants, variants.subject_offsets[1:] - 1)
        longest = risks[:, np.argmax(self.horizons_days)]
        changes = longest[0] - longest[1:]
        largest = np.argsort(-np.abs(changes), kind="stable")[:top]
        return [(int(codes[i]), float(changes[i])) for i in largest]
