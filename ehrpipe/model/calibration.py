"""One offset per outcome and cause, added to every logit, that makes the mean risk right.

It is a part of its own in a stored model, so that other rates can replace it.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ehrpipe.model.file_names import CALIBRATION


@dataclass(frozen=True, eq=False)
class Calibration:
    offsets: NDArray[np.floating[Any]]  # (outcomes, causes)
    note: str

    def applied(self, logits: NDArray[np.floating[Any]]) -> NDArray[np.floating[Any]]:
        """`logits` is (landmarks, outcomes, bins, causes)."""
        return np.asarray(logits + self.offsets[:, None])

    def save(self, folder: Path) -> None:
        document = {"offsets": self.offsets.tolist(), "note": self.note}
        (folder / CALIBRATION).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Calibration":
        document = json.loads((folder / CALIBRATION).read_bytes())
        return cls(np.array(document["offsets"], np.float64), document["note"])
